"""The features and targets that `singe train` takes from a table."""

from __future__ import annotations

import collections
import hashlib
import itertools
import json
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.cli.messages import counted, print_note
from singe.cli.settings import Settings
from singe.cli.tables import kinds
from singe.cli.tables.description import Kind
from singe.cli.tables.table import Table, is_gap, is_time
from singe.core.backend import Array
from singe.core.errors import ArgumentError, FormatError
from singe.data.sources.tables import numerals
from singe.data.sources.tables.raw_table import tidy_name
from singe.data.sources.tables.text import place, quote


class Examples(NamedTuple):
    kinds: dict[str, Kind]
    features: dict[str, Any]
    target: str
    targets: Array
    """Numbers, or labels from 0."""
    classes: tuple[str, ...] | None
    reason: str
    """Why the target is taken for numbers or for classes."""

    def fingerprint(self) -> str:
        """A hash of all values. It depends neither on the file's place nor on how it was saved."""
        digest = hashlib.sha256(json.dumps([self.kinds, self.target, self.classes]).encode())
        for column in (*self.features.values(), self.targets):
            if isinstance(column, np.ndarray):
                digest.update(np.nan_to_num(column, nan=np.inf).astype("<f8").tobytes())
            else:
                digest.update(json.dumps(column).encode())
        return digest.hexdigest()


def take(table: Table, chosen: Settings) -> Examples:
    """The table is left with only the rows that have a target."""
    target = _column(table, "--target", chosen.target or "")
    roles = _roles(table, target, chosen)
    if not len(table):
        raise FormatError(f"{table.path} has a header, but no rows.")
    if chosen.task == "regress" or roles.get(target) == "number":
        is_numeric = True
    else:
        may_refuse = chosen.task is None
        is_numeric = target not in roles and kinds.infer(table, target, may_refuse) == "number"
    _drop_rows_without(table, target, is_numeric)

    found = dict(_feature_kinds(table, target, roles))
    if not found:
        raise FormatError(f"{table.path} has no column to learn from besides {quote(target)}.")
    may_regress = is_numeric and chosen.task != "classify"
    features = table.read(found | {target: "number"} if may_regress else found)
    numbers = np.asarray(features.pop(target)) if may_regress else None
    _warn_of_ids(table, found, features)

    reason = "as --task asks" if chosen.task else "since it is text"
    if numbers is not None:
        counts = collections.Counter(numbers.tolist())
        are_whole = all(number.is_integer() for number in counts)
        if chosen.task or not (are_whole and kinds.are_few(counts)):
            _require_two_values(table, target, len(counts))
            what = f"{len(counts):,} different values" if are_whole else "fractions"
            reason = reason if chosen.task else f"since it has {what} (see --task)"
            return Examples(found, features, target, numbers, None, reason)
        reason = "since it repeats a few whole numbers (see --task)"
    return Examples(found, features, target, *_labels(table, target), reason)


def _column(table: Table, flag: str, name: str) -> str:
    if (tidy := tidy_name(name)) not in table.cells:
        raise ArgumentError(
            f"{table.path} has no column {quote(name)}, which {flag} names. {table.advice(tidy)}"
        )
    return tidy


def _roles(table: Table, target: str, chosen: Settings) -> dict[str, Kind | None]:
    """The kinds that flags give to columns. None leaves a column out."""
    lists: list[tuple[str, Sequence[str] | None, Kind | None]] = [
        ("--ignore", chosen.ignore, None),
        ("--categorical", chosen.categorical, "category"),
        ("--numeric", chosen.numeric, "number"),
    ]
    roles: dict[str, Kind | None] = {}
    flags: dict[str, str] = {}
    for flag, entries, kind in lists:
        for entry in entries or ():
            # A name may have a comma in it.
            for part in [entry] if tidy_name(entry) in table.cells else entry.split(","):
                roles[name := _column(table, flag, part)] = kind
                if flags.setdefault(name, flag) != flag:
                    raise ArgumentError(f"both {flags[name]} and {flag} name {quote(name)}.")
    flag = flags.get(target, "")
    if flag == "--ignore" or (flag == "--categorical" and chosen.task == "regress"):
        aim = "the target" if flag == "--ignore" else "the target of a regression"
        raise ArgumentError(f"{flag} names {quote(target)}, which is {aim}.")
    return roles


