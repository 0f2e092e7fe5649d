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
_SPELLED = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda name: "" if name == "NaN" else name
)
# Every row gets a cell for every key, so memory could grow as the square of the file.
_MOST_CELLS_PER_CHARACTER = 20


class JSONLines(BaseDataset):
    """Item `i` is the value on the `i`th line that is not blank, usually a dict.

    Every line is checked at once, and parsed anew for each use, so an item may be changed.
    """

    def __init__(self, path: PathLike, *, encoding: str | None = None) -> None:
        self._path = path
        self._texts: list[str] = []
        self._lines = array.array("q")
        for number, line in _checked_lines(text.read(path, encoding), path):
            self._texts.append(line)
            self._lines.append(number)

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> Any:
        return json.loads(self._texts[position(self, index)])

    def _origin(self, index: int) -> str:
        return text.place(self._path, self._lines[index])


def as_cells(content: str, path: PathLike) -> tuple[dict[str, list[str]], list[int]]:
    """Lines of objects as columns of cells, and the line of each row.

    A number keeps its spelling. A null, a NaN and an absent key are empty cells.
    """
    rows, lines = [], []
    for number, line in _checked_lines(content, path):
        row = _SPELLED.decode(line)
        if not isinstance(row, dict):
            raise FormatError(
                f'{text.place(path, number)}: a row of a table must be an object, such as {{"age": '
                f"31}}, but this is {text.quote(line.strip())}."
            )
        rows.append(row)
        lines.append(number)
    names = dict.fromkeys(name for row in rows for name in row)
    if len(names) * len(rows) > _MOST_CELLS_PER_CHARACTER * len(content):
        raise FormatError(f"{path} is not a table: its lines have too few keys in common.")
    return {name: [_cell(row.get(name)) for row in rows] for name in names}, lines


def _cell(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _checked_lines(content: str, path: PathLike) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    # Not splitlines, which also cuts at characters that a JSON string may hold.
    lines = [(number, line) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
    for number, line in lines:
        _check(line, number, path)
    if len(lines) == 1 and _is_list_of_objects(json.loads(lines[0][1])):
        raise FormatError(f"{path} holds one JSON array. {_ONE_VALUE_A_LINE}")
    return lines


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
