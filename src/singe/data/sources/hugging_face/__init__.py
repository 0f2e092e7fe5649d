"""Hugging Face datasets, on the Hub or in a folder."""
