"""Active learning on a real dataset, with human annotators as the oracle."""
