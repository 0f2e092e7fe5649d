"""The two functions that a learner compiles: one update, and one batch of validation."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from singe.config import Config
from singe.core import tree
from singe.core.errors import ArgumentTypeError, GradientError
from singe.module import Module
from singe.optim import Optimizer
from singe.tensor.base import Tensor
from singe.tensor.jit.function import jit
from singe.train.metrics import Metric
from singe.train.output import Output, TrainOutput
from singe.train.tally import Measures

T = TypeVar("T")
Step = Callable[[Any, Any], Output | TrainOutput]
Update = Callable[[Any, Optimizer, Any], tuple[Any, Optimizer, Measures]]
Validate = Callable[[Any, Any], Measures]


def for_training(step: Step, metrics: Sequence[Metric], compiled: bool) -> Update:
    """The model and the optimizer are donated: pass `donatable` copies of any that must last."""

    def train_step(
        model: Module, optimizer: Optimizer, batch: Any
    ) -> tuple[Module, Optimizer, Measures]:
        result = step(model, batch)
        output = _output_of(result)
        grads = result.grads if isinstance(result, TrainOutput) else output.loss.backward()
        model, optimizer = optimizer.step(model, grads)
        return model, optimizer, _measure(metrics, output, batch)

    return jit(train_step, donate=("model", "optimizer")) if compiled else train_step


def for_validation(step: Step, metrics: Sequence[Metric], compiled: bool) -> Validate:
    def valid_step(model: Module, batch: Any) -> Measures:
        try:
            result = step(model, batch)
        except GradientError as error:
            raise GradientError(
                "Learner: validation is given model.valid(), which has no gradients. Pass a "
                f"valid_step= that does not call backward. The step raised: {error}"
            ) from error
        return _measure(metrics, _output_of(result), batch)

    return jit(valid_step) if compiled else valid_step


def donatable(value: T) -> T:
    """New tensor objects on the same memory, which `jit` copies before it writes to it."""
    twins: dict[int, Tensor] = {}

    def twin(_path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return twins.setdefault(id(leaf), leaf._with_values(leaf))

    return tree.map_leaves(value, twin, stop=Config)


def _output_of(result: object) -> Output:
    if isinstance(result, TrainOutput):
        return result.output
    if not isinstance(result, Output):
        raise ArgumentTypeError(
            f"Learner: the step returned a {type(result).__name__}. Return train.Output(loss)."
        )
    return result


def _measure(metrics: Sequence[Metric], output: Output, batch: Any) -> Measures:
    count = _length(batch) if output.count is None else output.count
    output = dataclasses.replace(
        tree.map_leaves(output, lambda _, x: x.detach() if isinstance(x, Tensor) else x),
        loss=output.loss.detach().reshape(()),
        count=count.detach().reshape(()) if isinstance(count, Tensor) else count,
    )
    measures: Measures = {}
    for metric in metrics:
        sums = metric.measure(output)
        if not isinstance(sums, Mapping) or not all(
            isinstance(value, Tensor | numbers.Real) for value in sums.values()
        ):
            raise ArgumentTypeError(
                f"metric {metric.name!r}: measure must return a dict of tensors or numbers."
            )
        measures |= {(metric.name, name): value for name, value in sums.items()}
    return measures


def _length(batch: Any) -> int:
    for _, leaf in tree.walk(batch):
        if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
            return len(leaf)
    if isinstance(batch, list):
        return len(batch)
    raise ArgumentTypeError(
        "Learner: the batch holds no tensor to take its length from. Give Output a count=."
    )
