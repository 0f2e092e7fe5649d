"""Reading and writing a config's table as JSON or TOML."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from singe.core.errors import ArgumentError, FormatError
from singe.core.files import PathLike, naming, write_atomically


def read(path: PathLike) -> dict[str, Any]:
    import tomllib

    language = _language(path)
    with naming(path, "read"):
        raw = Path(path).read_bytes()
    if not raw:
        raise FormatError(f"{path} is empty.")
    text = ""
    try:
        text = _decode(raw)
        if language == "TOML":
            return tomllib.loads(text)
        table = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(
            f"{path} is not valid {language}: {error}{_quote(text, error)}"
        ) from error
    if not isinstance(table, dict):
        raise FormatError(f'{path} must hold one JSON object, such as {{"width": 64}}.')
    return table


def write(path: PathLike, table: dict[str, Any]) -> None:
    if _language(path) == "TOML":
        text = "\n".join(_toml_lines(table, ())).lstrip()
    else:
        text = json.dumps(table, indent=2, ensure_ascii=False)
    write_atomically(path, f"{text}\n".encode())


def _language(path: PathLike) -> str:
    language = Path(path).suffix[1:].upper()
    if language not in ("JSON", "TOML"):
        raise ArgumentError(f"{path}: the name of a config file ends in .json or .toml.")
    return language


def _decode(raw: bytes) -> str:
    """The text, however an editor saved it: with a BOM, as UTF-16, or as Windows-1252."""
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise
        text = raw.decode("cp1252")
    return re.sub(r"\r\n?", "\n", text)


def _quote(text: str, error: Exception) -> str:
    """The line that a parser's message points at, with invisible characters spelled out."""
    place = re.search(r"line (\d+),? column (\d+)", str(error))
    if place is None:
        return ""
    line, start = text.split("\n")[int(place[1]) - 1], max(int(place[2]) - 30, 0)
    return f", near {line[start : start + 60]!r}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


def _toml_lines(table: dict[str, Any], path: tuple[str, ...]) -> list[str]:
    entries = _toml_entries(table)
    # A section must follow every plain key. Fields may be reordered for that, but a dict's
    # order counts, so dicts are written inline.
    sections = {key: item for key, item in entries.items() if hasattr(item, "none_by_default")}
    lines = ["", f"[{'.'.join(map(_toml_key, path))}]"] if path else []
    lines += [_toml_pair(key, item) for key, item in entries.items() if key not in sections]
    for key, section in sections.items():
        lines += _toml_lines(section, (*path, key))
    return lines


def _toml_entries(table: dict[str, Any]) -> dict[str, Any]:
    optional = getattr(table, "none_by_default", ())
    return {key: item for key, item in table.items() if item is not None or key not in optional}


def _toml_pair(key: str, value: Any) -> str:
    return f"{_toml_key(key)} = {_toml_value(value, key)}"


def _toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml_value(key, key)


def _toml_value(value: Any, key: str) -> str:
    if value is None:
        raise ArgumentError(f"TOML cannot hold the None in {key!r}. Save the config as JSON.")
    if isinstance(value, dict):
        return "{" + ", ".join(_toml_pair(*pair) for pair in _toml_entries(value).items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_toml_value(item, key) for item in value) + "]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
