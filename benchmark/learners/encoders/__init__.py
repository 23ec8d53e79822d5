"""Loads pretrained encoders, and computes and caches their features."""
