"""The compiled functions that a learner builds around a user's step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from singe.backends import devices
from singe.core import tree
from singe.core.errors import ArgumentTypeError, GradientError, TraceError
from singe.core.ops import Rounding
from singe.module import Module
from singe.module.traversal import rewrite, state_changer
from singe.tensor import autocast
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation, logic
from singe.train.metrics import Metric, metric_sums
from singe.train.output import Output, TrainOutput
from singe.train.step import batches, flat_gradients, static_fields
from singe.train.step.accumulator import Accumulator
from singe.train.step.free_batch import FreeBatch
from singe.train.step.updater import Updater
from singe.train.steps import predictor
from singe.transforms.jit import function as jitting
from singe.transforms.jit.flatten import Flattenable
from singe.transforms.jit.free_axes import Axes
from singe.transforms.jit.guards.watcher import Watcher

T = TypeVar("T")
P = TypeVar("P", bound=Flattenable)
Step = Callable[[Any, Any], Output | TrainOutput]
Items = int | None
WhileCompiling = Callable[[], contextlib.AbstractContextManager[None]]


class Placement(NamedTuple):
    device: str
    moves_batches: bool
    jit: bool

    @property
    def compiles(self) -> bool:
        return self.jit and jitting._compiles(devices.backend_of(self.device))


class Programs:
    """The compiled training and validation functions for one device.

    Each takes a batch, its number of items if known, and some state. It returns the new state, the
    layout and the vector of the batch's metric sums, and the output. The training functions donate
    the state that they are given, so take a `snapshot` of anything that must be kept.

    The output is returned even if no callback reads it. Dropping it could change how the step is
    fused, so a run resumed with other callbacks would not be bit-identical.
    """

    def __init__(
        self,
        steps: tuple[Step, Step],
        metrics: Sequence[Metric],
        placement: Placement,
        while_compiling: WhileCompiling,
        free_axes: dict[str, Axes],
        rounding: Rounding | None,
    ) -> None:
        self._rounding = rounding
        self._step, self._valid_step = steps
        self._metrics = metrics
        self._compiles = placement.compiles
        program = functools.partial(_Program, placement, while_compiling)
        training = validation = program
        if free_axes:
            training = functools.partial(program, free_axes=FreeBatch(free_axes, needs_all=True))
            validation = functools.partial(program, free_axes=FreeBatch(free_axes, needs_all=False))
        self.update = training(self._update, self._step, donate=True)
        # Two objects, so that neither counts the other's compilations towards a warning.
        self.start_accumulating = training(self._accumulate, self._step, donate=True)
        self.accumulate = training(self._accumulate, self._step, donate=True)
        self.apply_accumulated = program(_apply_accumulated, _apply_accumulated, donate=True)
        self.validate = validation(self._validate, self._valid_step, donate=False)
        self.predict = validation(self._predict, self._valid_step, donate=False)
        # For sharded batches: compute each shard's gradients, then apply or accumulate their sum.
        self.compute_gradients = training(self._compute_gradients, self._step, donate=False)
        self.update_by_sum = program(_update_by_sum, _update_by_sum, donate=True)
        self.accumulate_sum = program(_accumulate_sum, _accumulate_sum, donate=True)

    def load(
        self, source: batches.Batches, epoch: int, start: int = 0
    ) -> Generator[Any, None, None]:
        return source.epoch(epoch, start)

    def close(self) -> None:
        """Unlike `DataParallelPrograms`, this has no threads to stop."""

    def snapshot(self, value: P) -> P:
        """A second reference to `value`'s memory, which prevents donation. Nothing is copied."""
        return Flattenable._from_flat_form(value._flat_form()) if self._compiles else value  # type: ignore[return-value]

    def _update(self, batch: Any, items: Items, model: Module, updater: Updater) -> tuple[Any, ...]:
        grads, output = self._gradients(model, batch, items)
        return *updater.step(model, grads), *metric_sums.measure(self._metrics, output), output

    def _accumulate(
        self, batch: Any, items: Items, model: Module, accumulator: Accumulator | None
    ) -> tuple[Any, ...]:
        grads, output = self._gradients(model, batch, items)
        assert output.count is not None
        batch_sums = Accumulator.of(model, grads, output.count, output.loss)
        # Update running state now, since pending updates would recompile for each batch.
        advance = state_changer(grads._updates)
        model = rewrite(model, lambda _, x, mode: advance(x))
        accumulator = batch_sums if accumulator is None else accumulator + batch_sums
        return model, accumulator, *metric_sums.measure(self._metrics, output), output

    def _compute_gradients(self, batch: Any, items: Items, model: Module) -> tuple[Any, ...]:
        grads, output = self._gradients(model, batch, items)
        assert output.count is not None
        flat = flat_gradients.flatten(model, grads, output.count, output.loss)
        return *flat, *metric_sums.measure(self._metrics, output), output

    def _validate(self, batch: Any, items: Items, model: Module) -> tuple[Any, ...]:
        output = _finished(self._valid_output(model, batch), batch, items)
        return *metric_sums.measure(self._metrics, output), output

    def _predict(self, batch: Any, _items: Items, model: Module) -> tuple[Any]:
        """The predictions of each shard, of which there is one."""
        if (predict := predictor(self._valid_step)) is None:
            return (_detached(self._valid_output(model, batch).predictions),)
        with autocast.using(self._rounding):
            return (_detached(predict(model, batch)),)

    def _valid_output(self, model: Module, batch: Any) -> Output:
        try:
            with autocast.using(self._rounding):
                result = self._valid_step(model, batch)
        except GradientError as error:
            raise GradientError(
                "Learner: validation is given model.valid(), which has no gradients. Pass a "
                f"valid_step= that does not call backward. The step raised: {error}"
            ) from error
        return _output_of(result)

    def _gradients(self, model: Module, batch: Any, items: Items) -> tuple[Gradients, Output]:
        with autocast.using(self._rounding):
            result = self._step(model, batch)
        output = _output_of(result)
        grads = result.grads if isinstance(result, TrainOutput) else output.loss.backward()
        output = _finished(output, batch, items)
        return grads._map(functools.partial(_zero_if_empty, output.count)), output


