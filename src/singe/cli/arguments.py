"""Argument types for argparse."""

import argparse

from singe.core.files import at_home


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def path(text: str) -> str:
    # An unset shell variable would otherwise mean the current folder.
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty name")
    return at_home(text)
