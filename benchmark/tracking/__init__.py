"""Logging of a study to MLflow."""
