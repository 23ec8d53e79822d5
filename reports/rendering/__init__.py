"""Renders tables and figures to HTML, LaTeX, CSV, PDF and PNG, independently of any study."""
