"""`singe train` and `singe predict` for a table."""
