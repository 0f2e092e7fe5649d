"""The `singe` command."""

from singe.cli.entry import main

__all__ = ["main"]
