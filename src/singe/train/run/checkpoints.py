"""A run's checkpoints. Each is one file, so a model and its optimizer never disagree."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
import math
import re
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from singe import record
from singe._version import __version__
from singe.core import callsite
from singe.core.errors import ArgumentError, FileError, FormatError
from singe.core.files import delete, naming, rename, replacing
from singe.module import Module
from singe.optim import Optimizer
from singe.tensor.base import adopt
from singe.train.errors import RunConflict
from singe.train.metrics.metric_sums import Sums
from singe.train.metrics.monitor import Entry, History
from singe.train.metrics.ranking import Scores
from singe.train.plateau import PlateauState
from singe.train.run import history as histories
from singe.train.run import optional_parts
from singe.train.run.callback_states import States
from singe.train.run.logs import strict_json
from singe.train.step.accumulator import Accumulator
from singe.train.step.average import Average

M = TypeVar("M", bound=Module)

VERSION = 3
"""A checkpoint has the lowest format that holds it: 3 if it has optional parts, or else 2 if
it refers to the history log, or else 1.
"""
_VERSION_KEY, _REFERENCE_KEY = "singe_checkpoint_format", "earlier_history"
# A checkpoint holds the latest history entries: as many as stay small next to its tensors.
_LEAST_ENTRIES, _MODEL_BYTES_PER_ENTRY = 8, 20_000
_MOST_VALUES = 200_000
"""In those entries, unless there is only one. Confusion matrices could overflow the header."""
_NAME = re.compile(r"epoch-(\d+)-step-(\d+)(?:-batch-(\d+))?\.safetensors")
_ENTRY = re.compile(r"optimizer\.state\.(.+)\.id")
# Skipped when loading into the model and optimizer: the learner has its own rule, and the
# other parts are read directly from the arrays.
_READ_APART = dict.fromkeys(
    [r"^optimizer\.rule$", rf"^(window|sums|logged|{'|'.join(optional_parts.NAMES)})\."]
)


@dataclasses.dataclass(frozen=True)
class Checkpoint(Generic[M]):
    """Everything needed to resume a run. Batch order and random draws follow from the counters."""

    model: M
    optimizer: Optimizer
    batching: dict[str, Any]
    """The loader and accumulation settings that `batch` refers to."""
    step: int = 0
    """The number of updates."""
    epoch: int = 0
    """The number of finished epochs."""
    entries: History = dataclasses.field(default_factory=list)
    """Its first `epoch` entries are the history. Later checkpoints append to the same list."""
    batch: int = 0
    """The batches done in the unfinished epoch. The fields below describe those batches."""
    accumulator: Accumulator | None = None
    sums: Sums = dataclasses.field(default_factory=dict)
    logged: Sums = dataclasses.field(default_factory=dict)
    """The sums as they were at the last row of the log."""
    scores: dict[str, Scores] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    average: Average | None = None
    plateau: PlateauState | None = None
    callbacks: States = dataclasses.field(default_factory=dict)

    @property
    def validated(self) -> M:
        """The model that validation is given, before `valid()`."""
        if self.average is None:
            return self.model
        return self.average.of(self.model, self.optimizer.updates)

    @property
    def history(self) -> History:
        """A copy of the history. Too slow to call in every epoch of a long run."""
        return self.entries[: self.epoch]

    @property
    def entry(self) -> Entry:
        """The history entry of the last finished epoch."""
        return self.entries[self.epoch - 1]

    @property
    def earlier_epochs(self) -> int:
        """How many early history entries go in the history log instead of in this file."""
        size = sum(x.size * x.dtype.numpy.itemsize for x in self.model.tensors().values())
        first = max(self.epoch - max(_LEAST_ENTRIES, size // _MODEL_BYTES_PER_ENTRY), 0)
        totals = itertools.accumulate(map(_values_in, reversed(self.entries[first : self.epoch])))
        return max(self.epoch - max(sum(total <= _MOST_VALUES for total in totals), 1), 0)

    @property
    def place(self) -> str:
        if self.batch:
            return f"batch {self.batch} of epoch {self.epoch + 1}"
        return f"epoch {self.epoch}"


def _values_in(entry: Entry) -> int:
    return sum(len(x) ** 2 if isinstance(x, list) else 1 for x in entry.values())


class _File(NamedTuple):
    epoch: int
    batch: float
    """Infinite for the end of the epoch."""
    path: Path

    def ends(self, epoch: int) -> bool:
        return (self.epoch, self.batch) == (epoch, math.inf)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: list[_File] | None = None
        """A cached listing of the folder, since a run may keep thousands of checkpoints."""

    def paths(self) -> list[Path]:
        """Oldest first."""
        return [file.path for file in self._files()]

    def write(self, checkpoint: Checkpoint[Any], earlier: histories.Reference | None) -> None:
        """Write and read back, so that older ones are never pruned in favour of a bad one."""
        file = self._file_of(checkpoint)
        parts, metadata = _parts_and_metadata(checkpoint, earlier)
        record.save(parts, file.path, metadata=metadata)
        try:
            record.load(file.path)
        except FormatError as error:
            with naming(file.path, "delete"):
                delete(file.path)
            raise _misread(error) from error
        if self._kept is not None:
            bisect.insort(self._kept, file)

    def complete(self, history: History, best_epoch: int) -> None:
        """Write the full history into the best and the newest checkpoint files."""
        *older, newest = self._files()
        for file in older:
            if file.ends(best_epoch):
                with contextlib.suppress(FormatError):  # best.safetensors has its model
                    _complete(file.path, history)
        _complete(newest.path, history)

    def prune(self, keep: int, best_epoch: int) -> None:
        if self._kept is None:
            self._kept = self._files()
        old = self._kept[:-keep]
        for file in old:
            if not file.ends(best_epoch):
                with naming(file.path, "delete"):
                    delete(file.path)
        self._kept[: len(old)] = [file for file in old if file.ends(best_epoch)]

    def newest(self, like: Checkpoint[M]) -> Checkpoint[M]:
        """Load the newest intact checkpoint. Newer, damaged ones are renamed with a warning."""
        damaged: list[tuple[Path, FormatError]] = []
        for path in reversed(self.paths()):
            try:
                contents = record.load(path)
            except FormatError as error:
                damaged.append((path, error))
                continue
            checkpoint = restored(contents, like)
            for bad, cause in damaged:
                callsite.warn(f"{cause} Going back to the checkpoint of {checkpoint.place}.")
                with naming(bad, "rename"):
                    rename(bad, bad.with_suffix(".damaged"))
            return checkpoint
        raise RunConflict(f"no checkpoint in {self._folder} is whole: {damaged[0][1]}")

    def of_entry(self, entry: Entry, later: Checkpoint[M]) -> Checkpoint[M] | None:
        """Load the checkpoint of `entry`, an epoch in `later`'s history, if it exists intact."""
        for file in self._files():
            if file.ends(entry["epoch"]):
                with contextlib.suppress(FormatError):
                    contents = record.load(file.path)
                    found = restored(contents, later, later.entries[: entry["epoch"]])
                    # In a folder of copied checkpoints, it may belong to another run.
                    if strict_json(contents.metadata["history"][-1]) == strict_json(entry):
                        return found
        return None

    def _file_of(self, checkpoint: Checkpoint[Any]) -> _File:
        epoch, batch = checkpoint.epoch + bool(checkpoint.batch), checkpoint.batch
        name = f"epoch-{epoch:04}-step-{checkpoint.step:08}{f'-batch-{batch:06}' if batch else ''}"
        return _File(epoch, batch or math.inf, self._folder / f"{name}.safetensors")

    def _files(self) -> list[_File]:
        with naming(self._folder, "read"):
            paths = list(self._folder.iterdir()) if self._folder.exists() else []
        matches = ((_NAME.fullmatch(path.name), path) for path in paths)
        return sorted(_File(int(m[1]), float(m[3] or "inf"), path) for m, path in matches if m)


