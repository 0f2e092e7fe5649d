"""Parsing JSON that may have comments and trailing commas. A repeated key is an error."""

from __future__ import annotations

import collections
import json
import re
import reprlib
from typing import Any

# An unterminated string or comment still matches, so that no text is searched twice.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|(\Z))")
_TRAILING_COMMA = re.compile(rf"({_STRING}|[\[{{,]\s*+,)|,(?=\s*+[\]}}])")
_KEY_OR_BRACE = re.compile(rf"({_STRING})(\s*+:)?|[{{}}]")


def parse(text: str) -> Any:
    """Raises `json.JSONDecodeError`, whose line and column are those in `text`."""
    text = _TRAILING_COMMA.sub(lambda found: found[1] or " ", _COMMENT.sub(_blanked, text))
    value = json.loads(text)
    _refuse_repeated_keys(text)
    return value


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises `ValueError` for a repeated key."""
    if len(table := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {reprlib.repr(key)} is given twice")
    return table


def _blanked(found: re.Match[str]) -> str:
    if found[2] is not None:
        raise json.JSONDecodeError("A comment has no end", found.string, found.start())
    return found[1] or re.sub(r".", " ", found[0])


def _refuse_repeated_keys(text: str) -> None:
    """`text` must be valid JSON. `object_pairs_hook` would not give the key's line and column."""
    objects: list[set[str]] = []
    for found in _KEY_OR_BRACE.finditer(text):
        if found[0] == "{":
            objects.append(set())
        elif found[0] == "}":
            objects.pop()
        elif found[2]:
            key = json.loads(found[1])
            if key in objects[-1]:
                raise json.JSONDecodeError(f"The key {key!r} is given twice", text, found.start())
            objects[-1].add(key)
