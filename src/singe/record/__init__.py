"""Saving values to files and loading them back."""

from singe.record.base import Record
from singe.record.capture import to_record
from singe.record.files import dumps, load, loads, save
from singe.record.restore import from_record

__all__ = ["Record", "dumps", "from_record", "load", "loads", "save", "to_record"]
