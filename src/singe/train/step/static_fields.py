"""Keeps a batch's static fields, such as names and ids, from causing recompilation.

Each field that is not a tensor is replaced by a numbered slot, which is the same for every batch,
and the step gets a placeholder for it. If the step uses a placeholder, it is traced again with more
of that field exposed: a list of placeholders, an int as a tensor, and finally the value itself.

A placeholder detects calls to its methods. Type and identity tests call no method, so jit's
`Watcher` reports them to an `Observer`.
"""

from __future__ import annotations

import enum
import operator
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from singe.core import callsite, dtypes, tree
from singe.core.errors import ArgumentTypeError, TraceError
from singe.graph import tracing
from singe.graph.node import Node, Source, ancestors
from singe.tensor import precision
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.train.step import batches
from singe.transforms.jit.flatten import Flattenable

_NEVER_HIDDEN = (Tensor, Flattenable, bool, type(None), enum.Enum, type)
_FLOATS = (float, np.floating)

_Place = tuple[str, type]


class FieldNeeded(BaseException):
    """The step needs more of a field. `slot` is None if it is not known which.

    This is a `BaseException` so that `except Exception` in the step does not swallow it.
    """

    def __init__(self, slot: int | None) -> None:
        self.slot = slot


class _Exposure(enum.IntEnum):
    NOTHING = 0
    AS_TENSOR = 1
    ITSELF = 2


class HiddenField(NamedTuple):
    value: Any
    place: _Place


class _Slot(int):
    __slots__ = ()


class _NumberSlot(NamedTuple):
    slot: _Slot
    number: Any


class _Verbatim:
    """Wraps a float or an array of text, so that `jit` does not convert it to a tensor."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def value(self) -> Any:
        """This is a method because `jit` guards the values that an argument's methods read."""
        return self._value


class _TraceState(threading.local):
    numbers: dict[Node, _Slot]
    """Maps the current trace's inputs that represent Python numbers to their slots."""


_thread = _TraceState()


