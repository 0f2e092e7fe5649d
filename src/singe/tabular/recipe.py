"""The settings of a table model, and the rules that choose the open ones from the table's size."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal

from singe import optim
from singe.config import Config
from singe.core.errors import ArgumentError
from singe.tabular.encoding import Encoding
from singe.tabular.network import Activation, Architecture, TableModel
from singe.tabular.optimizer import StackedMuon, Triangle

_BETAS = 0.9, 0.98
_NEWTON_SCHULZ_STEPS = 4


class Settings(Config):
    """What a user may choose, under scikit-learn's names. None leaves it to the table's size."""

    hidden_layer_sizes: tuple[int, ...] = (128, 128, 128)
    activation: Activation = "relu"
    solver: Literal["muon", "adam"] = "muon"
    n_estimators: int = 8
    embedding_size: int | None = None
    dropout: float = 0.05
    weight_decay: float = 0.5
    learning_rate_init: float = 0.012
    batch_size: int | None = None
    max_iter: int | None = None
    """The number of epochs."""
    early_stopping: bool = True
    validation_fraction: float | None = None
    """The share of the rows that each member is kept from. Members hold out different rows."""
    n_iter_no_change: int | None = None

    def __post_init__(self) -> None:
        def require(name: str, holds: Any, expected: str) -> None:
            if (value := getattr(self, name)) is not None and not holds(value):
                raise ArgumentError(f"{name} must be {expected}, got {value!r}.")

        for name in ("n_estimators", "batch_size", "max_iter", "n_iter_no_change"):
            require(name, lambda n: n >= 1, "1 or more")
        require("hidden_layer_sizes", lambda sizes: all(n >= 1 for n in sizes), "1 or more each")
        require("embedding_size", lambda n: n >= 0, "0 or more")
        require("dropout", lambda x: 0 <= x < 1, "from 0 to below 1")
        require("weight_decay", lambda x: 0 <= x < math.inf, "finite, and 0 or more")
        require("learning_rate_init", lambda x: 0 < x < math.inf, "finite and above 0")
        require("validation_fraction", lambda x: 0 < x < 1, "between 0 and 1")


def architecture(
    settings: Settings, encoding: Encoding, outputs: int, is_classifier: bool
) -> Architecture:
    """It doesn't depend on the rows, and hardly on the categories, so folds share programs."""
    numbers, size = encoding.numbers, settings.embedding_size
    if size is None:
        size = 8 if numbers <= 24 else 4 if numbers <= 64 else 2 if numbers <= 160 else 1
    return Architecture(
        numbers=numbers,
        coded=encoding.coded,
        codes=max(512, _power_of_two(encoding.codes)) if encoding.coded else 0,
        outputs=outputs,
        is_classifier=is_classifier,
        members=settings.n_estimators,
        hidden=settings.hidden_layer_sizes,
        activation=settings.activation,
        dropout=settings.dropout,
        embedding_size=size,
        terms=64 if numbers <= 24 else 32 if numbers <= 64 else 16 if numbers <= 160 else 8,
    )


def batch_size(settings: Settings, rows: int) -> int:
    if settings.batch_size is not None:
        return min(settings.batch_size, _power_of_two(rows))
    return 64 if rows < 1_100 else 128 if rows < 3_300 else 256 if rows < 9_000 else 512


def epochs(settings: Settings, sizes: Architecture, rows: int) -> int:
    """As many as a budget of arithmetic allows, which grows slowly with large tables."""
    if settings.max_iter is not None:
        return settings.max_iter
    size = batch_size(settings, rows)
    budget = 2.4e11 * max(1, rows / 16_000) ** (1 / 3)
    updates = min(budget / _multiplications(settings, sizes, size), 150 + 12 * math.sqrt(rows))
    return max(2, min(100, round(updates / math.ceil(rows / size))))


def patience(settings: Settings, epochs: int) -> int:
    return settings.n_iter_no_change or max(10, epochs // 3)


def average_decay(batches: int) -> float:
    """Of the weights' moving average, which spans about an epoch. Each value is a program."""
    return 0.5 if batches < 4 else 0.9 if batches < 48 else 0.97


def held_out_rows(settings: Settings, rows: int) -> int:
    """For each member. A few thousand in all are enough to choose an epoch."""
    if not settings.early_stopping:
        return 0
    if settings.validation_fraction is not None:
        return min(max(1, round(rows * settings.validation_fraction)), rows - 1)
    return min(rows // 8, max(4_000, rows // 50) // settings.n_estimators + 1)


def rule(settings: Settings, model: TableModel, updates: int) -> optim.Rule:
    groups: dict[str, dict[str, Any]] = {"*.bias": {"weight_decay": 0}}
    if model.gains.slope is not None:
        groups["gains.slope"] = {"lr_scale": 2.5}
    if model.gains.parameters():
        groups["gains"] = {"lr_scale": 5, "weight_decay": 0.05}
    if model.members.categories is not None:
        groups["members.categories"] = {"lr_scale": 2}
    schedule = Triangle(peak=settings.learning_rate_init, total=updates)
    shared: dict[str, Any] = {"lr": schedule, "weight_decay": settings.weight_decay}
    if not _uses_muon(settings):
        return optim.AdamW(**shared, betas=_BETAS, groups=groups)
    return StackedMuon(
        **shared,
        momentum=_BETAS[0],
        ns_steps=_NEWTON_SCHULZ_STEPS,
        adjust_lr_fn="match_rms_adamw",
        adamw=True,
        adamw_betas=_BETAS,
        groups={**groups, "members.hidden.*.weight": {"adamw": False}},
    )


def _uses_muon(settings: Settings) -> bool:
    return settings.solver == "muon" and bool(settings.hidden_layer_sizes)


def _multiplications(settings: Settings, sizes: Architecture, batch: int) -> int:
    """Of one member's update. Elementwise work counts as the multiplications of the same time."""
    layers = list(itertools.pairwise(sizes.widths))
    weights = sizes.numbers * sizes.terms * sizes.embedding_size + sum(m * n for m, n in layers)
    total = 3 * batch * weights + 100 * (weights + 8 * sizes.codes)
    if _uses_muon(settings):
        squares = (min(m, n) ** 2 * (min(m, n) + 2 * max(m, n)) for m, n in layers[:-1])
        total += _NEWTON_SCHULZ_STEPS * sum(squares)
    return total


def _power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << (n - 1).bit_length()
