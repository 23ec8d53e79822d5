"""Utilities for every package: errors, atomic I/O, caches, parallelism, CSV and array types."""
