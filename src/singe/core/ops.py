"""The primitive operations, as data. Backends implement these; everything else is composed.

The tensor layer checks operands and works out each result's shape and type, so a backend may
assume that they are valid. An op's settings travel beside it as one hashable `attrs` value.
"""

import enum
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Op(enum.StrEnum):
    # Sources.
    FULL = enum.auto()  # attrs: the number
    IOTA = enum.auto()  # each element's row-major position, as int64
    # (seed, draw) -> Philox4x32-10 words, as int32. The operands are int64 scalars, or have the
    # result's leading axes, and then each of their elements starts a stream of its own.
    RANDOM_BITS = enum.auto()

    # Elementwise, each with a row in `ELEMENTWISE`.
    # Operands broadcast, and share a type (but for WHERE's condition).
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
    SIN = enum.auto()  # floats only, as are those down to NEXTAFTER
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
    POW = enum.auto()
    ATAN2 = enum.auto()
    HYPOT = enum.auto()
    COPYSIGN = enum.auto()
    NEXTAFTER = enum.auto()  # float32 and float64 only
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
    SLICE = enum.auto()  # attrs: StridedSlice, in the operand
    PLACE = enum.auto()  # attrs: StridedSlice, in the result, which is zero elsewhere
    CONCAT = enum.auto()  # attrs: the axis
    # (x, after) -> x, as a value that equals no other and exists only once `after` does. Backends
    # never see it.
    BARRIER = enum.auto()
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

    # Contractions. A convolution's attrs are a Window, and a matmul's a Rounding or None.
    MATMUL = enum.auto()  # [..., m, k] and [..., k, n]; the leading axes broadcast
    CONV = enum.auto()  # (input, weight) -> output
    CONV_INPUT_GRAD = enum.auto()  # (output gradient, weight) -> input gradient
    CONV_WEIGHT_GRAD = enum.auto()  # (output gradient, input) -> weight gradient


class Elementwise(NamedTuple):
    """How each library spells an elementwise primitive. Where one is empty, its user has code."""

    numpy: str | Callable[..., Any] = ""
    """The name of a function, or a formula that takes the library's module and the operands."""
    torch: str | Callable[..., Any] = ""
    """Likewise."""
    onnx: str = ""
    cost: int = 20
    """Roughly how many vector instructions it takes. A cheap op is recomputed, not stored."""


ELEMENTWISE = {
    Op.CAST: Elementwise(cost=1),
    Op.NEGATIVE: Elementwise(numpy="negative", torch="neg", onnx="Neg", cost=1),
    Op.ABS: Elementwise(numpy="abs", onnx="Abs", cost=1),
    Op.SQRT: Elementwise(numpy="sqrt", torch="sqrt", onnx="Sqrt", cost=6),
    Op.EXP: Elementwise(numpy="exp", torch="exp", onnx="Exp"),
    Op.EXPM1: Elementwise(numpy="expm1", torch="expm1"),
    Op.LOG: Elementwise(numpy="log", torch="log", onnx="Log"),
    Op.LOG1P: Elementwise(numpy="log1p", torch="log1p"),
    Op.TANH: Elementwise(numpy="tanh", torch="tanh", onnx="Tanh"),
    Op.ERF: Elementwise(torch="erf", onnx="Erf"),
    Op.FLOOR: Elementwise(numpy="floor", torch="floor", onnx="Floor", cost=1),
    Op.ROUND: Elementwise(numpy="rint", torch="round", onnx="Round", cost=1),
    Op.SIN: Elementwise(numpy="sin", torch="sin", onnx="Sin"),
    Op.COS: Elementwise(numpy="cos", torch="cos", onnx="Cos"),
    Op.TAN: Elementwise(numpy="tan", torch="tan", onnx="Tan", cost=50),
    Op.ASIN: Elementwise(numpy="asin", torch="asin", onnx="Asin"),
    Op.ACOS: Elementwise(numpy="acos", torch="acos", onnx="Acos"),
    Op.ATAN: Elementwise(numpy="atan", torch="atan", onnx="Atan", cost=40),
    Op.SINH: Elementwise(numpy="sinh", torch="sinh", onnx="Sinh"),
    Op.COSH: Elementwise(numpy="cosh", torch="cosh", onnx="Cosh"),
    Op.ASINH: Elementwise(numpy="asinh", torch="asinh", onnx="Asinh", cost=50),
    Op.ACOSH: Elementwise(numpy="acosh", torch="acosh", onnx="Acosh", cost=50),
    Op.ATANH: Elementwise(numpy="atanh", torch="atanh", onnx="Atanh", cost=50),
    Op.LOG2: Elementwise(numpy="log2", torch="log2"),
    Op.LOG10: Elementwise(numpy="log10", torch="log10"),
    Op.POW: Elementwise(numpy="pow", torch="pow", onnx="Pow", cost=80),
    Op.ATAN2: Elementwise(numpy="atan2", torch="atan2", cost=50),
    Op.HYPOT: Elementwise(numpy="hypot", torch="hypot"),
    Op.COPYSIGN: Elementwise(numpy="copysign", torch="copysign"),
    Op.NEXTAFTER: Elementwise(numpy="nextafter", torch="nextafter"),
    Op.ADD: Elementwise(numpy="add", torch="add", onnx="Add", cost=1),
    Op.SUBTRACT: Elementwise(numpy="subtract", torch="sub", onnx="Sub", cost=1),
    Op.MULTIPLY: Elementwise(numpy="multiply", torch="mul", onnx="Mul", cost=1),
    Op.DIVIDE: Elementwise(numpy="divide", torch="div", onnx="Div", cost=6),
    Op.FLOOR_DIVIDE: Elementwise(numpy="floor_divide", cost=50),
    Op.REMAINDER: Elementwise(numpy="remainder", cost=50),
    Op.MAXIMUM: Elementwise(numpy="maximum", torch="maximum", onnx="Max", cost=1),
    Op.MINIMUM: Elementwise(numpy="minimum", torch="minimum", onnx="Min", cost=1),
    Op.AND: Elementwise(numpy="bitwise_and", torch="bitwise_and", cost=1),
    Op.OR: Elementwise(numpy="bitwise_or", torch="bitwise_or", cost=1),
    Op.XOR: Elementwise(numpy="bitwise_xor", torch="bitwise_xor", cost=1),
    Op.SHIFT_LEFT: Elementwise(numpy="left_shift", cost=1),
    Op.SHIFT_RIGHT: Elementwise(numpy="right_shift", cost=1),
    Op.EQUAL: Elementwise(numpy="equal", torch="eq", onnx="Equal", cost=1),
    Op.NOT_EQUAL: Elementwise(numpy="not_equal", torch="ne", cost=1),
    Op.LESS: Elementwise(numpy="less", torch="lt", onnx="Less", cost=1),
    Op.LESS_EQUAL: Elementwise(numpy="less_equal", torch="le", onnx="LessOrEqual", cost=1),
    Op.WHERE: Elementwise(numpy="where", torch="where", onnx="Where", cost=1),
}


