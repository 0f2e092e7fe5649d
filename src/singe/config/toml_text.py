"""TOML within limits that `tomllib` lacks, so that a small file cannot take much time or memory.

`tomllib` keeps every prefix of a dotted key, and about a kilobyte for each table that one implies.
"""

from __future__ import annotations

import re
from typing import Any

from singe.config import nesting

MAX_DOTS = 100_000
MAX_DIGITS = 4300  # Python's default limit for an int

# A string without an end runs as far as it can, so that no text is searched twice.
_PART = re.compile(r"""[\w+-]++|"(?:[^"\\\n]++|\\.)*+"?|'[^'\n]*+'?""")
_TOKEN = re.compile(
    r"#[^\n]*+"
    r'|"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    rf"|((?:{_PART.pattern})(?:[ \t]*+\.[ \t]*+(?:{_PART.pattern}))*+)"
)


class OverLimit(Exception):
    """The limit that a file breaks, worded to follow its name."""


def parse(text: str) -> Any:
    import tomllib

    _check_limits(text)
    return tomllib.loads(text)


def _check_limits(text: str) -> None:
    dots = 0
    for token in _TOKEN.finditer(text):
        word, fault = token[1] or "", ""  # a key, a number or a string on one line
        if word.count(".") > 1:  # a float has only one
            parts = sum(1 for _ in _PART.finditer(word))
            dots += parts - 1 if parts > 2 else 0
            if parts > nesting.LIMIT + 1:
                fault = f"{nesting.TOO_DEEP}, which is the limit"
            elif dots > MAX_DOTS:
                fault = f"is above the limit of {MAX_DOTS:,} dots in keys of three or more parts"
        if not fault and len(word) > MAX_DIGITS and word.lstrip("+-")[:1].isdigit():
            fault = f"has a number above the limit of {MAX_DIGITS:,} characters"
        if fault:
            line = text.count("\n", 0, token.start()) + 1
            raise OverLimit(f"{fault}, on line {line}.")
