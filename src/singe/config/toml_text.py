"""Reading TOML with `tomllib`, and writing it with tomli-w.

`tomllib` has no limits, and it keeps every prefix of a dotted key and about a kilobyte for each
table. Limits are checked here first, so that a small file cannot take much time or memory.
"""

from __future__ import annotations

import re
from typing import Any

from singe.config import nesting
from singe.core.errors import ArgumentError

MAX_DOTS = 100_000
MAX_DIGITS = 4300  # Python's default limit for an int

# An unterminated string still matches, so that no text is searched twice.
_PART = re.compile(r"""[\w+-]++|"(?:[^"\\\n]++|\\.)*+"?|'[^'\n]*+'?""")
_TOKEN = re.compile(
    r"#[^\n]*+"
    r'|"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    rf"|((?:{_PART.pattern})(?:[ \t]*+\.[ \t]*+(?:{_PART.pattern}))*+)"
)


class LimitError(Exception):
    """A file exceeds a limit. The message is worded to follow the file's name."""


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
            raise LimitError(f"{fault}, on line {line}.")


def dumps(table: dict[str, Any], path: tuple[str, ...] = ()) -> str:
    """Nested configs become sections, and dicts become inline tables.

    tomli-w writes the keys and scalars. Given a whole document, it would move the tables in a dict
    after its other entries, and the loaded config would no longer equal the saved one.
    """
    entries = _without_default_nones(table)
    sections = {key: item for key, item in entries.items() if hasattr(item, "none_by_default")}
    lines = [f"[{'.'.join(map(_key, path))}]"] if path else []
    lines += [_pair(key, item) for key, item in entries.items() if key not in sections]
    blocks = ["\n".join(lines), *(dumps(item, (*path, key)) for key, item in sections.items())]
    return "\n\n".join(filter(None, blocks))


def _without_default_nones(table: dict[str, Any]) -> dict[str, Any]:
    optional = getattr(table, "none_by_default", ())
    return {key: item for key, item in table.items() if item is not None or key not in optional}


def _pair(key: str, value: Any) -> str:
    return f"{_key(key)} = {_value(value, key)}"


def _key(key: str) -> str:
    import tomli_w

    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")


def _value(value: Any, key: str) -> str:
    import tomli_w

    if value is None:
        raise ArgumentError(f"TOML cannot hold the None in {key!r}. Save the config as JSON.")
    if isinstance(value, dict):
        pairs = (_pair(*pair) for pair in _without_default_nones(value).items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_value(item, key) for item in value) + "]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").removesuffix("\n")
