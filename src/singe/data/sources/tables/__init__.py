"""Datasets over text files with one row on each line."""

from singe.data.sources.tables.csv_file import CSV
from singe.data.sources.tables.json_lines import JSONLines

__all__ = ["CSV", "JSONLines"]
