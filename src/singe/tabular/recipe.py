"""The settings of a table model, and the rules that choose the open ones from the table's size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any, Self

from singe import optim
from singe.config import Config
from singe.core import tree
from singe.core.errors import ArgumentError
from singe.tabular.encoding import Encoding
from singe.tabular.network import CATEGORY_SIZE, Activation, Architecture
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import arithmetic


class Settings(Config):
    """What a user may choose, under scikit-learn's names. None leaves it to the table's size."""

    hidden_layer_sizes: tuple[int, ...] = (128, 128, 128)
    activation: Activation = "silu"
    n_estimators: int = 8
    embedding_size: int | None = None
    dropout: float = 0.1
    weight_decay: float = 0.1
    learning_rate_init: float = 0.005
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
    return 64 if rows < 1_500 else 128 if rows < 6_000 else 256 if rows < 120_000 else 512


def epochs(settings: Settings, sizes: Architecture, rows: int) -> int:
    """As many as a budget of arithmetic allows, which grows slowly with large tables."""
    if settings.max_iter is not None:
        return settings.max_iter
    budget = 6e10 * max(1, rows / 16_000) ** (1 / 3)
    return max(2, min(100, round(budget / (rows * _multiplications(sizes)))))


def patience(settings: Settings, epochs: int) -> int:
    return settings.n_iter_no_change or max(10, epochs // 3)


def held_out_rows(settings: Settings, rows: int) -> int:
    """For each member. A few thousand in all are enough to choose an epoch."""
    if not settings.early_stopping:
        return 0
    if settings.validation_fraction is not None:
        return min(max(1, round(rows * settings.validation_fraction)), rows - 1)
    return min(rows // 8, max(4_000, rows // 50) // settings.n_estimators + 1)


def rule(settings: Settings, model: Any, updates: int) -> optim.Rule:
    groups: dict[str, dict[str, float]] = {"*.bias": {"weight_decay": 0}}
    if model.members.numbers is not None:
        groups["*.gain"] = {"lr_scale": 1}
    if model.members.categories is not None:
        groups["*.categories"] = {"lr_scale": 2}
    if model.sizes.is_classifier:
        groups["confidence"] = {"lr_scale": 4, "weight_decay": 0}
    return optim.AdamW(
        lr=Triangle(peak=settings.learning_rate_init, total=updates),
        betas=(0.9, 0.98),
        weight_decay=settings.weight_decay,
        groups=groups,
    )


class Triangle(optim.Schedule, tree.Branch):
    """A rate that rises to `peak` in a twentieth of `total` updates, and then falls to zero.

    Unlike those of other schedules, its numbers are inputs of a compiled step. So tables of
    different lengths share one program.
    """

    peak: float
    total: float

    def rate(self, step: Tensor) -> Operand:
        rising, falling = 20 * (step + 1) / self.total, (1 - step / self.total) / 0.95
        return self.peak * arithmetic.clip(arithmetic.minimum(rising, falling), 0, 1)

    def _key(self) -> Hashable:
        """Traced numbers have no values to compare."""
        return tuple(id(x) if isinstance(x, Tensor) else x for x in (self.peak, self.total))

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        return None, {"peak": self.peak, "total": self.total}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(children)
        return self


def _multiplications(sizes: Architecture) -> int:
    """For one row and one member."""
    numbers = sizes.numbers * max(sizes.embedding_size, 1)
    widths = numbers + sizes.coded * CATEGORY_SIZE, *sizes.hidden, sizes.outputs
    embedding = sizes.numbers * sizes.terms * sizes.embedding_size
    return embedding + sum(m * n for m, n in itertools.pairwise(widths))


def _power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << (n - 1).bit_length()
