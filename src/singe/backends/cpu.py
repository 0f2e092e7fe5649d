"""The `cpu` device: NumPy arrays, single kernels for large ops, and native programs under `jit`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from singe.backends import chains
from singe.backends.numpy import NumpyBackend
from singe.backends.numpy.backend import quiet_context
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.callsite import warn
from singe.core.dtypes import DType
from singe.core.ops import REDUCTIONS, Op, Rounding, Shape
from singe.graph.executable import Executable
from singe.graph.node import Graph
from singe.graph.sizes import Point

if TYPE_CHECKING:
    from singe.compiler.cpu.target import Target
    from singe.compiler.program import NativeCode

EXACT = frozenset(
    {Op.CAST, Op.NEGATIVE, Op.ABS, Op.SQRT, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE}
    | {Op.MAXIMUM, Op.MINIMUM, Op.AND, Op.OR, Op.XOR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT}
    | {Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.WHERE}
)
"""The elementwise ops whose kernels round as NumPy does."""

ELEMENTARY = frozenset(
    {Op.EXP, Op.EXPM1, Op.SINH, Op.COSH, Op.TANH, Op.ERF, Op.HYPOT}
    | {Op.LOG, Op.LOG1P, Op.LOG2, Op.LOG10, Op.ASINH, Op.ACOSH, Op.ATANH}
    | {Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2}
)
"""Those whose kernels differ in the last bits. POW stays with NumPy, which has shortcuts for the
commonest exponents."""

_KERNEL_TYPES = {
    **dict.fromkeys([Op.SUM, Op.MAX, Op.MIN], (dtypes.float32,)),
    Op.FOLD: (dtypes.float32, dtypes.float64),
}
"""The ops whose kernels are faster than NumPy only for some types."""

LEAST_ELEMENTS = {
    **dict.fromkeys([*EXACT, *ELEMENTARY, *_KERNEL_TYPES, Op.RANDOM_BITS, Op.UNFOLD], 2**16),
    Op.ERF: 2**15,
}
"""The size from which an op gets a kernel: about where NumPy takes longer than calling one."""

LEAST_MULTIPLY_ADDS = {
    Op.MATMUL: 2**22,
    **dict.fromkeys([Op.CONV, Op.CONV_INPUT_GRAD, Op.CONV_WEIGHT_GRAD], 2**20),
}
_UNTHREADED_PRODUCT = 2**19 - 1  # multiply-adds that OpenBLAS leaves to the calling thread
_LEAST_MATRIX = 16
_SHRINKING = frozenset({*REDUCTIONS, Op.FOLD})
_BLAS_TYPES = (dtypes.float32, dtypes.float64)
_run_numpy = NumpyBackend.run
_REFERENCE = NumpyBackend()


class CpuBackend(NumpyBackend):
    device = "cpu"
    target: Target | None = None
    """The CPU to generate code for, if not this one with its widest vectors."""

    def run(self, op: Op, inputs: Sequence[Array], shape: Shape, dtype: DType, attrs: Any) -> Array:
        least = LEAST_ELEMENTS.get(op)
        if least is not None:
            is_large = (inputs[0].size if op in _SHRINKING else math.prod(shape)) >= least
            if is_large and dtype in _KERNEL_TYPES.get(op, [dtype]):
                return self._run_large(op, inputs, shape, dtype, attrs)
        elif op in LEAST_MULTIPLY_ADDS:
            if len(shape) == 2 and _is_like_a_weight_gradient(*inputs):
                return self._contract(op, (inputs[1].T, inputs[0].T), shape[::-1], dtype, attrs).T
            return self._contract(op, inputs, shape, dtype, attrs)
        return _run_numpy(self, op, inputs, shape, dtype, attrs)

    def _run_large(
        self, op: Op, inputs: Sequence[Array], shape: Shape, dtype: DType, attrs: Any
    ) -> Array:
        result: Array | None = None
        if kernels := _kernels():
            result = kernels.run(self.target, _REFERENCE, op, inputs, shape, dtype, attrs)
        return _run_numpy(self, op, inputs, shape, dtype, attrs) if result is None else result

    def _contract(
        self, op: Op, inputs: Sequence[Array], shape: Shape, dtype: DType, attrs: Any
    ) -> Array:
        work = _multiply_adds(op, inputs, shape)
        if work < LEAST_MULTIPLY_ADDS[op]:
            is_plain = op is Op.MATMUL and dtype in _BLAS_TYPES and attrs is not Rounding.ALWAYS
            if work > _UNTHREADED_PRODUCT and is_plain:
                return quiet_context().run(_multiply_in_pieces, inputs[0], inputs[1], shape)
            return _run_numpy(self, op, inputs, shape, dtype, attrs)
        # A product with a vector, or of tiny matrices, is limited by memory, and NumPy is as fast.
        is_thin = op is Op.MATMUL and (1 in shape[-2:] or math.prod(shape[-2:]) < _LEAST_MATRIX)
        if is_thin or not dtype.is_float:
            return _run_numpy(self, op, inputs, shape, dtype, attrs)
        return self._run_large(op, inputs, shape, dtype, attrs)

    def fuse(self, graph: Graph) -> Callable[..., list[Array]] | None:
        if not chains.is_chain(graph):
            return None
        if graph.outputs[0].size < LEAST_ELEMENTS[Op.ADD]:
            return chains.in_numpy(graph.inputs, graph.outputs)
        is_exact = all(node.op in EXACT for node in graph.nodes() if node.shape and node.inputs)
        if not is_exact or (kernels := _kernels()) is None:
            return None
        return chains.in_kernel(graph, functools.partial(kernels.fused, self.target, _REFERENCE))

    def can_compile(self) -> bool:
        try:
            import llvmlite.binding  # noqa: F401
        except (ImportError, OSError) as error:
            warn(f"the cpu device runs uncompiled, and slowly, without llvmlite: {error}")
            return False
        return True

    def is_fast_at_bfloat16(self) -> bool:
        if _kernels() is None:
            return False
        from singe.compiler.cpu import target

        return (self.target or target.host()).is_fast_at_bfloat16

    def compile(self, graph: Graph, weights: Sequence[int] = ()) -> Executable:
        return self._code(graph, weights, has_free_axes=False).at({})

    def compile_family(
        self, graph: Graph, weights: Sequence[int] = ()
    ) -> Callable[[Point], Executable]:
        return self._code(graph, weights, has_free_axes=True).at

    def _code(self, graph: Graph, weights: Sequence[int], *, has_free_axes: bool) -> NativeCode:
        from singe.compiler.cpu import target
        from singe.compiler.program import NativeCode

        if _kernels.cache_info().currsize and (kernels := _kernels()):
            kernels.release_memory()  # a program has memory of its own
        return NativeCode(
            graph, self.target or target.host(), _REFERENCE, weights, has_free_axes=has_free_axes
        )


@functools.cache
def _kernels() -> ModuleType | None:
    """Imported at the first large op, since LLVM is slow to load and may be missing."""
    try:
        import llvmlite.binding  # noqa: F401
    except (ImportError, OSError):
        return None
    from singe.compiler import single_ops

    return single_ops


def _is_like_a_weight_gradient(left: Array, right: Array) -> bool:
    """Whether a product is `x.mT @ y`, whose result is best laid out transposed as well.

    A linear layer's weight gradient is such a product, and the update reads it transposed.
    """
    return left.flags.f_contiguous and not left.flags.c_contiguous and right.flags.c_contiguous


def _multiply_in_pieces(left: Array, right: Array, shape: Shape) -> Array:
    """OpenBLAS's threads wait for each other: milliseconds a product, if a core is busy."""
    result = np.empty(shape, left.dtype)
    rows, columns = shape[-2:]
    pieces = -(-rows * columns * left.shape[-1] // _UNTHREADED_PRODUCT)
    step = max(1, max(rows, columns) // pieces)
    for start in range(0, max(rows, columns), step):
        piece = slice(start, start + step)
        if rows > columns:
            np.matmul(left[..., piece, :], right, result[..., piece, :])
        else:
            np.matmul(left, right[..., piece], result[..., piece])
    return result


def _multiply_adds(op: Op, inputs: Sequence[Array], shape: Shape) -> int:
    a, b = inputs
    if op is Op.MATMUL:
        return math.prod(shape) * int(a.shape[-1])
    outputs = math.prod(shape) if op is Op.CONV else a.size
    return outputs * math.prod((shape if op is Op.CONV_WEIGHT_GRAD else b.shape)[1:])
