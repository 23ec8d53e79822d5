"""Readers for whole-slide images and non-pyramidal images, and tissue detection."""
