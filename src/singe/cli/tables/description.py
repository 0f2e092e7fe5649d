"""`predictor.json`: what `singe predict` needs for a table, and what identifies its run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from singe.cli import versioned
from singe.config import Config
from singe.core.errors import ArgumentError
from singe.tabular import Predictor
from singe.train.run import fingerprint

FILE = "predictor.json"
VERSION = 1

Kind = Literal["number", "time", "category"]
_PLURALS: dict[Kind, str] = {"number": "numbers", "time": "times", "category": "categories"}


class TableTraining(Config):
    """The settings that a table's model is trained with."""

    data: str
    """The table's path. It does not identify the run."""
    fingerprint: str
    epochs: int
    patience: int
    batch_size: int | None
    """As the command gave it, like `lr`."""
    lr: float | None
    seed: int
    device: str
    recipe: dict[str, Any]
    """The model's settings with all defaults filled in, so that later defaults don't apply."""


class TableRun(Config):
    """The model, what it predicts, and how a table's cells are read for it."""

    target: str
    classes: tuple[str, ...] | None
    """In the order of their labels, or None for a regression."""
    features: dict[str, Kind]
    missing: tuple[str, ...]
    delimiter: str | None
    decimal: str | None
    """The training table's, which settles a doubt in another with the same delimiter."""
    model: dict[str, Any]
    """As `Predictor.describe` gives it."""
    training: TableTraining

    def untrained(self) -> Predictor:
        blank = Predictor.untrained(self.model)
        outputs = 1 if self.classes is None else len(self.classes)
        if blank.encoding.names != list(self.features) or blank.model.sizes.outputs != outputs:
            raise ArgumentError("its features or classes are not those of its model.")
        return blank

    def changes_in(self, other: TableRun) -> str:
        """Describe how another run differs, or return ""."""
        if changes := fingerprint.compare(self._outline(), other._outline()):
            return changes
        if self.training.fingerprint != other.training.fingerprint:
            return f"its rows, from {self.training.data}, were not the same"
        return "another version of singe built its model" if self.model != other.model else ""

    def _outline(self) -> dict[str, Any]:
        training = self.training
        return {
            "the target": repr(self.target),
            "the task": "regress" if self.classes is None else "classify",
            **{f"the column {name!r}": f"a {kind}" for name, kind in self.features.items()},
            "batch_size": training.batch_size or "the default",
            "lr": training.lr or "the default",
            "seed": training.seed,
        }

    def has_stalled(self, history: Sequence[Mapping[str, float]]) -> bool:
        """Whether the run has stopped early."""
        losses = [entry.get("valid/loss", math.nan) for entry in history]
        known = [loss for loss in losses if not math.isnan(loss)]
        return bool(known) and len(losses) - 1 - losses.index(min(known)) >= self.training.patience

    def lists(self) -> Iterator[tuple[str, str]]:
        """The classes and each kind of feature, such as ("numbers", "2: age, height")."""
        if self.classes is not None:
            yield "classes", _listed(self.classes)
        for kind, plural in _PLURALS.items():
            if names := [name for name, own in self.features.items() if own == kind]:
                yield plural, _listed(names)

    def summary(self) -> Iterator[tuple[str, str]]:
        yield "data", self.training.data
        yield "target", self.target
        yield from self.lists()
        yield "device", self.training.device


def read(folder: Path) -> TableRun:
    return versioned.read(TableRun, folder / FILE, VERSION)


def _listed(names: Sequence[str]) -> str:
    return f"{len(names):,}: {', '.join(names)}"
