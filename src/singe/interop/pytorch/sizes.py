"""Free sizes as PyTorch's `SymInt`s, which its Python and C++ code both pass on unread.

A `SymInt` forwards every operation to its node. This node forwards it to singe's own free numbers,
so imported code leaves the same guards as code written in singe.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from singe.graph.free_sizes import (
    FreeFloat,
    FreeSize,
    is_free,
    is_positive,
    pinned,
    same,
    square_root,
)
from singe.graph.sizes import value_at

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _Condition:
    """A comparison, which is made only if its answer is used, since that leaves a guard."""

    def __init__(self, decide: Callable[[], Any]) -> None:
        self._decide = decide

    def __bool__(self) -> bool:
        return bool(self._decide())


class SizeNode:
    _hint = expr = None  # read by `statically_known_true`, which then answers False

    def __init__(self, value: Any) -> None:
        self.value = value

    def is_int(self) -> bool:
        return not self.is_bool() and isinstance(self.value, int)

    def is_float(self) -> bool:
        return isinstance(self.value, float)

    def is_bool(self) -> bool:
        return type(self.value) in (bool, _Condition)

    def is_constant(self) -> bool:
        return type(self.value) in (bool, int, float)

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def statically_known_true(self, *_place: Any) -> bool:
        return self.value is True

    def guard_int(self, *_place: Any) -> int:
        return int(self.value)

    def guard_float(self, *_place: Any) -> float:
        return float(self.value)

    def guard_bool(self, *_place: Any) -> bool:
        return bool(self.value)

    int_ = guard_int
    bool_ = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = guard_bool

    def wrap_int(self, number: Any) -> SizeNode:
        return SizeNode(number)

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> SizeNode:
        return self

    def sym_ite(self, if_true: SizeNode, if_false: SizeNode) -> SizeNode:
        return if_true if self.value else if_false

    def sym_sum(self, terms: list[SizeNode]) -> SizeNode:
        return SizeNode(sum(term.value for term in terms))

    def _graph_repr(self) -> Any:
        return repr(bool(self.value) if self.is_bool() else pinned(self.value))

    str = _graph_repr


def _compared(relation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compare(a: Any, b: Any) -> Any:
        if type(a) is FreeFloat and same(b, 0) and is_positive(a):  # as `size ** 0.5` checks
            return relation(1, 0)
        if FreeFloat not in (type(a), type(b)) and (same(a, b) or not any(map(is_free, (a, b)))):
            return relation(a, b)
        return _Condition(lambda: relation(a, b))

    return compare


def _maximum(a: Any, b: Any) -> Any:
    return a if a >= b else b


def _minimum(a: Any, b: Any) -> Any:
    return a if a <= b else b


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg", "pos")},
    **{name: getattr(operator, name) for name in ("lshift", "rshift", "abs")},
    **{name: _compared(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(["truediv", "float_truediv", "int_truediv"], operator.truediv),
    **dict.fromkeys(["floordiv", "int_floordiv"], operator.floordiv),
    **dict.fromkeys(["pow", "float_pow", "pow_by_natural"], operator.pow),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "trunc": lambda a: math.floor(a) if a >= 0 else math.ceil(a),
    "is_integer": lambda a: float(a).is_integer(),
    "sym_float": lambda a: a * 1.0,
    "sym_sqrt": square_root,
    "sym_max": _maximum,
    "sym_min": _minimum,
    "sym_not": lambda a: _Condition(lambda: not a),
    "sym_and": lambda a, b: _Condition(lambda: a and b),
    "sym_or": lambda a, b: _Condition(lambda: a or b),
}


def _method(function: Callable[..., Any]) -> Callable[..., SizeNode]:
    def method(*operands: Any) -> SizeNode:
        return SizeNode(function(*(x.value if type(x) is SizeNode else x for x in operands)))

    return method


for _name, _function in _OPERATIONS.items():
    setattr(SizeNode, _name, _method(_function))


def symbol(number: Any) -> Any:
    """A number as PyTorch code sees it."""
    if not is_free(number):
        return number
    return (torch.SymInt if type(number) is FreeSize else torch.SymFloat)(SizeNode(number))


def number(symbol: Any) -> Any:
    value = symbol.node.value
    return bool(value) if type(value) is _Condition else value


def present(number: Any) -> Any:
    """Its value in the call that is being traced. This leaves no guard."""
    if type(number) is FreeSize:
        return value_at(number.assumptions.point, number.polynomial)
    if type(number) is FreeFloat:
        return number.function(*map(present, number.operands))
    return number
