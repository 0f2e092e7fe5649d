"""A run's checkpoints. Each is one file, so a model and its optimizer never disagree."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from singe import record
from singe._version import __version__
from singe.core import callsite
from singe.core.errors import FileError, FormatError
from singe.core.files import delete, naming, rename
from singe.module import Module
from singe.optim import Optimizer
from singe.tensor import creation
from singe.train.errors import RunConflict
from singe.train.tally import History, Sums
from singe.train.window import Window

M = TypeVar("M", bound=Module)

VERSION = 1
_VERSION_KEY = "singe_checkpoint_format"
_NAME = re.compile(r"epoch-(\d+)-step-(\d+)(?:-batch-(\d+))?\.safetensors")
_ENTRY = re.compile(r"optimizer\.state\.(.+)\.id")
# The rule is the learner's own, and the others are read without a value to fill.
_READ_APART = dict.fromkeys([r"^optimizer\.rule$", r"^(window|sums|logged)\."])


@dataclasses.dataclass(frozen=True)
class Checkpoint(Generic[M]):
    """All that a run needs to go on. Batches and random draws follow from the counts."""

    model: M
    optimizer: Optimizer
    batching: dict[str, Any]
    """The settings that give `batch` its meaning."""
    step: int = 0
    """The number of updates."""
    history: History = dataclasses.field(default_factory=list)
    batch: int = 0
    """How many batches of the epoch after the history are done. The rest describes those."""
    window: Window | None = None
    sums: Sums = dataclasses.field(default_factory=dict)
    logged: Sums = dataclasses.field(default_factory=dict)
    """The sums as they were at the last row of the log."""

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history)

    @property
    def place(self) -> str:
        if self.batch:
            return f"batch {self.batch} of epoch {self.epoch + 1}"
        return f"epoch {self.epoch}"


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

    def paths(self) -> list[Path]:
        """Oldest first."""
        return [file.path for file in self._files()]

    def write(self, checkpoint: Checkpoint[Any]) -> None:
        """Write and read back, so that older ones are never pruned in favour of a bad one."""
        epoch, batch = checkpoint.epoch, checkpoint.batch
        name = f"epoch-{epoch + bool(batch):04}-step-{checkpoint.step:08}"
        path = self._folder / f"{name}{f'-batch-{batch:06}' if batch else ''}.safetensors"
        parts, metadata = _taken_apart(checkpoint)
        record.save(parts, path, metadata=metadata)
        try:
            record.load(path)
        except FormatError as error:
            with naming(path, "delete"):
                delete(path)
            raise FileError(f"a checkpoint did not read back as it was written: {error}") from error

    def prune(self, keep: int, best_epoch: int) -> None:
        for file in self._files()[:-keep]:
            if not file.ends(best_epoch):
                with naming(file.path, "delete"):
                    delete(file.path)

    def newest(self, like: Checkpoint[M]) -> Checkpoint[M]:
        """The newest that is whole. Damaged ones after it are renamed, with a warning."""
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

    def of_epoch(self, epoch: int, like: Checkpoint[M]) -> Checkpoint[M] | None:
        """The one from the end of an epoch, if it is kept and whole."""
        for file in self._files():
            if file.ends(epoch):
                with contextlib.suppress(FormatError):
                    return restored(record.load(file.path), like)
        return None

    def _files(self) -> list[_File]:
        with naming(self._folder, "read"):
            paths = list(self._folder.iterdir()) if self._folder.exists() else []
        matches = ((_NAME.fullmatch(path.name), path) for path in paths)
        return sorted(_File(int(m[1]), float(m[3] or "inf"), path) for m, path in matches if m)


def dumps(checkpoint: Checkpoint[Any]) -> bytes:
    """What its file would hold."""
    parts, metadata = _taken_apart(checkpoint)
    return record.dumps(parts, metadata=metadata)


def _taken_apart(checkpoint: Checkpoint[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    window = checkpoint.window
    parts = {
        "model": checkpoint.model,
        "optimizer": checkpoint.optimizer,
        "window": {} if window is None else window,
        "sums": list(checkpoint.sums.values()),
        "logged": list(checkpoint.logged.values()),
    }
    metadata = {
        _VERSION_KEY: VERSION,
        "step": checkpoint.step,
        "batch": checkpoint.batch,
        "batching": checkpoint.batching,
        "history": checkpoint.history,
        "window": None if window is None else list(window.sums),
        "sums": list(checkpoint.sums),
        "logged": list(checkpoint.logged),
    }
    return parts, metadata


def _of_refrozen_parameters(contents: record.Record, optimizer: Optimizer) -> dict[str, None]:
    """Drops the optimizer's entries for what was frozen or unfrozen since the checkpoint."""
    matches = map(_ENTRY.fullmatch, contents._contents.ids)
    changed = {match[1] for match in matches if match} ^ optimizer.state.keys()
    paths = "|".join(map(re.escape, changed))
    return {rf"^optimizer\.state\.({paths})\.(id$|step$|state\b)": None} if changed else {}


def restored(contents: record.Record, like: Checkpoint[M]) -> Checkpoint[M]:
    """A checkpoint's file, on the devices of `like` and with its rule."""
    # The first checkpoints were written only at the end of an epoch, and had none of these.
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
    window = None
    if (paths := metadata["window"]) is not None:
        params, device = like.model.parameters(), like.optimizer.updates.device
        sums = {p: creation.adopt(arrays[f"window.sums.{p}"], params[p].device) for p in paths}
        window = Window(sums, creation.adopt(arrays["window.count"], device))
    tallies: dict[str, Any] = {
        name: {layout: arrays[f"{name}.{number}"] for number, layout in enumerate(metadata[name])}
        for name in ("sums", "logged")
    }
    place = {name: metadata[name] for name in ("batching", "step", "history", "batch")}
    return Checkpoint(**parts, **place, **tallies, window=window)
