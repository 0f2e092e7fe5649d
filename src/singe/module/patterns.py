"""Patterns that choose parts of a module by path."""

import difflib
import re
from collections.abc import Collection, Iterable

from singe.core.errors import ArgumentError, ArgumentTypeError


def matches(pattern: str, path: str) -> bool:
    """Whether the pattern matches this path or one of its parents. `*` also matches dots."""
    expression = ".*".join(map(re.escape, pattern.split("*")))
    return re.fullmatch(rf"{expression}(\..*)?", path) is not None


def matching(name: str, patterns: Iterable[str], paths: Collection[str]) -> set[str]:
    """The paths that any pattern matches. A pattern that matches none is an error."""
    chosen = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentTypeError(f"{name}: a pattern is a string, got {pattern!r}.")
        found = {path for path in paths if matches(pattern, path)}
        if not found:
            raise ArgumentError(f"{name}: {pattern!r} matches nothing. {suggest(pattern, paths)}")
        chosen |= found
    return chosen


def suggest(wanted: str, paths: Collection[str]) -> str:
    if any(matches(f"*.{wanted}", path) for path in paths):
        return f"Did you mean '*.{wanted}'?"
    return nearest(wanted, paths)


def nearest(wanted: str, paths: Collection[str]) -> str:
    if close := difflib.get_close_matches(wanted, paths, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Paths begin with: {', '.join(dict.fromkeys(p.split('.')[0] for p in paths if p))}."
