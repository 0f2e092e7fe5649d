"""Datasets over text files that hold a row a line."""

from singe.data.tables.csv_file import CSV
from singe.data.tables.json_lines import JSONLines

__all__ = ["CSV", "JSONLines"]
