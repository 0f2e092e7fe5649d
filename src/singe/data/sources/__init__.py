"""Datasets that read files or download them."""
