"""A run's checkpoints. Each is one file, so a model and its optimizer never disagree."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from singe import record
from singe.core import callsite
from singe.core.errors import FormatError
from singe.core.files import naming
from singe.optim import Optimizer
from singe.train.errors import RunConflict
from singe.train.tally import History

M = TypeVar("M")

_NAME = re.compile(r"epoch-(\d+)-step-(\d+)\.safetensors")


@dataclasses.dataclass(frozen=True)
class Checkpoint(Generic[M]):
    """All that a run needs to go on. Batches and random draws follow from the counts."""

    model: M
    optimizer: Optimizer
    step: int
    history: History

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history)


class _File(NamedTuple):
    step: int
    epoch: int
    path: Path


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def exist(self) -> bool:
        return bool(self._files())

    def write(self, checkpoint: Checkpoint[Any]) -> None:
        """Write and read back, so that older ones are never pruned in favour of a bad one."""
        path = self._folder / f"epoch-{checkpoint.epoch:04}-step-{checkpoint.step:08}.safetensors"
        record.save(
            {"model": checkpoint.model, "optimizer": checkpoint.optimizer},
            path,
            metadata={"step": checkpoint.step, "history": checkpoint.history},
        )
        record.load(path)

    def prune(self, keep: int, best_epoch: int) -> None:
        for file in self._files()[:-keep]:
            if file.epoch != best_epoch:
                with naming(file.path, "delete"):
                    file.path.unlink(missing_ok=True)

    def newest(self, like: Checkpoint[M]) -> Checkpoint[M]:
        """The newest that is whole. Damaged ones after it are renamed, with a warning."""
        damaged: list[tuple[Path, FormatError]] = []
        for file in reversed(self._files()):
            try:
                contents = record.load(file.path)
            except FormatError as error:
                damaged.append((file.path, error))
                continue
            checkpoint = _restored(contents, like)
            for path, cause in damaged:
                callsite.warn(f"{cause} Going back to the checkpoint of epoch {file.epoch}.")
                with naming(path, "rename"):
                    path.replace(path.with_suffix(".damaged"))
            return checkpoint
        raise RunConflict(f"no checkpoint in {self._folder} is whole: {damaged[0][1]}")

    def of_epoch(self, epoch: int, like: Checkpoint[M]) -> Checkpoint[M] | None:
        """The one from the end of an epoch, if it is kept and whole."""
        paths = [file.path for file in self._files() if file.epoch == epoch]
        try:
            return _restored(record.load(paths[0]), like) if paths else None
        except FormatError:
            return None

    def _files(self) -> list[_File]:
        """Oldest first."""
        with naming(self._folder, "read"):
            paths = list(self._folder.iterdir()) if self._folder.exists() else []
        matches = ((_NAME.fullmatch(path.name), path) for path in paths)
        return sorted(_File(int(found[2]), int(found[1]), path) for found, path in matches if found)


def _restored(contents: record.Record, like: Checkpoint[M]) -> Checkpoint[M]:
    parts: dict[str, Any] = {"model": like.model, "optimizer": like.optimizer}
    parts = record.from_record(contents, like=parts)
    metadata = contents.metadata
    if not metadata.keys() >= {"step", "history"}:
        raise FormatError(f"{contents._source} is a record, but not a checkpoint.")
    return Checkpoint(parts["model"], parts["optimizer"], metadata["step"], metadata["history"])