def _misread(error: FormatError) -> FileError:
    return FileError(f"a checkpoint did not read back as it was written: {error}")


def _complete(path: Path, history: History) -> None:
    contents = record.load(path)
    metadata = contents.metadata
    if (earlier := metadata.pop(_REFERENCE_KEY, None)) is None:
        return
    metadata["history"] = history[: earlier["epochs"]] + metadata["history"]
    metadata[_VERSION_KEY] = _format_of(metadata)
    try:
        whole = record.dumps(contents, metadata=metadata)
    except ArgumentError:  # millions of values do not fit a file's header, so they stay in the log
        return
    with replacing(path) as file:
        file.write(whole)
        file.flush()
        try:
            record.load(file.name)  # verify before replacing what may be the only checkpoint
        except FormatError as error:
            raise _misread(error) from error


def dumps(checkpoint: Checkpoint[Any]) -> bytes:
    """Serialize a checkpoint without its history, which may not fit."""
    parts, metadata = _parts_and_metadata(checkpoint, None)
    return record.dumps(parts, metadata=metadata | {"history": []})


def _format_of(metadata: dict[str, Any]) -> int:
    return 3 if metadata.keys() & optional_parts.NAMES else 2 if _REFERENCE_KEY in metadata else 1


def _parts_and_metadata(
    checkpoint: Checkpoint[Any], earlier: histories.Reference | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    accumulator = checkpoint.accumulator
    parts: dict[str, Any] = {
        "model": checkpoint.model,
        "optimizer": checkpoint.optimizer,
        "window": {} if accumulator is None else accumulator,
        "sums": list(checkpoint.sums.values()),
        "logged": list(checkpoint.logged.values()),
    }
    metadata: dict[str, Any] = {
        "step": checkpoint.step,
        "batch": checkpoint.batch,
        "batching": checkpoint.batching,
        "history": checkpoint.entries[earlier["epochs"] if earlier else 0 : checkpoint.epoch],
        "window": None if accumulator is None else list(accumulator.sums),
        "sums": list(checkpoint.sums),
        "logged": list(checkpoint.logged),
    }
    if earlier is not None:
        metadata[_REFERENCE_KEY] = earlier
    more_parts, more_metadata = optional_parts.stored(checkpoint)
    metadata |= more_metadata
    return parts | more_parts, {_VERSION_KEY: _format_of(metadata), **metadata}


def _of_refrozen_parameters(contents: record.Record, optimizer: Optimizer) -> dict[str, None]:
    """A `rename` map that drops the optimizer state of parameters frozen or unfrozen since."""
    matches = map(_ENTRY.fullmatch, contents._contents.ids)
    changed = {match[1] for match in matches if match} ^ optimizer.state.keys()
    paths = "|".join(map(re.escape, changed))
    return {rf"^optimizer\.state\.({paths})\.(id$|step$|state\b)": None} if changed else {}


def restored(
    contents: record.Record, like: Checkpoint[M], history: History | None = None
) -> Checkpoint[M]:
    """Rebuild a checkpoint from its file, on the devices of `like` and with its rule.

    Unless `history` is given, it is read from the file and the history log.
    """
    # Defaults for older checkpoints, which were written only at the end of an epoch.
    absent = {_VERSION_KEY: 1, "batch": 0, "batching": {}, "window": None, "sums": [], "logged": []}
    metadata: dict[str, Any] = absent | contents.metadata
    arrays = contents._contents.arrays
    if not metadata.keys() >= {"step", "history"}:
        raise FormatError(
            f"{contents._source} is not a checkpoint. To start from its weights, give the learner "
            "singe.load(path, like=model)."
        )
    if metadata[_VERSION_KEY] > VERSION:
        raise FormatError(
            f"{contents._source} has checkpoint format {metadata[_VERSION_KEY]}, and singe "
            f"{__version__} reads up to {VERSION}. Upgrade singe."
        )
    parts: dict[str, Any] = {"model": like.model, "optimizer": like.optimizer}
    refrozen = _of_refrozen_parameters(contents, like.optimizer)
    parts = record.from_record(contents, like=parts, rename=_READ_APART | refrozen)
    if refrozen:
        parts["optimizer"] = parts["optimizer"].sync(parts["model"])
    accumulator = None
    if (paths := metadata["window"]) is not None:
        params, device = like.model.parameters(), like.optimizer.updates.device
        sums = {p: adopt(arrays[f"window.sums.{p}"], params[p].device) for p in paths}
        sparse = [p for p in paths if f"window.uses.{p}" in arrays]
        uses = {p: adopt(arrays[f"window.uses.{p}"], params[p].device) for p in sparse}
        accumulator = Accumulator(sums, adopt(arrays["window.count"], device), uses)
    totals: dict[str, Any] = {
        name: {layout: arrays[f"{name}.{number}"] for number, layout in enumerate(metadata[name])}
        for name in ("sums", "logged")
    }
    if history is None:
        history = metadata["history"]
        if earlier := metadata.get(_REFERENCE_KEY):
            history = histories.completed(history, earlier, Path(contents._source))
    place = {name: metadata[name] for name in ("batching", "step", "batch")}
    parts |= optional_parts.restored(arrays, metadata, like.model)
    return Checkpoint(
        **parts, **place, **totals, epoch=len(history), entries=history, accumulator=accumulator
    )
