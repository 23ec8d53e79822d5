"""The study directory, the provenance of its results, and the checks for resuming it."""