def _drop_rows_without(table: Table, target: str, is_numeric: bool) -> None:
    values = {cell for cell in table.values(target) if not (is_numeric and is_gap(cell))}
    if not values:
        raise FormatError(f"{table.path} has no values in the target, {quote(target)}.")
    has_target = [cell in values for cell in table.cells[target]]
    if all(has_target):
        return
    first = has_target.index(False)
    cell = table.cells[target][first]
    print_note(
        f"{counted(has_target.count(False), 'row')} without a value of {quote(target)} will be "
        f"left out. The first is {place(table.path, table.lines[first])}"
        + (f", which has {quote(cell)}." if cell.strip() else ".")
    )
    table.keep_rows(has_target)


def _feature_kinds(
    table: Table, target: str, roles: dict[str, Kind | None]
) -> Iterator[tuple[str, Kind]]:
    for name in table.cells:
        if name == target or (name in roles and roles[name] is None):
            continue
        if not table.values(name):
            print_note(f"the column {quote(name)} has no values, and is left out.")
        elif name not in roles and _are_row_labels(table, name):
            print_note(
                f"the column {quote(name)} seems to label the rows, and is left out. To learn from "
                "it, give it to --numeric or --categorical."
            )
        else:
            yield name, roles.get(name) or kinds.infer(table, name)


def _are_row_labels(table: Table, name: str) -> bool:
    """They leak the target of a sorted table. Times and measurements are worth learning from."""
    if not table.may_label_rows(name):
        return False
    counts = table.values(name)
    if all(cell.strip().isdecimal() for cell in counts):
        return not kinds.are_few(counts)  # joined frames repeat their numbers
    is_text = not any(numerals.is_number(cell) or is_time(cell) for cell in counts)
    return is_text and len(counts) == len(table)


def _warn_of_ids(table: Table, found: dict[str, Kind], features: dict[str, Any]) -> None:
    if len(table) <= kinds.FEW:
        return
    for name, kind in found.items():
        if kind == "number" and (np.diff(features[name]) == 1).all():
            fault = "counts the rows, so the model may learn their order"
        elif kind == "category" and 10 * len(table.values(name)) > 9 * len(table):
            fault = "has another value in nearly every row, so little can be learned from it"
        else:
            continue
        print_note(f"warning: the column {quote(name)} {fault}. Leave it out with --ignore.")


def _require_two_values(table: Table, target: str, count: int) -> None:
    if count < 2:
        raise FormatError(
            f"the target {quote(target)} is {quote(table.cells[target][0])} in every row of "
            f"{table.path}, so there is nothing to learn."
        )


def _labels(table: Table, target: str) -> tuple[Array, tuple[str, ...]]:
    """Each row's label, and the classes as they are spelled: sorted, and numbers by value."""
    texts = [unicodedata.normalize("NFC", cell) for cell in table.cells[target]]
    meanings = {text: _meaning(text) for text in texts}
    classes = tuple(sorted(meanings, key=lambda text: (meanings[text], text)))
    _require_two_values(table, target, len(classes))
    if len(classes) > kinds.FEW and 2 * len(classes) > len(texts):
        raise FormatError(
            f"the target {quote(target)} has {len(classes):,} different values, such as "
            f"{quote(texts[0])}, in {len(texts):,} rows: too many for classes. If they are "
            "amounts, give --task regress."
        )
    for one, other in itertools.pairwise(classes):
        if meanings[one] == meanings[other]:
            print_note(
                f"warning: {quote(one)} and {quote(other)} are different classes of "
                f"{quote(target)}. If they are one, spell them alike."
            )
            break
    labels = {name: label for label, name in enumerate(classes)}
    return np.array([labels[text] for text in texts], np.int64), classes


def _meaning(label: str) -> tuple[bool, float, str]:
    """A key that is the same for 1 and 1.0, and for Yes and yes."""
    number = None if numerals.is_word(label) else numerals.parse(label, ".")
    return (True, 0, label.strip().casefold()) if number is None else (False, number, "")
