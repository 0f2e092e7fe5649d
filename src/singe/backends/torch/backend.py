"""The table from primitives to PyTorch.

No tensor here ever requires a gradient, so PyTorch records nothing, and none is written to once
it has been returned.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from singe.backends.torch import contractions, elementwise, indexing, movement, reductions
from singe.backends.torch.cuda import Recorder
from singe.backends.torch.graphs import RECORDINGS_KEPT, GraphedProgram, Graphs
from singe.backends.torch.philox import random_bits
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape, rounding_in
from singe.graph.executable import Executable
from singe.graph.interpreter import Interpreter, prepared
from singe.graph.node import Graph
from singe.graph.rewrite import resized
from singe.graph.sizes import Point, value_at

_TYPES = {dtype: getattr(torch, name) for name, dtype in dtypes.DTYPES.items()}
_HOST = torch.device("cpu")
_AMPERE = (8, 0)  # the first GPUs that multiply bfloat16 in hardware
_TAKING_HALVES = frozenset({*movement.OPS, Op.WHERE, Op.GATHER, Op.SCATTER, Op.SUM})
"""Ops for which half types need not be widened: they round nothing, or widen as they go."""


class TorchBackend:
    def __init__(
        self,
        device: str,
        place: torch.device,
        *,
        has_float64: bool = True,
        recorder: Recorder | None = None,
    ) -> None:
        """On a `place` without float64, such tensors stay on the host and are computed there."""
        self.device = device
        self._place = place
        self._has_float64 = has_float64
        self._graphs = None if recorder is None else Graphs(recorder)

    def run(
        self, op: Op, inputs: Sequence[torch.Tensor], shape: Shape, dtype: DType, attrs: Any
    ) -> torch.Tensor:
        kind = _TYPES[dtype]
        home = place = self._place_for(kind)
        if 0 in shape:  # many of PyTorch's kernels refuse these
            return self.empty(shape, dtype)
        if not self._has_float64 and torch.float64 in (kind, *(x.dtype for x in inputs)):
            place, inputs = _HOST, [x.to(_HOST) for x in inputs]
        if dtype.is_half and op not in _TAKING_HALVES:
            if op is Op.COPYSIGN:
                return elementwise.copysign_of_halves(*inputs)
            inputs = [x.float() if x.dtype == kind else x for x in inputs]
        result = self._compute(op, inputs, shape, dtype, attrs, place)
        if result.dtype != kind:
            result = result.to(kind)
        return result if place is home else result.to(home)

    def _compute(
        self,
        op: Op,
        inputs: Sequence[torch.Tensor],
        shape: Shape,
        dtype: DType,
        attrs: Any,
        place: torch.device,
    ) -> torch.Tensor:
        """The result, perhaps in a wider type."""
        if op in elementwise.FUNCTIONS:
            return elementwise.FUNCTIONS[op](*inputs)
        if op in movement.OPS:
            return movement.move(op, inputs, shape, attrs)
        match op:
            case Op.FULL:
                return _scalar(attrs, dtype, place).expand(shape)
            case Op.IOTA:
                return torch.arange(math.prod(shape), device=place).reshape(shape)
            case Op.RANDOM_BITS:
                return random_bits(inputs[0], inputs[1], shape)
            case Op.CAST:
                return elementwise.cast(inputs[0], dtype, _TYPES[dtypes.widened(dtype)])
            case Op.FOLD:
                return movement.fold(inputs[0], shape, attrs)
            case Op.GATHER:
                return indexing.gather(inputs[0], inputs[1], shape, attrs)
            case Op.SCATTER:
                return indexing.scatter(inputs[0], inputs[1], inputs[2], attrs)
            case Op.SCATTER_ADD:
                return indexing.scatter_add(inputs[0], inputs[1], inputs[2], attrs)
            case Op.ARGSORT:
                return indexing.argsort(inputs[0], attrs)
            case Op.MATMUL | Op.CONV | Op.CONV_INPUT_GRAD | Op.CONV_WEIGHT_GRAD:
                with _without_autocast(place):
                    return self._contract(op, inputs[0], inputs[1], shape, attrs)
        return self._reduce(op, inputs[0], attrs)

    def _contract(
        self, op: Op, a: torch.Tensor, b: torch.Tensor, shape: Shape, attrs: Any
    ) -> torch.Tensor:
        if rounding_in(attrs):
            a, b = a.bfloat16(), b.bfloat16()
            if not self.is_fast_at_bfloat16():
                a, b = a.float(), b.float()
            elif op is Op.MATMUL:
                return contractions.matmul_into_float32(a, b, shape)
        if op is Op.MATMUL:
            return contractions.matmul(a, b, shape)
        return contractions.convolution(op, a, b, shape, attrs)

    def is_fast_at_bfloat16(self) -> bool:
        return self._place.type == "cuda" and _capability(self._place) >= _AMPERE

    def _reduce(self, op: Op, x: torch.Tensor, axes: Any) -> torch.Tensor:
        if axes == ():  # which PyTorch would take to mean all of them
            return x
        is_narrow = x.is_floating_point() and x.dtype != torch.float64
        if op is Op.SUM and is_narrow and self.device.startswith("torch:cuda"):
            return reductions.sum_in_blocks(x, axes)
        # The device without float64 is Apple's, where PyTorch 2.13 may give 0 for an int64 extreme.
        if op in (Op.MAX, Op.MIN) and x.dtype == torch.int64 and not self._has_float64:
            return reductions.extreme_by_halves(op, x, axes)
        return reductions.reduce(op, x, axes, self._total_type(x))

    def _total_type(self, x: torch.Tensor) -> torch.dtype:
        """In which to add or multiply many elements. Ints wrap round alike in any width."""
        if not x.is_floating_point():
            return torch.int64
        return torch.float64 if self._has_float64 or x.dtype == torch.float64 else torch.float32

    def _place_for(self, kind: torch.dtype) -> torch.device:
        return self._place if self._has_float64 or kind != torch.float64 else _HOST

    def empty(self, shape: Shape, dtype: DType) -> torch.Tensor:
        return torch.empty(shape, dtype=_TYPES[dtype], device=self._place_for(_TYPES[dtype]))

    def from_numpy(self, array: Array) -> torch.Tensor:
        dtype = dtypes.from_numpy(array.dtype)
        if not _can_be_shared(array):
            array = np.array(array, dtype.numpy, order="C")
        # NumPy's bfloat16 is an extension that PyTorch doesn't know, so it travels as its bits.
        bits = array.view(np.int16) if dtype is dtypes.bfloat16 else array
        return torch.from_numpy(bits).view(_TYPES[dtype]).to(self._place_for(_TYPES[dtype]))

    def to_numpy(self, storage: torch.Tensor) -> Array:
        array: Array
        if storage.dtype == torch.bfloat16:
            array = storage.to(_HOST).view(torch.int16).numpy().view(dtypes.bfloat16.numpy)
        else:
            array = storage.to(_HOST).numpy()
        array.flags.writeable = False
        return array

    def check(
        self, failed: torch.Tensor, witness: torch.Tensor, error: Callable[[int], Exception]
    ) -> None:
        if failed.item():
            raise error(int(witness.item()))

    def can_compile(self) -> bool:
        return True

    def compile_family(
        self, graph: Graph, weights: Sequence[int] = ()
    ) -> Callable[[Point], Executable]:
        @functools.lru_cache(RECORDINGS_KEPT)
        def program(*sizes: tuple[str, int]) -> Executable:
            return self.compile(resized(graph, functools.partial(value_at, dict(sizes))))

        return lambda point: program(*point.items())

    def compile(self, graph: Graph, weights: Sequence[int] = ()) -> Executable:
        graph = prepared(graph)
        if self._graphs is None:
            return Interpreter(graph, self)
        return GraphedProgram(graph, self, self._graphs)


@functools.cache
def _capability(place: torch.device) -> tuple[int, int]:
    major, minor = torch.cuda.get_device_capability(place)
    return major, minor


def _without_autocast(place: torch.device) -> contextlib.AbstractContextManager[object]:
    """A caller's `torch.autocast` block is meant for their PyTorch code, not for singe's types."""
    if torch.amp.is_autocast_available(place.type) and torch.is_autocast_enabled(place.type):
        suspended: contextlib.AbstractContextManager[object]
        suspended = torch.autocast(place.type, enabled=False)
        return suspended
    return contextlib.nullcontext()


def _can_be_shared(array: Array) -> bool:
    whole_steps = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return whole_steps and array.flags.writeable and array.flags.aligned and array.dtype.isnative


def _scalar(number: dtypes.Number, dtype: DType, place: torch.device) -> torch.Tensor:
    # Rounded by NumPy, since PyTorch refuses a number that overflows to infinity.
    with np.errstate(over="ignore"):
        rounded = np.asarray(number).astype(dtype.numpy).item()
    return torch.full((), rounded, dtype=_TYPES[dtype], device=place)
