"""Reading and writing a config's table as JSON or TOML."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from singe.config import json_text, nesting, toml_text
from singe.core.errors import ArgumentError, ArgumentTypeError, FormatError
from singe.core.files import PathLike, at_home, make_parents, naming, write_atomically
from singe.core.text import decode

_LARGEST = 16 << 20
_LONGEST_MESSAGE = 300


def read(path: PathLike) -> dict[str, Any]:
    language = _language(path)
    with naming(path, "read"), Path(at_home(path)).open("rb") as file:
        raw = file.read(_LARGEST + 1)
    if not raw:
        raise FormatError(f"{path} is empty.")
    if len(raw) > _LARGEST:
        raise FormatError(f"{path} is above the limit of {_LARGEST >> 20} MiB for a config.")
    text = decode(raw, path)
    try:
        table = toml_text.parse(text) if language == "TOML" else json_text.parse(text)
    except toml_text.LimitError as fault:
        raise FormatError(f"{path} {fault}") from None
    except RecursionError:
        raise FormatError(f"{path} {nesting.TOO_DEEP}.") from None
    except ValueError as error:
        raise FormatError(f"{path} is not valid {language}: {_explain(error, text)}") from error
    if nesting.is_too_deep(table):
        raise FormatError(f"{path} {nesting.TOO_DEEP}.")
    if not isinstance(table, dict):
        raise FormatError(f'{path} must hold one JSON object, such as {{"width": 64}}.')
    return table


def write(path: PathLike, table: dict[str, Any]) -> None:
    is_toml = _language(path) == "TOML"
    text = toml_text.dumps(table) if is_toml else json.dumps(table, indent=2, ensure_ascii=False)
    try:
        # A file name that is not UTF-8 has lone surrogates, which JSON can hold as escapes.
        data = f"{text}\n".encode(errors="strict" if is_toml else "backslashreplace")
    except UnicodeEncodeError as error:
        near = text[max(error.start - 30, 0) : error.end]
        raise ArgumentError(f"TOML cannot hold {near!r}. Save the config as JSON.") from error
    if len(data) > _LARGEST or nesting.is_too_deep(table):
        raise ArgumentError(f"{path}: this config is too large or too deep to be loaded again.")
    make_parents(at_home(path))
    write_atomically(at_home(path), data)


def _language(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(
            f"a config's path must be a file's name, got {type(path).__name__}."
        )
    language = Path(path).suffix[1:].upper()
    if language not in ("JSON", "TOML"):
        raise ArgumentError(f"{path}: the name of a config file ends in .json or .toml.")
    return language


def _explain(error: Exception, text: str) -> str:
    """The parser's message, with the text near the error and a fix for common mistakes."""
    message = str(error).split("; use sys.")[0]  # advice to raise Python's limit on an int
    if len(message) > _LONGEST_MESSAGE:  # it quotes a key
        message = f"{message[: _LONGEST_MESSAGE // 2]}...{message[-_LONGEST_MESSAGE // 2 :]}"
    place = re.search(r"line (\d+),? column (\d+)(?: \(char \d+\)|\))$", message)
    if place is None:
        return f"{message}."
    line, start = text.split("\n")[int(place[1]) - 1], max(int(place[2]) - 30, 0)
    near = line[start : start + 60]
    is_json = isinstance(error, json.JSONDecodeError)
    if re.search("[\u201c\u201d\u2018\u2019]", near) or (is_json and "'" in near):
        fix = ' Text goes between plain double quotes: "text".'
    elif "\\" in near:
        fix = " In a path, write / or two backslashes."
    else:
        fix = ""
    return f"{message}, near {near!r}.{fix}"
