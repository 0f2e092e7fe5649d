"""The primitive operations, as data. Backends implement these; everything else is composed.

The tensor layer checks operands and works out each result's shape and type, so a backend may
assume that they are valid. An op's settings travel beside it as one hashable `attrs` value.
"""

import enum
from typing import NamedTuple

Shape = tuple[int, ...]


class Op(enum.StrEnum):
    # Sources.
    FULL = enum.auto()  # attrs: the number
    IOTA = enum.auto()  # each element's row-major position, as int64
    RANDOM_BITS = enum.auto()  # (seed, draw), int64 scalars -> Philox4x32-10 words, as int32

    # Elementwise. Operands broadcast, and share a type (but for WHERE's condition).
    CAST = enum.auto()  # to an int, floats truncate and saturate, and NaN gives 0
    NEGATIVE = enum.auto()
    ABS = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG1P = enum.auto()
    TANH = enum.auto()
    ERF = enum.auto()
    FLOOR = enum.auto()  # floats only
    ROUND = enum.auto()  # floats only; a tie goes to the even number
    MATH = enum.auto()  # attrs: Math
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()  # floats only
    FLOOR_DIVIDE = enum.auto()  # as Python's //; an int divided by zero gives 0
    REMAINDER = enum.auto()  # as Python's %; an int divided by zero leaves 0
    MAXIMUM = enum.auto()  # passes a NaN on
    MINIMUM = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT_LEFT = enum.auto()  # a count that is negative or beyond the width shifts everything out
    SHIFT_RIGHT = enum.auto()  # likewise; it keeps the sign
    EQUAL = enum.auto()
    NOT_EQUAL = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    WHERE = enum.auto()

    # Movement.
    RESHAPE = enum.auto()
    BROADCAST = enum.auto()
    PERMUTE = enum.auto()  # attrs: the source axis of each result axis
    SLICE = enum.auto()  # attrs: Lattice, in the operand
    PLACE = enum.auto()  # attrs: Lattice, in the result, which is zero elsewhere
    CONCAT = enum.auto()  # attrs: the axis
    # attrs: Window, without groups. Its padding reads as zero.
    UNFOLD = enum.auto()  # [batch, channels, *sizes] -> [batch, channels, *positions, *kernel]
    FOLD = enum.auto()  # the other way, adding up where windows overlap

    # Along the axis in attrs. An index is int64, in range, and has the rank of the other operands.
    GATHER = enum.auto()  # (x, index), which broadcast to the result along the other axes
    # (base, index, values): values has base's shape but along the axis, and index broadcasts to it.
    SCATTER_ADD = enum.auto()
    SCATTER = enum.auto()  # of values with one index, the last wins
    ARGSORT = enum.auto()  # ascending and stable, with NaN last
    CUMULATIVE_SUM = enum.auto()
    CUMULATIVE_PROD = enum.auto()

    # Reductions. attrs: the sorted axes, which stay in the result with size 1.
    SUM = enum.auto()
    PROD = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()

    # Contractions. A convolution's attrs are a Window.
    MATMUL = enum.auto()  # [..., m, k] and [..., k, n]; the leading axes broadcast
    CONV = enum.auto()  # (input, weight) -> output
    CONV_INPUT_GRAD = enum.auto()  # (output gradient, weight) -> input gradient
    CONV_WEIGHT_GRAD = enum.auto()  # (output gradient, input) -> weight gradient


_ORDER = list(Op)
ELEMENTWISE = frozenset(_ORDER[_ORDER.index(Op.CAST) : _ORDER.index(Op.WHERE) + 1])
REDUCTIONS = {Op.SUM: Op.ADD, Op.PROD: Op.MULTIPLY, Op.MAX: Op.MAXIMUM, Op.MIN: Op.MINIMUM}
"""Each reduction, with the elementwise op that joins two of its terms."""


class Composite(enum.StrEnum):
    """Ops that are composed of primitives, but keep a name in a graph. Their arguments follow."""

    SIGMOID = enum.auto()  # (x)
    GELU = enum.auto()  # (x)
    GELU_TANH = enum.auto()  # (x)
    SOFTMAX = enum.auto()  # (x, axis)
    LOG_SOFTMAX = enum.auto()  # (x, axis)
    SAFE_SOFTMAX = enum.auto()  # (x), along the last axis; a row of -inf gives zeros
    STANDARDIZE = enum.auto()  # (x, axes, eps) -> result, mean, variance
    LAYER_NORM = enum.auto()  # (x, weight or None, bias or None, axes, eps)
    BATCH_NORM = enum.auto()  # (x, weight or None, bias or None, mean, variance, eps)
    ATTENTION = enum.auto()  # (query, key, value, dropout, scale, grouped, *masks) -> y, weights


class Math(enum.StrEnum):
    """Float functions that get no kernel of their own, by their names in C and the array API."""

    SIN = enum.auto()
    COS = enum.auto()
    TAN = enum.auto()
    ASIN = enum.auto()
    ACOS = enum.auto()
    ATAN = enum.auto()
    SINH = enum.auto()
    COSH = enum.auto()
    ASINH = enum.auto()
    ACOSH = enum.auto()
    ATANH = enum.auto()
    LOG2 = enum.auto()
    LOG10 = enum.auto()
    # Of two operands.
    POW = enum.auto()
    ATAN2 = enum.auto()
    HYPOT = enum.auto()
    COPYSIGN = enum.auto()
    NEXTAFTER = enum.auto()  # float32 and float64 only


class StridedSlice(NamedTuple):
    """Evenly spaced positions along each axis. Steps may be negative."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def slices(self, counts: Shape) -> tuple[slice, ...]:
        """The same positions as Python slices, given how many there are along each axis."""
        slices = []
        for start, step, count in zip(self.starts, self.steps, counts, strict=True):
            stop = start + step * count
            slices.append(slice(start, stop if stop >= 0 else None, step) if count else slice(0))
        return tuple(slices)


class Window(NamedTuple):
    """How a kernel slides. Each tuple has an entry per spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
