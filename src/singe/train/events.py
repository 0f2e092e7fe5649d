"""Callbacks and the events that they receive."""

from __future__ import annotations

import dataclasses
import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from singe.core import callsite
from singe.core.errors import ArgumentTypeError
from singe.train.output import Output
from singe.train.run.callback_states import CallbackStates, has_state
from singe.train.run.tensorboard import TensorBoard


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Event:
    """The argument of a callback. It is safe to keep: later training never changes it."""

    epoch: int
    """The epoch's number, from 1."""
    iteration: int
    """The batch's number in this pass over the training or validation data, from 1."""
    progress: float
    """The fraction of this pass that is done, up to 1."""
    step: int
    """How many updates the run has made."""
    output: Output = dataclasses.field(repr=False)
    """The output of this batch, or of the last batch at the end of a pass."""
    model: Any = dataclasses.field(repr=False)
    """The model after this batch. In validation it is `valid()`, and with `ema` the average."""
    _metrics: Callable[[], dict[str, Any]] = dataclasses.field(repr=False)
    _readings: Callable[[], dict[str, float]] = dataclasses.field(repr=False)
    _stop: Callable[[], None] = dataclasses.field(repr=False)

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        raise ArgumentTypeError("Event(...) makes no event. A Learner gives them to its callbacks.")

    @classmethod
    def _of(cls, **fields: Any) -> Event:
        self = object.__new__(cls)
        vars(self).update(fields)
        return self

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """The metrics of the epoch so far, by history key."""
        return self._metrics()

    @functools.cached_property
    def readings(self) -> dict[str, float]:
        """`lr` at this step, plus `items_per_second` and the gauges as of the first access."""
        return self._readings()

    def stop(self) -> None:
        """Save the run and return from `fit`. After an epoch's last batch, finish it first."""
        self._stop()


Hooks = Sequence[Callable[[Event], object]]


class Callbacks(NamedTuple):
    on_train_item: Hooks
    on_train_epoch_end: Hooks
    on_valid_item: Hooks
    on_valid_epoch_end: Hooks
    boards: Sequence[TensorBoard]
    """These receive the rows of `metrics.jsonl`, on the writer thread."""
    states: CallbackStates

    @property
    def has_hooks(self) -> bool:
        return any(self[:-2])

    @classmethod
    def of(cls, callbacks: Sequence[object]) -> Callbacks:
        hooks: dict[str, list[Any]] = {name: [] for name in cls._fields[:-2]}
        boards = []
        for callback in callbacks:
            own = _hooks_of(callback, list(hooks))
            for name, hook in own.items():
                hooks[name].append(hook)
            if isinstance(callback, TensorBoard):
                boards.append(callback)
            elif not own and not has_state(callback):
                raise ArgumentTypeError(
                    f"Learner: a callback has at least one of the methods {', '.join(hooks)}, "
                    f"but this {type(callback).__name__} has none."
                )
        return cls(**hooks, boards=boards, states=CallbackStates(callbacks))


def _hooks_of(callback: object, names: list[str]) -> dict[str, Callable[[Event], object]]:
    if isinstance(callback, type):
        raise ArgumentTypeError(
            f"Learner: a callback is an object, got the class {callback.__name__}. "
            f"Use {callback.__name__}()."
        )
    hooks = {name: hook for name in names if (hook := getattr(callback, name, None)) is not None}
    for name, hook in hooks.items():
        if not callable(hook):
            raise ArgumentTypeError(f"Learner: {type(callback).__name__}.{name} is not a method.")
    for name in dir(callback) if hooks or has_state(callback) else ():
        near = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
        if (
            name.startswith("on_")
            and near
            and getattr(callback, name) not in [*hooks.values(), None]
        ):
            callsite.warn(
                f"Learner: {type(callback).__name__}.{name} is not a hook, and will not be called. "
                f"Did you mean {near[0]}?"
            )
    return hooks
