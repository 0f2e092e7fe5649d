"""The output of `singe inspect` for a run. It changes nothing, and continues past damaged files."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich import filesize
from rich.console import Console

from singe import record
from singe.cli import descriptions
from singe.cli.classifier import Classifier
from singe.cli.descriptions import Description
from singe.cli.messages import counted, print_error, print_line, section, shortened
from singe.cli.record_report import entries
from singe.cli.tables.description import TableRun
from singe.config import formats, schema
from singe.core.errors import FileError
from singe.core.files import naming
from singe.core.locks import is_held
from singe.train.display.base import format_number
from singe.train.display.dashboard.plot import Plot
from singe.train.metrics.monitor import Entry, numbers_of
from singe.train.run import locks, logs, store
from singe.train.run.checkpoints import Checkpoints
from singe.train.run.history import HISTORY, logged_epochs

Row = dict[str, float]
Matrices = dict[str, list[list[str]]]
"""The last epoch's confusion matrices, as tables of text."""

_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_EPOCHS_SHOWN, _CLASSES_SHOWN = 10, 20
_PLOT_WIDTH, _PLOT_HEIGHT = 100, 12


def show(folder: Path) -> None:
    _require_run(folder)
    described, config, history, matrices = None, {}, list[Row](), Matrices()
    with _reporting(descriptions.path_in(folder) or folder):
        described = descriptions.read(folder)
    with _reporting(folder / store.CONFIG):
        config = formats.read(folder / store.CONFIG)
    with _reporting(folder / HISTORY):
        history, matrices = _history(folder / HISTORY)

    print_line(f"{folder}: {_state(folder, history, described)}")
    section("Settings", entries(dict(_settings(config, described))))
    _show_curves(history)
    _show_epochs(history)
    for key, table in matrices.items():
        section(f"{key}, a row for each true class", table, right=range(len(table)))
    section("Checkpoints", _files(_checkpoints(folder)), right=(1,))
    section(
        "Models",
        _files([folder / name for name in (store.LAST, store.BEST, store.AVERAGE)]),
        right=(1,),
    )


def _is_run(folder: Path) -> bool:
    names = *descriptions.FILES, store.CHECKPOINTS, logs.LOG
    if any((folder / name).exists() for name in names):
        return True
    # Published models have a config.json too.
    with contextlib.suppress(FileError):
        return store.VERSION_KEY in formats.read(folder / store.CONFIG)
    return False


def _require_run(folder: Path) -> None:
    if _is_run(folder):
        return
    with naming(folder, "list"):
        inner = sorted(folder.iterdir())
    likely = [p for p in inner if p.suffix == ".safetensors" or (p.is_dir() and _is_run(p))]
    hint = f" Did you mean {shortened(' or '.join(map(str, likely)))}?" if likely else ""
    raise FileError(f"{folder} is not a run's folder.{hint}")


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    """Turn a read error into a warning. Ignore an absent file: it has not been written yet."""
    try:
        yield
    except FileError as error:
        if path.exists():
            print_error(f"warning: {error}")


def _history(path: Path) -> tuple[list[Row], Matrices]:
    with naming(path, "read"):
        raw = path.read_bytes()
    try:
        return _parsed(json.loads(raw))
    except _DAMAGE as error:
        print_error(f"warning: {path} is damaged: {error}. Continuing the run restores it.")
    with contextlib.suppress(OSError, *_DAMAGE):
        return _parsed(list(logged_epochs(path.parent)))
    return [], {}


def _parsed(history: list[Entry]) -> tuple[list[Row], Matrices]:
    rows = [
        {key: math.nan if value is None else float(value) for key, value in entry.items()}
        for entry in map(numbers_of, history)
    ]
    last = history[-1] if history else {}
    small = {k: x for k, x in last.items() if isinstance(x, list) and len(x) <= _CLASSES_SHOWN}
    return rows, {key: _table_of(matrix) for key, matrix in small.items()}


def _table_of(matrix: list[list[int]]) -> list[list[str]]:
    classes = range(len(matrix))
    rows = ([str(n), *(f"{matrix[n][other]:,}" for other in classes)] for n in classes)
    return [["", *map(str, classes)], *rows]


