"""`singe predict RUN TABLE`."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from singe.cli.messages import counted, print_note, shortened
from singe.cli.tables import output
from singe.cli.tables.description import FILE, TableRun
from singe.cli.tables.options import Reading
from singe.cli.tables.table import Table
from singe.cli.trained import Trained
from singe.config import advice
from singe.core.backend import Array
from singe.core.errors import FormatError
from singe.data.sources.tables.dialect import NO_DELIMITER
from singe.data.sources.tables.text import place, quote
from singe.tabular import Predictor
from singe.train.run import history, logs, store

_RUN_FILES = (FILE, store.CONFIG, history.HISTORY, logs.LOG, logs.METRICS)
_WHOLE = re.compile(r"(?=[0-9])0*+([0-9]*)([.,]0)?")


def predict(loaded: Trained, path: str, reading: Reading, out: Path | None) -> None:
    described, predictor, folder = loaded
    assert isinstance(described, TableRun) and isinstance(predictor, Predictor)
    if out is not None:
        own = [*(folder / name for name in _RUN_FILES), *folder.rglob("*.safetensors")]
        inputs = {Path(path): "the table", Path(described.training.data): "the training table"}
        output.check_destination(out, inputs | dict.fromkeys(own, "a part of the run"))
    reading = reading.replace(missing=(*described.missing, *(reading.missing or ())))
    table = Table(path, reading, expected=described.features, keep_blank=True)
    _find_features(table, described)
    is_alike = table.delimiter in (described.delimiter, NO_DELIMITER)
    features = table.read(described.features, described.decimal if is_alike else None)
    _note_blank_rows(table, features)
    _match_resaved_codes(features, predictor)
    _note_new_categories(table, features, predictor)
    output.write(_rows(described, predictor.predict(features)), out)


def _find_features(table: Table, described: TableRun) -> None:
    """A name in another letter case will do, if no other column could be meant."""
    absent = [name for name in described.features if name not in table.cells]
    others = [x for x in table.cells if x not in described.features and x != described.target]
    known = collections.Counter(map(str.casefold, [*described.features, described.target]))
    for name in list(absent):
        alike = [other for other in others if other.casefold() == name.casefold()]
        if len(alike) == known[name.casefold()] == 1:
            table.cells[name] = table.cells[alike[0]]
            absent.remove(name)
    if not absent:
        return
    hint = ""
    if len(absent) == len(described.features):
        hint = f" {table.advice(absent[0])}"
    elif nearest := advice.nearest(absent[0], others):
        hint = f" Is {quote(nearest)} meant for {quote(absent[0])}?"
    raise FormatError(
        f"{table.path} lacks {counted(len(absent), 'column')} that the model was trained on: "
        f"{shortened(', '.join(map(quote, absent)), 400)}.{hint}"
    )


def _note_blank_rows(table: Table, features: dict[str, Any]) -> None:
    is_blank = np.ones(len(table), bool)
    for column in features.values():
        is_array = isinstance(column, np.ndarray)
        is_blank &= np.isnan(column) if is_array else np.array([x is None for x in column], bool)
    if blanks := np.flatnonzero(is_blank).tolist():
        print_note(
            f"all features are missing in {counted(len(blanks), 'row')}, whose prediction "
            f"says little. The first is {place(table.path, table.lines[blanks[0]])}."
        )


def _match_resaved_codes(features: dict[str, Any], predictor: Predictor) -> None:
    """A spreadsheet saves 01 as 1, and pandas saves 1 as 1.0 once its column has a gap."""
    for column in predictor.encoding.columns:
        if column.kind != "category":
            continue
        known, cells = set(column.categories), features[column.name]
        spellings = collections.defaultdict(list)
        for category in known:
            if whole := _WHOLE.fullmatch(category):
                spellings[whole[1]].append(category)
        meant = {}
        for cell in dict.fromkeys(cells):
            whole = None if cell is None or cell in known else _WHOLE.fullmatch(cell)
            if whole and len(spellings[whole[1]]) == 1:
                meant[cell] = spellings[whole[1]][0]
        if meant:
            features[column.name] = [meant.get(cell, cell) for cell in cells]
            new, old = map(quote, next(iter(meant.items())))
            print_note(
                f"the column {quote(column.name)} spells its codes in another way than in "
                f"training, so {new} is read as {old}."
            )


def _note_new_categories(table: Table, features: dict[str, Any], predictor: Predictor) -> None:
    for column in predictor.encoding.columns:
        # A column with no known category, such as an id, had its warning in training.
        if column.kind != "category" or not any(column.categories):
            continue
        known = {None, *column.categories}
        if new := [cell for cell in features[column.name] if cell not in known]:
            print_note(
                f"the column {quote(column.name)} has a new or rare category, such as "
                f"{quote(new[0])}, in {len(new):,} of {counted(len(table), 'row')}."
            )


def _rows(described: TableRun, results: Array) -> Iterator[list[str]]:
    classes = described.classes or ()
    yield list(map(output.cell, [described.target, *(f"probability_{x}" for x in classes)]))
    labels = list(map(output.cell, classes))
    for row in results:
        numbers = list(map(repr, row.tolist()))
        yield [labels[row.argmax()], *numbers] if labels else numbers
