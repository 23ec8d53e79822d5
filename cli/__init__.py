"""The `pathal` command line. Slow modules are imported lazily, so that `--help` is fast."""