def _apply_accumulated(
    _batch: None, _items: None, model: Module, updater: Updater, accumulator: Accumulator
) -> Any:
    return updater.step(model, accumulator.mean(model))


def _update_by_sum(
    total: Tensor, reached: flat_gradients.Reached, model: Module, updater: Updater
) -> Any:
    model, accumulator = flat_gradients.unflatten(model, reached, total)
    return updater.step(model, accumulator.mean(model))


def _accumulate_sum(
    total: Tensor, reached: flat_gradients.Reached, model: Module, accumulator: Accumulator | None
) -> Any:
    model, batch = flat_gradients.unflatten(model, reached, total)
    return model, batch if accumulator is None else accumulator + batch


class _NotAnnounced(Exception):
    """The call needs to compile, but the display has not been told yet."""


class _CompiledStep(jitting.Compiled[..., Any]):
    is_announced = False

    def _watcher(self) -> Watcher:
        # A display reads tensors when it draws, so it cannot be updated from inside a trace.
        if not self.is_announced:
            raise _NotAnnounced
        return Watcher(static_fields.Observer())


class _Program:
    def __init__(
        self,
        placement: Placement,
        while_compiling: WhileCompiling,
        function: Callable[..., Any],
        step: Callable[..., Any],
        *,
        donate: bool,
        free_axes: FreeBatch | None = None,
    ) -> None:
        self._has_free_axes = free_axes is not None
        self._device, self._moves_batches, _ = placement
        self._while_compiling = while_compiling
        self._function = function
        self._fields = static_fields.StaticFields(placement.device)
        self._compiled = None
        if placement.compiles:
            traced = functools.partial(static_fields.call_with_placeholders, function)
            vars(traced)["__name__"] = getattr(step, "__name__", "the step")
            self._compiled = _CompiledStep(traced, "state" if donate else (), (), free_axes)

    def __call__(self, batch: Any, *state: Any) -> Any:
        batch = batches.with_tensors(batch, self._device, self._moves_batches)
        if self._compiled is None:
            return batches.call_uncompiled(self._function, batch, self._device, *state)
        if self._has_free_axes and state[0] is not None and state[0] == batches.first_length(batch):
            state = None, *state[1:]  # a number of items would need a program of its own
        hidden: list[static_fields.HiddenField] = []
        try:
            result = self._compiled(self._fields.hide(batch, hidden), *state)
        except _NotAnnounced:
            result = None  # compile below, so that the step's errors aren't chained to this
        if result is None:
            with self._while_compiling():
                result = self._compile(batch, hidden, state)
        return (*result[:-1], static_fields.restored(result[-1], hidden)) if hidden else result

    def _compile(
        self, batch: Any, hidden: list[static_fields.HiddenField], state: Sequence[Any]
    ) -> Any:
        assert self._compiled is not None
        self._compiled.is_announced = True
        try:
            while True:
                hidden.clear()
                try:
                    return self._compiled(self._fields.hide(batch, hidden), *state)
                except static_fields.FieldNeeded as needed:
                    slot = needed.slot
                self._fields.expose_more(hidden, slot)
        except TraceError as error:
            error.add_note("Learner(..., jit=False) runs the step uncompiled.")
            raise
        finally:
            self._compiled.is_announced = False


def _output_of(result: object) -> Output:
    if isinstance(result, TrainOutput):
        return result.output
    if not isinstance(result, Output):
        raise ArgumentTypeError(
            f"Learner: the step returned a {type(result).__name__}. Return train.Output(loss)."
        )
    return result


def _finished(output: Output, batch: Any, items: Items) -> Output:
    """The output detached, with its default count, and with the loss and the count as scalars."""
    count = batches.length(batch, items) if output.count is None else output.count
    if isinstance(count, Tensor):
        count = count.detach().reshape(())
    detached = _detached(output)
    loss = _zero_if_empty(count, detached.loss.reshape(()))
    return dataclasses.replace(detached, loss=loss, count=count)


def _detached(value: T) -> T:
    return tree.map_leaves(
        value, lambda _, x: x.detach() if isinstance(x, Tensor) else x, Flattenable
    )


def _zero_if_empty(count: Operand | None, mean: Tensor) -> Tensor:
    """Zero the mean of an empty batch. It is often NaN, and NaN times a count of 0 is NaN."""
    if isinstance(count, Tensor):
        return logic.where((count == 0).to(mean.device), 0, mean)
    return mean if count else creation.zeros_like(mean)
