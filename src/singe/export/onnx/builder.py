"""Writing ONNX nodes as formulas, in the element types for which ONNX Runtime has kernels."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType, Kind
from singe.graph.sizes import (
    Extreme,
    Polynomial,
    Quotient,
    Size,
    Sizes,
    is_at_most,
    is_static,
    variable,
)

uint64 = DType("uint64", Kind.INT, 8)
"""Only for shifts, which ONNX has for no signed type."""
TYPE_CODES = {
    dtypes.float32: 1,
    dtypes.uint8: 2,
    dtypes.int8: 3,
    dtypes.int16: 5,
    dtypes.int32: 6,
    dtypes.int64: 7,
    dtypes.bool_: 9,
    dtypes.float16: 10,
    dtypes.float64: 11,
    uint64: 13,
    dtypes.bfloat16: 16,
}
"""The values of onnx.TensorProto.DataType."""

_ANY_TYPE = {
    *("Concat", "Gather", "GatherElements", "Identity", "Reshape", "Shape", "Slice", "Transpose"),
    *("And", "Not", "Or", "Xor", "BitShift", "Squeeze", "Unsqueeze"),
}
_NO_FLOAT64 = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Erf", "Sinh", "Tan"),
    *("Conv", "ConvTranspose"),
}
_NO_FLOAT16 = {"CumSum", "IsInf", "Mod", "ReduceProd", "ReduceSum", "ScatterElements", "TopK"}
_TAKE_BOOLS = {"Equal", "Expand", "Pad"}
_GIVE_BOOLS = {"Equal", "IsInf", "IsNaN", "Less", "LessOrEqual"}
_DATA_OPERANDS = {
    **dict.fromkeys(("CumSum", "Expand", "Pad", "TopK"), (0,)),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), (0,)),
    "ScatterElements": (0, 2),
    "Where": (1, 2),
}
"""For ops with operands of several types: those that have the op's own type."""