class StaticFields:
    """Records how much of each batch field a step needs, and hides the rest from `jit`."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._exposure: dict[_Place, _Exposure] = {}

    def hide(self, value: Any, hidden: list[HiddenField], path: str = "") -> Any:
        """Replace the static fields of `value` with slots, which index into `hidden`."""
        if batches.is_only_tensors(value) or isinstance(value, _NEVER_HIDDEN):
            return value
        place, has_tensors = (path, type(value)), batches.holds_arrays(value)
        is_float = isinstance(value, _FLOATS)
        least = _Exposure.AS_TENSOR if is_float else _Exposure.NOTHING
        given = _Exposure.ITSELF if has_tensors else self._exposure.get(place, least)
        if given is not _Exposure.ITSELF:
            slot = _Slot(len(hidden))
            hidden.append(HiddenField(value, place))
            if given is _Exposure.NOTHING:
                return slot
            number = value if is_float else creation.tensor(value, device=self._device)
            return _NumberSlot(slot, number)
        if (parts := tree.split(value)) is None:
            is_text = isinstance(value, np.ndarray) and not has_tensors
            return _Verbatim(value) if is_text or is_float else value
        form, children = parts
        # All items of a list share one path, or a step that reads them would retrace per item.
        is_list = isinstance(value, list) or type(value) is tuple
        keys = ["*"] * len(children) if is_list and not has_tensors else form.keys
        pairs = zip(keys, children, strict=True)
        return form.join([self.hide(x, hidden, tree.child_path(path, key)) for key, x in pairs])

    def expose_more(self, hidden: list[HiddenField], slot: int | None) -> None:
        if slot is not None:
            suspects = [hidden[slot]]
        else:  # the error named no slot; an int that became a tensor is the likeliest cause
            ints = [one for one in hidden if one.place in self._exposure]
            suspects = (
                ints or [one for one in hidden if not isinstance(one.value, _FLOATS)] or hidden
            )
        for place, value in {one.place: one.value for one in suspects}.items():
            if tree.split(value) is None and batches.holds_arrays(getattr(value, "__dict__", None)):
                raise ArgumentTypeError(
                    f"Learner: a batch keeps its tensors in a {type(value).__name__}, which a "
                    "compiled step cannot look into. Use a dataclass, a dict or a tuple."
                )
            is_first = place not in self._exposure
            self._exposure[place] = (
                _Exposure.AS_TENSOR if is_first and _is_int(value) else _Exposure.ITSELF
            )


def call_with_placeholders(function: Callable[..., Any], batch: Any, *state: Any) -> Any:
    """Trace `function` with placeholders for slots, and turn any that it returns back to slots."""
    slots, _thread.numbers = [], {}

    def placeholder(_: str, leaf: Any) -> Any:
        if type(leaf) is _Slot:
            slots.append(leaf)
            # One class per slot, so that a TypeError that names the class identifies the slot.
            return type(f"_Placeholder{leaf:d}", (_Placeholder,), {})(leaf)
        if type(leaf) is _NumberSlot:
            slots.append(leaf.slot)
            _thread.numbers[leaf.number._data] = leaf.slot
            return leaf.number if leaf.number.dtype.is_float else _TracedInt.of(*leaf)
        return leaf.value() if type(leaf) is _Verbatim else leaf

    def slot(_: str, leaf: Any) -> Any:
        return leaf._slot if isinstance(leaf, _Placeholder | _TracedInt) else leaf

    batch = tree.map_leaves(batch, placeholder, (Flattenable, _NumberSlot))
    try:
        result = function(batch, *state)
    except Exception as error:
        if not slots:
            raise
        raise FieldNeeded(_slot_named_by(error)) from None
    return tree.map_leaves(result, slot, Flattenable) if slots else result


class Observer:
    """Stops the trace where a placeholder or a traced number would not act as the real value."""

    def on_type_test(self, value: Any) -> None:
        if issubclass(type(value), _Placeholder):
            raise FieldNeeded(value._slot)
        if (slot := _slot_behind(value)) is not None:
            raise FieldNeeded(slot)

    def on_operator(self, symbol: str, left: Any, right: Any) -> None:
        if symbol in ("**", "<<") and _is_whole(left) and _is_whole(right):
            self.on_type_test(right)  # the result may be a fraction, or beyond int64
        if type(left) is str:
            self.on_type_test(right)
        for number, other in ((left, right), (right, left)):
            if _widens(number, other) and _slot_behind(other) is None:
                self.on_type_test(number)

    def on_error(self, error: BaseException) -> None:
        if isinstance(error, Exception) and (slot := _slot_named_by(error)) is not None:
            raise FieldNeeded(slot)


def _slot_named_by(error: Exception) -> int | None:
    named = re.search(r"_Placeholder(\d+)", str(error))
    return int(named[1]) if named else None


def _slot_behind(value: Any) -> _Slot | None:
    """The slot that a tensor derives from, if it would be a Python number without `jit`."""
    if not issubclass(type(value), Tensor) or value.shape or type(value._data) is not Node:
        return None
    inputs = [node for node in ancestors([value._data]) if node.op is Source.INPUT]
    is_number = inputs and all(node in _thread.numbers for node in inputs)
    return _thread.numbers[inputs[0]] if is_number else None


def _is_whole(value: Any) -> bool:
    return type(value) is int or (issubclass(type(value), Tensor) and value.dtype.is_int)


def _widens(number: Any, other: Any) -> bool:
    """Whether a traced number would promote the dtype of `other`, unlike a Python number."""
    if type(number) not in (Tensor, _TracedInt) or not issubclass(type(other), Tensor):
        return False
    is_alike = number.dtype.kind == other.dtype.kind
    return is_alike and dtypes.promote(number.dtype, other.dtype) is not other.dtype


def restored(value: Any, hidden: list[HiddenField]) -> Any:
    """Replace the slots in `value` with the original fields."""
    return tree.map_leaves(
        value, lambda _, x: hidden[x].value if type(x) is _Slot else x, Flattenable
    )


def _is_int(value: Any) -> bool:
    return isinstance(value, int | np.integer) and -(2**63) <= int(value) < 2**63


def _needed(self: Any, *_args: Any, **_kwargs: Any) -> NoReturn:
    if tracing.thread.trace is None:
        raise TraceError(
            f"Learner: {callsite.user_line()} uses a part of a batch that escaped from the "
            "compiled step. Return it in Output(extras=...), and read it in a callback."
        )
    raise FieldNeeded(self._slot)


def _class_of(self: Any) -> type:
    """Implements `__class__`, which `isinstance` reads. singe's own type tests are allowed."""
    if tracing.thread.trace is not None and not callsite.is_internal(sys._getframe(1)):
        raise FieldNeeded(self._slot)
    return type(self)


class _Placeholder:
    __slots__ = ("_slot",)
    __class__ = property(_class_of)

    def __init__(self, slot: _Slot) -> None:
        self._slot = slot

    def __repr__(self) -> str:
        return "<a part of a batch>" if tracing.thread.trace is None else _needed(self)


_OPERATORS = [name for name in vars(operator) if hasattr(0, name) and callable(getattr(0, name))]
_REFLECTED = [name for name in (f"__r{name[2:]}" for name in _OPERATORS) if hasattr(0, name)]
_PROTOCOLS = "getattr hash bool len iter getitem contains call int float format fspath"
for _name in (*_OPERATORS, *_REFLECTED, *(f"__{name}__" for name in _PROTOCOLS.split())):
    setattr(_Placeholder, _name, _needed)


class _TracedInt(Tensor):
    """An int field as a tensor. It raises wherever a tensor would behave unlike the int."""

    __slots__ = ("_slot",)
    _slot: _Slot
    __class__ = property(_class_of)
    __hash__ = __repr__ = _needed

    @classmethod
    def of(cls, slot: _Slot, x: Tensor) -> _TracedInt:
        self = cls._of(x._backend, x._data, x.shape, x.dtype)
        self._slot = slot
        precision.int_argument(self)
        return self
