"""A dataset over a file with a JSON value on each line."""

from __future__ import annotations

import array
import json
from typing import Any

from singe.config import json_text, nesting
from singe.core.errors import FormatError
from singe.core.files import PathLike
from singe.data.dataset import BaseDataset, position
from singe.data.sources.tables import text

_ONE_VALUE_A_LINE = "JSON Lines has one whole value on each line, with no commas between them."
_CHECKER = json.JSONDecoder(object_pairs_hook=json_text.unique_keys)


class JSONLines(BaseDataset):
    """Item `i` is the value on the `i`th line that is not blank, usually a dict.

    Every line is checked at once, and parsed anew for each use, so an item may be changed.
    """

    def __init__(self, path: PathLike, *, encoding: str | None = None) -> None:
        self._path = path
        self._texts: list[str] = []
        self._lines = array.array("q")
        # Not splitlines, which also cuts at characters that a JSON string may hold.
        for number, line in enumerate(text.read(path, encoding).split("\n"), 1):
            if line and not line.isspace():
                _check(line, number, path)
                self._texts.append(line)
                self._lines.append(number)
        if len(self) == 1 and _is_list_of_objects(self[0]):
            raise FormatError(f"{path} holds one JSON array. {_ONE_VALUE_A_LINE}")

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> Any:
        return json.loads(self._texts[position(self, index)])

    def _origin(self, index: int) -> str:
        return text.place(self._path, self._lines[index])


def _check(line: str, number: int, path: PathLike) -> None:
    try:
        value = _CHECKER.decode(line)
        too_deep = line.count("[") + line.count("{") > nesting.LIMIT and nesting.is_too_deep(value)
    except RecursionError:
        too_deep = True
    except json.JSONDecodeError as error:
        near = text.quote(line[max(error.pos - 20, 0) :].strip())
        spread = error.pos >= len(line.rstrip()) or error.msg == "Extra data"
        raise FormatError(
            f"{text.place(path, number, error.colno)}: not valid JSON "
            f"({error.msg.removesuffix(' at')}), near {near}."
            + (f" {_ONE_VALUE_A_LINE}" if spread else "")
        ) from None
    except ValueError as error:
        # Python's message on a huge int goes on to advise raising the interpreter's limit.
        raise FormatError(f"{text.place(path, number)}: {str(error).split('; use')[0]}.") from None
    if too_deep:
        raise FormatError(f"{text.place(path, number)}: the value {nesting.TOO_DEEP}.")


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)
