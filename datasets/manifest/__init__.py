"""Reading, generation and validation of `manifest.csv` and `dataset.toml`."""
