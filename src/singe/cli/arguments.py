"""Argument types for argparse, and the settings that parsed flags give."""

import argparse
import dataclasses
from typing import Any

from singe.config import Config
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


def given(flags: argparse.Namespace, settings: type[Config]) -> dict[str, Any]:
    """The fields of `settings` for which a flag was given."""
    values = {field.name: getattr(flags, field.name) for field in dataclasses.fields(settings)}
    return {name: value for name, value in values.items() if value is not None}
