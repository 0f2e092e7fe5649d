"""The graph that an export works on: like a traced one, but its sizes may be formulas."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from singe.core.backend import Array
from singe.core.dtypes import DType, float64
from singe.core.ops import Op
from singe.export.onnx.sizes import Size

Sizes = tuple[Size, ...]


class Leaf(enum.StrEnum):
    INPUT = enum.auto()  # attrs: the name
    STORED = enum.auto()  # attrs: Stored
    RAMP = enum.auto()  # attrs: Ramp


class Fused(enum.StrEnum):
    """Ops that singe composes and that ONNX, or its runtimes, have whole."""

    RELU = enum.auto()
    LEAKY_RELU = enum.auto()  # attrs: the slope
    CLIP = enum.auto()  # (x, low, high)
    SIGMOID = enum.auto()
    GELU = enum.auto()
    GELU_TANH = enum.auto()
    SOFTMAX = enum.auto()  # attrs: the axis
    SOFTMAX_OR_ZEROS = enum.auto()  # along the last axis; a row of -inf gives zeros
    LOG_SOFTMAX = enum.auto()  # attrs: the axis
    MEAN = enum.auto()  # as a reduction
    LAYER_NORM = enum.auto()  # (x, scale, bias); attrs: epsilon
    BATCH_NORM = enum.auto()  # (x, scale, bias, mean, variance); attrs: epsilon
    MAX_POOL = enum.auto()  # attrs: the kernel and the Window
    AVERAGE_POOL = enum.auto()  # likewise; the padding counts
    TAKE = enum.auto()  # (x, index of any shape); attrs: the axis
    GEMM = enum.auto()  # (a, b) or (a, b, bias); attrs: whether b is transposed


class Stored:
    """Known values. Those of a model's own tensors have a path."""

    __slots__ = ("array", "path")

    def __init__(self, array: Array, path: str = "") -> None:
        self.array = array
        self.path = path


class Ramp(NamedTuple):
    """Values that start at `first` and change by a step along each free axis."""

    first: Stored
    steps: tuple[tuple[int, Stored], ...]


class Site(NamedTuple):
    """Where an op was asked for."""

    line: str = ""
    layer: str = ""

    def __str__(self) -> str:
        return f"{self.line} (in {self.layer})" if self.layer else self.line


class Term:
    """One op applied to other terms. Terms compare by identity and are never changed."""

    __slots__ = ("attrs", "dtype", "inputs", "is_known", "op", "shape", "site")
    __match_args__ = ("op", "inputs", "attrs")

    def __init__(
        self, op: str, inputs: Sequence[Term], shape: Sizes, dtype: DType, attrs: Any, site: Site
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.shape = shape
        self.dtype = dtype
        self.attrs = attrs
        self.site = site
        self.is_known: bool = op is not Leaf.INPUT and all(x.is_known for x in inputs)
        """Whether the values of the graph's inputs play no part in it."""

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


def ordered(roots: Iterable[Term]) -> list[Term]:
    """The roots and all that they need, operands first, in an order that only structure decides."""
    done: dict[Term, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        term, is_ready = pending.pop()
        if is_ready:
            done[term] = None
        elif term not in done:
            pending.append((term, True))
            pending += [(x, False) for x in reversed(term.inputs)]
    return list(done)


def rebuilt(roots: Sequence[Term], change: Callable[[Term, list[Term]], Term]) -> list[Term]:
    """The roots after `change(term, its changed operands)` has replaced each term."""
    new: dict[Term, Term] = {}
    for term in ordered(roots):
        new[term] = change(term, [new[x] for x in term.inputs])
    return [new[root] for root in roots]


Rule = Callable[["Builder", Term], Term | None]


class Builder:
    """Makes terms. Equal ones are merged, and the first rule that fits replaces each new one."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._made: dict[Any, Term] = {}
        self._site = Site()

    def rewritten(self, roots: Sequence[Term]) -> list[Term]:
        def copy(term: Term, inputs: list[Term]) -> Term:
            self._site = term.site
            return self.term(term.op, inputs, term.shape, term.dtype, term.attrs)

        return rebuilt(roots, copy)

    def term(
        self, op: str, inputs: Sequence[Term], shape: Sizes, dtype: DType, attrs: Any = None
    ) -> Term:
        key = (op, *inputs, shape, dtype, repr(attrs) if op is Op.FULL else attrs)  # -0.0 == 0.0
        if key not in self._made:
            new = Term(op, inputs, shape, dtype, attrs, self._site)
            self._made[key] = next(filter(None, (rule(self, new) for rule in self._rules)), new)
        return self._made[key]

    def like(self, model: Term, op: str, inputs: Sequence[Term], attrs: Any = None) -> Term:
        """A term with the shape and type of another."""
        return self.term(op, inputs, model.shape, model.dtype, attrs)

    def full(self, number: Any, shape: Sizes, dtype: DType) -> Term:
        return self.term(Op.FULL, (), shape, dtype, number)

    def reshape(self, x: Term, shape: Sizes) -> Term:
        return self.term(Op.RESHAPE, (x,), shape, x.dtype)

    def broadcast(self, x: Term, shape: Sizes) -> Term:
        return self.term(Op.BROADCAST, (x,), shape, x.dtype)

    def cast(self, x: Term, dtype: DType) -> Term:
        return self.term(Op.CAST, (x,), x.shape, dtype)


def broadcast_shape(*shapes: Sizes) -> Sizes:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def resized(shape: Sizes, axis: int, size: Size) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])


def changes_nothing(term: Term) -> bool:
    """Whether the term is its operand, for an op that only moves or combines elements."""
    if len(term.inputs) != 1 or term.shape != term.inputs[0].shape:
        return False
    if term.op in (Op.SLICE, Op.PLACE):
        return all(n == 1 or step == 1 for n, step in zip(term.shape, term.attrs[1], strict=True))
    return term.op in (Op.RESHAPE, Op.BROADCAST, Op.CONCAT, Op.SUM, Op.PROD, Op.MAX, Op.MIN)


def fits_float32(term: Term) -> bool:
    """Whether float32, which ONNX's attributes and ONNX Runtime's pooling use, is enough for it."""
    return term.dtype.is_float and term.dtype is not float64
