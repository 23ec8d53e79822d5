"""Builds the text, tables and figures of the report that compares several studies."""
