"""Prepares a table's model and batches, and gives them to a Learner."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from singe import train
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ShapeError
from singe.data import randomness
from singe.tabular import batches, recipe, steps
from singe.tabular.cells import Cells, Columns, as_array
from singe.tabular.encoding import Encoded, Encoding
from singe.tabular.network import Inputs, TableModel
from singe.tabular.predictor import Predictor, in_blocks
from singe.tensor.ops import creation


class Training:
    """All that it takes to train on a table. The same arguments give the same bits.

    With `classes`, the targets are labels from 0. Otherwise they are numbers, [rows] or [rows,
    outputs]. The columns in `categorical` hold categories even if their cells are numbers.
    """

    def __init__(
        self,
        table: Columns,
        targets: Cells,
        settings: recipe.Settings,
        *,
        classes: int | None = None,
        weights: Array | None = None,
        categorical: Collection[str] = (),
        seed: int = 0,
    ) -> None:
        table, y, weights = _checked(table, targets, weights, classes)
        rng, rows = randomness.generator_for("table", seed), len(y)
        self.settings, self.seed = settings, seed
        self.encoding = Encoding.fit(table, categorical)
        encoded = self.encoding.encode(table)
        sizes = recipe.architecture(settings, self.encoding, classes or y.shape[1], bool(classes))
        with randomness.isolated("table", seed):
            model = TableModel(sizes)
        if sizes.numbers:
            model = model.replace({"scaler": model.scaler.fitted(encoded.numbers, rng)})
        if classes:
            model = _with_prior(model, y, weights)
        else:
            model, y = _standardized(model, y, weights)
        self.model = model
        """Untrained, but with the scales of the numbers and the targets."""
        self.epochs = recipe.epochs(settings, sizes, rows)

        parts = _inputs(model, encoded) | {
            "targets": y,
            "weights": weights.astype(model.dtype.numpy),
        }
        held_out = batches.held_out(y if classes else np.zeros(rows, np.int64), settings, rng)
        size = recipe.batch_size(settings, rows)
        self.train_loader, self.valid_loader = batches.loaders(parts, held_out, size, seed)

    def learner(self, **options: Any) -> train.Learner[TableModel]:
        """`options` are the Learner's, such as `directory` and `display`."""
        updates = self.epochs * len(self.train_loader)
        is_validated = self.valid_loader is not None
        decay = recipe.average_decay(len(self.train_loader)) if is_validated else None
        learner = train.Learner(
            self.model,
            recipe.rule(self.settings, self.model, updates),
            step=steps.training_step,
            valid_step=steps.validation_step,
            epochs=self.epochs,
            metrics=[steps.Score(self.model)],
            seed=self.seed,
            ema=decay,
            patience=recipe.patience(self.settings, self.epochs) if is_validated else None,
            **options,
        )
        form = self.model.sizes, self.model.dtype, self.train_loader.batch_size, decay
        programs = _programs(
            threading.get_ident(), *form, self.settings.solver, self.settings.weight_decay
        )
        learner._share_programs(programs)
        return learner

    def fit(self, learner: train.Learner[TableModel], **options: Any) -> Predictor:
        """`options` are those of `Learner.fit`. The predictor has the learner's best model."""
        learner.fit(self.train_loader, self.valid_loader, **options)
        return Predictor(self.encoding, learner.best())


@functools.lru_cache(maxsize=16)
def _programs(*_key: Hashable) -> dict[Hashable, Any]:
    """Shared by the fits of one thread that need the same programs, such as those of the folds."""
    return {}


def _checked(
    table: Columns, targets: Cells, weights: Array | None, classes: int | None
) -> tuple[Columns, Array, Array]:
    """Without the rows of weight 0, which should shape neither scales nor categories."""
    y = np.asarray(targets, np.int64 if classes else np.float64)
    if not table or not len(y):
        raise ArgumentError("a table needs a row, and a column besides the target.")
    if wrong := [name for name, column in table.items() if len(column) != len(y)]:
        found = len(table[wrong[0]])
        raise ShapeError(f"the column {wrong[0]!r} has {found} rows, and the target {len(y)}.")
    if not np.isfinite(y).all():
        raise ArgumentError("a target is missing or infinite. Leave out such rows.")
    y = y if classes else y.reshape(len(y), -1)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ArgumentError("the rows' weights must be finite, and not negative.")
    if not weights.any():
        raise ArgumentError("the rows' weights are all zero. At least one must be positive.")
    table = {name: as_array(column) for name, column in table.items()}
    if not (kept := weights > 0).all():
        table = {name: np.asarray(column)[kept] for name, column in table.items()}
    return table, y[kept], weights[kept] / weights.max()


def _with_prior(model: TableModel, labels: Array, weights: Array) -> TableModel:
    """Start from the classes' shares, which would take a rare class many updates to reach."""
    bias = model.parameters()["members.head.bias"]
    logits = np.log(np.bincount(labels, weights / weights.mean(), bias.shape[1]) + 0.5)
    start = np.broadcast_to(logits - logits.max(), bias.shape)
    return model.replace({"members.head.bias": creation.tensor(start, bias.dtype)})


def _standardized(model: TableModel, y: Array, weights: Array) -> tuple[TableModel, Array]:
    least, greatest = y.min(0), y.max(0)
    unit = np.where(greatest > least, greatest / 2 - least / 2, 1)  # squares could overflow
    relative = y / unit - least / unit
    mean = np.average(relative, 0, weights)
    std = np.sqrt(np.average((relative - mean) ** 2, 0, weights))
    std[std == 0] = 1
    scales = {"mean": least + mean * unit, "std": std * unit, "least": least, "greatest": greatest}
    model = model.replace({name: creation.tensor(x, dtypes.float64) for name, x in scales.items()})
    return model, ((relative - mean) / std).astype(model.dtype.numpy)


def _inputs(model: TableModel, encoded: Encoded) -> dict[str, Array]:
    arrays: list[Array] = []
    for rows, inputs in in_blocks(TableModel.inputs, model.valid(), encoded):
        arrays = arrays or [np.empty((encoded.rows, x.shape[1]), x.dtype.numpy) for x in inputs]
        for array, x in zip(arrays, inputs, strict=True):
            array[rows] = x.numpy()[: rows.stop - rows.start]
    return dict(zip(Inputs._fields, arrays, strict=True))
