"""Adapters for public and synthetic datasets."""
