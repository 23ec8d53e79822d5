"""Statistics, tables and figures computed from study files. This package imports no torch."""