def functions_in(library: ModuleType) -> dict[Op, Callable[..., Any]]:
    """The elementwise primitives that NumPy or PyTorch computes as they are."""
    spellings = {op: getattr(row, library.__name__) for op, row in ELEMENTWISE.items()}
    return {
        op: functools.partial(name, library) if callable(name) else getattr(library, name)
        for op, name in spellings.items()
        if name
    }


VIEWS = (Op.RESHAPE, Op.BROADCAST, Op.PERMUTE, Op.SLICE)
"""The primitives that need not copy their operand."""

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
    # These two take (grouped, *terms, *matrices), which `graph/attention.py` describes.
    ATTENTION = enum.auto()  # -> output, and each row's peak and total
    ATTENTION_GRADIENT = enum.auto()  # -> the gradients of query, key and value


class MatrixOp(enum.StrEnum):
    """The host calls on square matrices for which a compiler may have a kernel.

    Their operands have the same leading axes. They compute in float64, and never raise.
    """

    CHOLESKY = (
        enum.auto()
    )  # (a) -> the lower factor, and a `MatrixStatus`; reads the lower triangle
    SOLVE = enum.auto()  # (a, b) -> x, and a `MatrixStatus`
    SOLVE_LOWER = enum.auto()  # likewise, reading one triangle
    SOLVE_UPPER = enum.auto()
    SLOGDET = enum.auto()  # (a) -> sign and logarithm, in float64. NaN unless a is finite.
    COFACTORS = enum.auto()  # (a) -> the determinant's gradient

    @property
    def solves(self) -> bool:
        return self in (MatrixOp.SOLVE, MatrixOp.SOLVE_LOWER, MatrixOp.SOLVE_UPPER)


class MatrixStatus(enum.IntEnum):
    """What became of one matrix, as an int64."""

    OK = 0
    NOT_FINITE = enum.auto()
    SINGULAR = enum.auto()
    NOT_POSITIVE_DEFINITE = enum.auto()
    NOT_CONVERGED = enum.auto()


SINGULAR_CONDITION = 2.0**49
"""Rounding may leave a singular matrix a tiny pivot in place of zero. So a matrix also counts as
singular if norm(abs(a * inv(a).mT).sum(-1)) reaches this. Each sum is the determinant's condition
number for one row, which no scaling of rows or columns changes. Adding them up would take the rows'
rounding errors to agree, and refuse large kernel matrices with little jitter."""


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


class Rounding(enum.StrEnum):
    """When a contraction of float32 rounds its operands to bfloat16. It adds up in float32."""

    IF_FASTER = enum.auto()
    ALWAYS = enum.auto()


class Window(NamedTuple):
    """How a kernel slides. Each tuple has an entry per spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    rounding: Rounding | None = None


def rounding_in(attrs: Any) -> Rounding | None:
    """That of any primitive, from its attrs."""
    found = attrs.rounding if type(attrs) is Window else attrs
    return found if type(found) is Rounding else None


def without_rounding(attrs: Any) -> Any:
    """The attrs of the same primitive in another type than float32."""
    if rounding_in(attrs) is None:
        return attrs
    return attrs._replace(rounding=None) if type(attrs) is Window else None
