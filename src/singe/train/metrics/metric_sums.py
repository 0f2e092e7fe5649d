"""Measures the metric sums of a batch, and accumulates them over an epoch."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ArgumentTypeError, ShapeError
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, movement
from singe.train.metrics import Metric
from singe.train.metrics.classification import gives_matrix
from singe.train.metrics.ranking import ROWS, Rows, Scores
from singe.train.output import Output

Sums = dict[str, Array]
"""Vectors of sums, keyed by layout: a JSON list of each sum's metric, name and shape.

A vector holds the loss, the count and then the sums. A step returns them as one tensor, since each
extra result of a compiled function costs more than computing the metric does. After the sums,
a batch's vector has any `Rows`, each led by its metric's position and its shape.
"""

_LOSS, _COUNT, _FIRST_SUM = range(3)
_NOTHING = np.float64(0)


def measure(metrics: Sequence[Metric], output: Output) -> tuple[str, Tensor]:
    """The layout and the vector of one batch. This runs inside the step."""
    layout, terms, kept = [], [output.loss, output.count], list[Any]()
    for position, metric in enumerate(metrics):
        sums = metric.measure(output)
        if isinstance(sums, Mapping) and isinstance(rows := sums.get(ROWS), Rows):
            kept += [position, *rows.values.shape, rows.values]
            sums = {name: term for name, term in sums.items() if name != ROWS}
        if not isinstance(sums, Mapping) or not all(
            isinstance(name, str) and isinstance(term, Tensor | numbers.Real)
            for name, term in sums.items()
        ):
            raise ArgumentTypeError(
                f"metric {metric.name!r}: measure must return a dict from names to tensors or "
                "numbers."
            )
        layout += [(metric.name, name, getattr(term, "shape", ())) for name, term in sums.items()]
        terms += sums.values()
    device = output.loss.device
    dtype = dtypes.float32 if device == "torch:mps" else dtypes.float64  # Metal has no float64
    pieces = [creation.tensor(term, dtype, device).reshape(-1) for term in terms + kept]
    return json.dumps(layout), movement.concat(pieces)


@functools.lru_cache
def end_of_sums(layout: str) -> int:
    return max((place.stop for *_, place in _places(layout)), default=_FIRST_SUM)


class MetricSums:
    """Running sums, kept in float64 so that a long epoch loses no precision."""

    def __init__(
        self,
        metrics: Sequence[Metric],
        split: str,
        sums: Sums | None = None,
        scores: dict[str, Scores] | None = None,
    ) -> None:
        self._metrics = metrics
        self._split = split
        self.sums: Sums = sums or {}
        """Replaced after each batch and never mutated, so a reference to it is a snapshot."""
        self.scores = scores or {}
        """The rows that metrics keep, by the metric's name. Never mutated either."""

    def add(self, layout: str, vector: Tensor) -> tuple[float, float]:
        """Count a batch, and return its loss and its count."""
        values, sums = vector._read(), self.sums
        if len(values) > (end := end_of_sums(layout)):
            self._keep(values[end:])
            values = values[:end]
        self.sums = {**sums, layout: sums.get(layout, _NOTHING) + values}
        if sums and layout not in sums:
            _by_metric(self.sums)  # raise for mismatched shapes now, not at the end of the epoch
        return values.item(_LOSS), values.item(_COUNT)

    def _keep(self, values: Array) -> None:
        scores = dict(self.scores)
        while len(values):
            position, count, width = map(int, values[:3].tolist())
            name, end = self._metrics[position].name, 3 + count * width
            earlier = scores.get(name) or Scores(width, [])
            if earlier.width != width:
                raise ShapeError(
                    f"metric {name!r}: the predictions have {earlier.width - 1} classes in one "
                    f"batch and {width - 1} in another."
                )
            scores[name], values = earlier.added(values[3:end].reshape(count, width)), values[end:]
        self.scores = scores

    @property
    def count(self) -> float:
        return sum(vector.item(_COUNT) for vector in self.sums.values())

    def results(self) -> dict[str, Any]:
        """The metrics by history key."""
        return self.deferred_results()()

    def deferred_results(self) -> Callable[[], dict[str, Any]]:
        """A function that computes the present `results`, whatever is added meanwhile."""
        return functools.partial(self._computed, self.sums, self.scores, is_final=True)

    def preview(self) -> dict[str, float]:
        """Like `results_since` the start. Ranking the scores would be too slow for each frame."""
        return self._computed(self.sums, {}, is_final=False)

    def results_since(self, earlier: Sums) -> dict[str, float]:
        """The metrics of the batches added since the snapshot `earlier`, as far as sums give them.

        A metric that raises gives NaN. A few batches may lack a class that `compute` needs, and the
        batches that a display asks about depend on timing. A real bug raises again in `results`.
        """
        with np.errstate(invalid="ignore"):
            added = {
                layout: vector - earlier.get(layout, _NOTHING)
                for layout, vector in self.sums.items()
                if vector is not earlier.get(layout)
            }
        return self._computed(added, {}, is_final=False)

    def _computed(self, sums: Sums, scores: dict[str, Scores], *, is_final: bool) -> dict[str, Any]:
        """Compute each metric. One that divides by zero gives NaN, as it does in NumPy."""
        undefined = ZeroDivisionError if is_final else Exception
        found, results = _by_metric(sums), {}
        for name, rows in scores.items():
            found.setdefault(name, {})[ROWS] = rows
        for metric in self._metrics:
            is_matrix = gives_matrix(metric)
            if metric.name not in found or (is_matrix and not is_final):
                continue
            try:
                with np.errstate(all="ignore"):
                    value = metric.compute(found[metric.name])
            except undefined:
                value = math.nan
            except Exception as error:
                error.add_note(
                    f"In compute of the metric {metric.name!r}. It gets the sums "
                    f"{list(found[metric.name])} as NumPy values, and returns one number."
                )
                raise
            try:
                value = (
                    value if is_matrix else one_number(value, f"metric {metric.name!r}: compute")
                )
            except undefined:
                value = math.nan
            results[f"{self._split}/{metric.name}"] = value
        return results


def one_number(value: Any, source: str) -> float:
    """Convert the result of a metric or a gauge to a float."""
    found = type(value).__name__
    if isinstance(value, np.ndarray | Tensor):
        found += f" of shape {value.shape}"
        value = value.reshape(())[()] if value.size == 1 else None
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, np.complexfloating):  # float() would drop the imaginary part
            return float(value)
    raise ArgumentTypeError(f"{source} must return one real number, got {found}.")


def _by_metric(sums: Sums) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for layout, vector in sums.items():
        for metric, name, shape, place in _places(layout):
            own, term = found.setdefault(metric, {}), vector[place].reshape(shape)
            if name in own and own[name].shape != shape:
                raise ShapeError(
                    f"metric {metric!r}: the sum {name!r} has shape {own[name].shape} for one "
                    f"batch and {shape} for another. Sum over the axes that change."
                )
            own[name] = own.get(name, _NOTHING) + term
    return found


@functools.lru_cache
def _places(layout: str) -> list[tuple[str, str, tuple[int, ...], slice]]:
    places, start = [], _FIRST_SUM
    for metric, name, shape in json.loads(layout):
        places.append((metric, name, tuple(shape), slice(start, start + math.prod(shape))))
        start += math.prod(shape)
    return places