def _state(folder: Path, history: list[Row], described: Description | None) -> str:
    is_training, done = is_held(folder / locks.LEARNER), len(history)
    if described is None:  # only the script knows how many epochs it wants
        return f"{'training' if is_training else 'not training'}, {counted(done, 'epoch')} done"
    wanted = described.training.epochs
    if done >= wanted and not is_training:
        return f"finished, {counted(done, 'epoch')}"
    if isinstance(described, TableRun) and described.has_stalled(history) and not is_training:
        return f"finished early, {done:,} of {wanted:,} epochs"
    return f"{'training' if is_training else 'unfinished'}, {done:,} of {wanted:,} epochs done"


def _settings(
    config: Mapping[str, Any], described: Description | None
) -> Iterator[tuple[str, Any]]:
    if isinstance(described, TableRun):
        yield from described.summary()
    elif isinstance(described, Classifier):
        yield "data", described.training.data
        yield "images", described.images
        yield "classes", f"{len(described.classes):,}: {', '.join(described.classes)}"
        yield "model", described.model
        if described.training.pretrained:
            yield "pretrained", described.training.pretrained
        yield "device", described.training.device
    elif isinstance(model := config.get("model"), dict):
        yield "model", model.get("class")
    for key, value in config.items():
        if value is not None and key != store.VERSION_KEY and not key.startswith("model"):
            yield key, _as_call(value) if isinstance(value, dict) else value


def _as_call(table: Mapping[str, Any]) -> str:
    """Such as `Adam(lr=0.001)`, or the settings alone for a table that names no class."""
    settings = ", ".join(
        f"{key}={_as_call(value) if isinstance(value, dict) else value}"
        for key, value in table.items()
        if key != schema.TAG and value not in (None, {})
    )
    return f"{table[schema.TAG]}({settings})" if schema.TAG in table else settings


def _keys(history: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in history for key in row if key != "epoch"))


def _show_curves(history: list[Row]) -> None:
    curves: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for key in _keys(history):
        split, _, metric = key.partition("/")
        points = [(epoch, row.get(key, math.nan)) for epoch, row in enumerate(history, 1)]
        curves.setdefault(metric, {})[split] = [(float(x), y) for x, y in points]
    console = Console()
    for metric, series in curves.items():
        # We write and flush, since rich ends the program in its own way at a closed pipe.
        print(flush=True)
        with console.capture() as drawn:
            console.print(Plot(series, _PLOT_WIDTH, _PLOT_HEIGHT, title=f"{metric} by epoch"))
        print(*map(str.rstrip, drawn.get().splitlines()), sep="\n")


def _show_epochs(history: list[Row]) -> None:
    keys = _keys(history)
    rows = [
        (str(epoch), *(format_number(row[key]) if key in row else "" for key in keys))
        for epoch, row in list(enumerate(history, 1))[-_EPOCHS_SHOWN:]
    ]
    title = "Epochs" if len(rows) == len(history) else f"The last {len(rows)} epochs"
    section(title, [("epoch", *keys), *rows] if rows else [], right=range(len(keys) + 1))


def _checkpoints(folder: Path) -> list[Path]:
    inner = folder / store.CHECKPOINTS
    return [*Checkpoints(inner).paths(), *sorted(inner.glob("*.damaged"))] if inner.is_dir() else []


def _files(paths: list[Path]) -> Iterator[tuple[str, str, str]]:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # a run in progress prunes its checkpoints
            condition = _condition(path)
            yield path.name, filesize.decimal(path.stat().st_size), condition


def _condition(path: Path) -> str:
    if path.suffix == ".damaged":
        return "damaged, and set aside"
    try:
        metadata = record.load(path).metadata
    except FileError as error:
        return shortened(f"unusable: {str(error).removeprefix(f'{path} ')}")
    if "epoch" not in metadata:
        return "whole"
    batch = f"batch {metadata['batch']} of " if metadata.get("batch") else ""
    return f"whole, after {batch}epoch {metadata['epoch']}"
