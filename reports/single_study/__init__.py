"""Builds the text, tables and figures of the report of one study."""