class OnnxNode(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Port(NamedTuple):
    """An input or output of a graph."""

    shape: Sizes
    dtype: DType


class Subgraph(NamedTuple):
    """The body of a loop or a branch. It may also read any value of the graphs around it."""

    nodes: list[OnnxNode]
    inputs: dict[str, Port]
    outputs: dict[str, Port]


class _Block(NamedTuple):
    """The main graph or a subgraph, while it is written."""

    nodes: list[OnnxNode]
    made: dict[Any, Value]


class Value:
    """A value in the ONNX graph. Its operators add nodes, and take Python numbers too."""

    def __init__(self, graph: OnnxBuilder, name: str, dtype: DType) -> None:
        self.graph = graph
        self.name = name
        self.dtype = dtype

    def apply(self, op: str, *others: Any, **attributes: Any) -> Value:
        return self.graph.node(op, self, *map(self.alike, others), **attributes)

    def alike(self, value: Any) -> Value:
        return value if isinstance(value, Value) else self.graph.number(value, self.dtype)

    def cast(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        return self.graph.raw("Cast", [self], dtype, to=TYPE_CODES[dtype])

    def __add__(self, other: Any) -> Value:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self.apply("Div", other)

    def __neg__(self) -> Value:
        return self.apply("Neg")

    def __abs__(self) -> Value:
        return self.apply("Abs")

    def __lt__(self, other: Any) -> Value:
        return self.apply("Less", other)

    def __gt__(self, other: Any) -> Value:
        return self.alike(other) < self

    def __le__(self, other: Any) -> Value:
        return self.apply("LessOrEqual", other)

    def __ge__(self, other: Any) -> Value:
        return self.alike(other) <= self

    def __and__(self, other: Value) -> Value:
        return self.apply("And" if self.dtype is dtypes.bool_ else "BitwiseAnd", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("Or" if self.dtype is dtypes.bool_ else "BitwiseOr", other)

    def __xor__(self, other: Value) -> Value:
        return self.apply("Xor" if self.dtype is dtypes.bool_ else "BitwiseXor", other)

    def __invert__(self) -> Value:
        return self.apply("Not")

    def equals(self, other: Any) -> Value:
        return self.apply("Equal", other)


def where(condition: Value, chosen: Any, other: Any) -> Value:
    like = chosen if isinstance(chosen, Value) else other
    return condition.apply("Where", like.alike(chosen), like.alike(other))


class OnnxBuilder:
    """Collects nodes and initialisers. Asking twice for the same one gives the first."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[OnnxNode] = []
        self.initializers: dict[str, Array] = {}
        self.narrowed: set[str] = set()
        """The ops that had to compute float64 values in float32."""
        self.scope = ""
        """The path of the layer whose nodes are being written."""
        self._names = set(reserved)
        self._counts = collections.Counter[str]()
        self._constants: dict[Any, Value] = {}
        self._blocks = [_Block(self.nodes, {})]
        self._axes: dict[Size, tuple[Value, int]] = {}

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._names.add(name)
        return name

    def input(self, name: str, shape: Sizes, dtype: DType) -> Value:
        value = Value(self, name, dtype)
        for axis, size in enumerate(shape):
            self._axes.setdefault(size, (value, axis))
        return value

    def constant(self, array: Array, dtype: DType, path: str = "") -> Value:
        key = id(array) if path else (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = Value(self, self.unique(path or "constant"), dtype)
            self.initializers[self._constants[key].name] = array
        return self._constants[key]

    def number(self, value: Any, dtype: DType) -> Value:
        """A scalar, which may be a formula in the free axes."""
        if is_static(value):
            with np.errstate(over="ignore"):
                return self.constant(np.asarray(value).astype(dtype.numpy), dtype)
        with self._outside_loops():
            return self._formula(value).apply("Reshape", self.sizes([])).cast(dtype)

    def sizes(self, values: Sequence[Size]) -> Value:
        """An int64 vector."""
        if is_static(*values):
            return self.constant(np.array(values, np.int64), dtypes.int64)
        with self._outside_loops():
            parts = [
                self._formula(n) if isinstance(n, Polynomial) else self.sizes([n]) for n in values
            ]
            return self.node("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def _formula(self, polynomial: Polynomial) -> Value:
        """Its value, in a vector of one element."""
        total = None
        for atoms, factor in reversed(polynomial.terms):
            factors = list(map(self._atom, atoms))
            if factor != 1 or not atoms:
                factors.append(self.number(factor, dtypes.int64))
            part = functools.reduce(Value.__mul__, factors)
            total = part if total is None else total + part
        assert total is not None
        return total

    def _atom(self, atom: str) -> Value:
        if isinstance(atom, Extreme):
            a, b = (self.sizes([size]) for size in atom.sizes)
            return a.apply("Min" if atom.pick is min else "Max", b)
        if isinstance(atom, Quotient):
            a, b = self.sizes([atom.dividend]), self.sizes([atom.divisor])
            return (a if is_at_most(0, atom.dividend) else a - a.apply("Mod", b)) / b  # truncates
        source, axis = self._axes[variable(atom)]
        return self.raw("Shape", [source], dtypes.int64, start=axis, end=axis + 1)

    @contextlib.contextmanager
    def _outside_loops(self) -> Iterator[None]:
        blocks, self._blocks = self._blocks, self._blocks[:1]
        yield
        self._blocks = blocks

    def node(self, op: str, *inputs: Value, **attributes: Any) -> Value:
        """Apply an op, in a wider type if the operands' own has no kernel."""
        data = _DATA_OPERANDS.get(op, range(len(inputs)))
        dtype = inputs[data[0]].dtype
        kernel = _kernel_type(op, dtype)
        if kernel.itemsize < dtype.itemsize:
            self.narrowed.add(op)
        if kernel is not dtype:
            inputs = tuple(x.cast(kernel) if n in data else x for n, x in enumerate(inputs))
        if op in _GIVE_BOOLS or op == "TopK":
            return self.raw(
                op, inputs, dtypes.int64 if op == "TopK" else dtypes.bool_, **attributes
            )
        return self.raw(op, inputs, kernel, **attributes).cast(dtype)

    def raw(self, op: str, inputs: Sequence[Value], dtype: DType, **attributes: Any) -> Value:
        """Apply an op as it is. Of TopK's two results, this gives the indices."""
        key = (op, *(x.name for x in inputs), repr(attributes))
        for block in self._blocks:
            if key in block.made:
                return block.made[key]
        made = self.results(op, inputs, [dtype] * (2 if op == "TopK" else 1), **attributes)[-1]
        self._blocks[-1].made[key] = made
        return made

    def results(
        self, op: str, inputs: Sequence[Value | None], types: Sequence[DType], **attributes: Any
    ) -> list[Value]:
        """Add a node with a result of each type. None leaves an optional input out."""
        stem = f"{self.scope}/{op}" if self.scope else op
        outputs = [Value(self, self.unique(stem), dtype) for dtype in types]
        names = [x.name if x else "" for x in inputs]
        self._blocks[-1].nodes.append(OnnxNode(op, names, [y.name for y in outputs], attributes))
        return outputs

    def subgraph(
        self,
        inputs: Sequence[Port],
        body: Callable[[list[Value]], list[Value]],
        outputs: Sequence[Port],
    ) -> Subgraph:
        block, scope = _Block([], {}), self.scope
        self._blocks.append(block)
        given = {self.unique("argument"): port for port in inputs}
        values = body([Value(self, name, port.dtype) for name, port in given.items()])
        self._blocks.pop()
        self.scope = scope
        names = [self.unique("result") for _ in values]
        nodes = _finished(block.nodes, dict(zip(names, values, strict=True)))
        return Subgraph(nodes, given, dict(zip(names, outputs, strict=True)))

    def finish(self, outputs: Mapping[str, Value]) -> None:
        self.nodes = _finished(self.nodes, outputs)
        read = {name for node in _all_nodes(self.nodes) for name in node.inputs}
        self.initializers = {name: x for name, x in self.initializers.items() if name in read}


def _finished(nodes: list[OnnxNode], outputs: Mapping[str, Value]) -> list[OnnxNode]:
    """Give the outputs their names, and drop whatever they don't need."""
    computed = {name for node in nodes for name in node.outputs}
    renamed: dict[str, str] = {}
    for name, value in outputs.items():
        if value.name not in computed or renamed.setdefault(value.name, name) != name:
            nodes.append(OnnxNode("Identity", [value.name], [name], {}))
    for node in _all_nodes(nodes):
        for names in (node.inputs, node.outputs):
            names[:] = [renamed.get(name, name) for name in names]
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(name for inner in _all_nodes([node]) for name in inner.inputs)
            kept.append(node)
    return kept[::-1]


def _all_nodes(nodes: Iterable[OnnxNode]) -> Iterator[OnnxNode]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attributes.values():
            if isinstance(attribute, Subgraph):
                yield from _all_nodes(attribute.nodes)


def _kernel_type(op: str, dtype: DType) -> DType:
    if op in _ANY_TYPE or (dtype is dtypes.bool_ and op in _TAKE_BOOLS):
        return dtype
    if not dtype.is_float:
        return dtype if dtype.itemsize >= 4 else dtypes.int32
    lacking = {dtypes.float64: _NO_FLOAT64, dtypes.float16: _NO_FLOAT16}.get(dtype, ())
    return dtypes.float32 if dtype is dtypes.bfloat16 or op in lacking else dtype
