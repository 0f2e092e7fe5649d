"""A stage for each stored node. This is where loop orders, and so memory layouts, are chosen."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from singe.compiler.ir.lowered_ops import Assembly, Contraction, Low, Reduction, Scan
from singe.compiler.ir.stage import (
    Access,
    Buffer,
    Control,
    Instruction,
    OpaqueStage,
    Opcode,
    Product,
    Stage,
)
from singe.compiler.ir.strided import (
    Counter,
    Dim,
    Misaligned,
    Strided,
    position_of,
    row_major,
    with_refinement,
)
from singe.compiler.schedule import attention, layouts, variance
from singe.compiler.schedule.full_vectors import has_short_runs, with_full_vectors
from singe.compiler.schedule.inlining import Inliner, Read, Storage
from singe.compiler.schedule.materialize import nodes_to_materialize
from singe.compiler.schedule.nesting import nesting
from singe.compiler.schedule.split_reductions import is_split
from singe.core.ops import Op
from singe.graph.control_flow import results_of
from singe.graph.node import NOWHERE, Graph, Nested, Node, Source
from singe.graph.sizes import is_negative, is_static, typical

_SMALL_PRODUCT = 2**14  # elements; too few to share among threads
_SUM_PER_PART = 512
_MOST_PARTS = 32


class Guard(NamedTuple):
    """Stops the program if a check has failed."""

    failed: Buffer
    witness: Buffer
    error: Callable[[int], Exception]


@dataclasses.dataclass
class Staged:
    inputs: list[Buffer]
    outputs: list[Buffer]
    stages: list[Stage]
    guards: list[Guard]


def stage(graph: Graph, input_layouts: Mapping[Node, Strided]) -> Staged:
    nodes = graph.nodes()
    stored = nodes_to_materialize(graph, nodes)
    outputs = [Buffer(node.size, node.dtype) for node in graph.outputs]
    wanted = collections.defaultdict(list)
    for node, buffer in zip(graph.outputs, outputs, strict=True):
        wanted[node].append(buffer)
    results = {(x.inputs[0], x.attrs): wanted[x][0] for x in wanted if x.op is Nested.RESULT}
    stager = _Stager(layouts.of_products(nodes), results)
    inputs = [stager.receive(node, input_layouts.get(node)) for node in graph.arguments]
    for node in nodes:
        if node in stored and node.size:
            stager.store(node, wanted[node])
    stored_at = stager.stored_at
    guards = [
        Guard(stored_at[c.failed].buffer.memory, stored_at[c.witness].buffer.memory, c.error)
        for c in graph.checks
    ]
    return Staged(inputs, outputs, with_full_vectors(stager.stages), guards)


class _Stager:
    def __init__(
        self, of_products: dict[Node, Strided], results: dict[tuple[Node, int], Buffer]
    ) -> None:
        """`results` has the buffer for each result of a nested node that is an output."""
        self._layouts = of_products
        self._results = results
        self._outputs: dict[Node, Sequence[Access]] = {}
        self.stored_at: dict[Node, Storage] = {}
        self.stages: list[Stage] = []
        self._origin = NOWHERE
        self._in_parts: set[Node] = set()
        """The reductions whose results are not known until their loop has ended."""

    def receive(self, node: Node, layout: Strided | None) -> Buffer:
        storage = _row_major_storage(node)
        if layout is not None:
            reaches = (step * (size - 1) for size, step in layout.dims if not is_negative(step))
            last = layout.offset + sum(reaches)
            storage = Storage(Buffer(last + 1, node.dtype), layout)
        self.stored_at[node] = storage
        return storage.buffer

    def store(self, node: Node, outputs: list[Buffer]) -> None:
        """Add the stages that compute a node, and that copy it to these output buffers."""
        self._origin = node.origin
        plain = (
            Storage(outputs[0], Strided.identity(node.size))
            if outputs
            else _row_major_storage(node)
        )
        match node.op:
            case Source.INPUT | Source.CONSTANT:
                pass
            case Nested.LOOP | Nested.BRANCH:
                self._control(node)
            case Nested.HOST:
                self._host_call(node)
            case Nested.RESULT:
                buffer = self._results[node.inputs[0], node.attrs]
                self.stored_at[node] = Storage(buffer, Strided.identity(node.size))
            case Low.ATTENTION:
                self._attention(node)
            case Low.OUTPUT:
                self.stored_at[node] = Storage(*self._outputs[node.inputs[0]][node.attrs])
            case Op.BARRIER:
                self.stored_at[node] = self._barrier(node)
            case Low.ASSEMBLE:
                self.stored_at[node] = self._assemble(node, node.attrs, plain, bool(outputs))
            case Low.CONTRACT:
                self.stored_at[node] = self._contract(node, node.attrs)
            case Low.SCAN:
                self.stored_at[node] = self._scan(node, node.attrs, plain)
            case Low.REDUCE:
                self.stored_at[node] = self._reduce(node)
            case _ if outputs:
                self.stored_at[node] = self._copy(node, plain)
            case _:
                self.stored_at[node] = self._compute(node, node, None)
        for buffer in outputs:
            if buffer is not self.stored_at[node].buffer:
                self._copy(node, Storage(buffer, Strided.identity(node.size)))

    def _add(self, stage: Stage, inliner: Inliner | None = None) -> None:
        origins = (*(inliner.origins() if inliner else ()), self._origin)
        self.stages.append(dataclasses.replace(stage, origins=origins))

    def _reduce(self, node: Node) -> Storage:
        if variance.sum_behind(node) in self._in_parts:
            *sums, result = variance.from_moments(node)
            self.stored_at |= {x: self._reduce(x) for x in sums}
            return self._compute(result, result, None)
        storage = self._compute(node, node.inputs[0], node.attrs)
        kept = self.stages[-1].store.strided
        if is_split(kept) or has_short_runs(kept):
            self._in_parts.add(node)
        return storage

    def _compute(self, node: Node, source: Node, reduction: Reduction | None) -> Storage:
        """Loop in the order in which the operands lie, and lay the result out in that order."""
        kept = reduction.kept if reduction else Strided.identity(node.size)

        def attempt(counters: list[Counter]) -> Storage:
            inliner = Inliner(self.stored_at)
            inliner.value(source, position_of(counters))
            moving = [counter for counter, _ in kept.at(counters).terms]
            order = nesting(counters, inliner.reads(), reduced={*counters} - {*moving})
            target = position_of([counter for counter in order if counter in moving])
            buffer = Buffer(node.size, node.dtype)
            join = reduction.join if reduction else None
            self._add(
                Stage(inliner.instructions(order), Access(buffer, target.over(order)), join),
                inliner,
            )
            return Storage(
                buffer, target.over([counter for counter in counters if counter in moving])
            )

        return with_refinement(kept.sizes, attempt)

    def _copy(self, source: Node, storage: Storage) -> Storage:
        def attempt(counters: list[Counter]) -> None:
            inliner = Inliner(self.stored_at)
            inliner.value(source, position_of(counters))
            target = storage.layout.at(counters)
            order = nesting(counters, inliner.reads(), Read(storage.buffer, target))
            self._add(
                Stage(inliner.instructions(order), Access(storage.buffer, target.over(order))),
                inliner,
            )

        with_refinement(storage.layout.sizes, attempt)
        return storage

    def _assemble(self, node: Node, assembly: Assembly, plain: Storage, is_output: bool) -> Storage:
        layout = assembly.layout or (
            plain.layout if is_output else layouts.of_assembly(node, self.stored_at)
        )
        storage = Storage(Buffer(node.size, node.dtype), layout)
        places = [layout.after(place) for place in assembly.places]
        if None in places or storage.layout == plain.layout:
            storage, places = plain, list(assembly.places)
        for piece, place in zip(node.inputs, places, strict=True):
            assert place is not None
            self._copy(piece, Storage(storage.buffer, place))
        return storage

    def _scan(self, node: Node, scan: Scan, storage: Storage) -> Storage:
        operands, layout = list(node.inputs), None
        if (moved := layouts.of_scatter(node, self.stored_at)) is not None:
            scan, operands[1], layout, result = moved
            storage = Storage(Buffer(node.size, node.dtype), result)
        if scan.op in (Op.SCATTER, Op.SCATTER_ADD):
            self._copy(operands.pop(0), storage)
        *index, values = operands
        stored = *map(self._in_row_major, index), self._in_layout(values, layout)
        buffers = tuple(x.buffer for x in stored)
        self._add(Stage((), Access(*storage), opaque=OpaqueStage(scan, (storage.buffer,), buffers)))
        return storage

    def _attention(self, node: Node) -> None:
        opaque, self._outputs[node] = attention.stage(node, self.stored_at, self._in_row_major)
        self._add(Stage((), self._outputs[node][0], opaque=opaque))

    def _barrier(self, node: Node) -> Storage:
        buffer, layout = self.stored_at[node.inputs[0]]
        storage = Storage(Buffer(buffer.size, buffer.dtype, buffer.memory), layout)
        operands = tuple(self.stored_at[x].buffer for x in node.inputs)
        self._add(
            Stage((), Access(*storage), opaque=OpaqueStage(None, (storage.buffer,), operands))
        )
        return storage

    def _result_buffers(self, node: Node) -> tuple[Buffer, ...]:
        return tuple(
            self._results.setdefault((node, n), Buffer(y.size, y.dtype))
            for n, y in enumerate(results_of(node))
        )

    def _host_call(self, node: Node) -> None:
        results = self._result_buffers(node)
        operands = tuple(self._in_row_major(x).buffer for x in node.inputs)
        opaque = OpaqueStage(node.attrs, results, operands)
        self._add(Stage((), Access(results[0], Strided.identity(results[0].size)), opaque=opaque))

    def _control(self, node: Node) -> None:
        loop, results = node.attrs if node.op is Nested.LOOP else None, self._result_buffers(node)
        operands = []
        for n, x in enumerate(node.inputs):
            if loop and n < loop.carries:
                storage = Storage(results[n], Strided.identity(x.size))
                operands.append(self._copy(x, storage) if x.size else storage)
            elif loop and n < loop.carries + loop.scanned:
                operands.append(self._in_row_major(x))
            else:
                operands.append((x.size != 1 and self._in_place(x)) or self._in_row_major(x))
        control = Control(node.attrs, tuple(itertools.starmap(Access, operands)), results)
        opaque = OpaqueStage(control, results, tuple(x.buffer for x in operands))
        self._add(Stage((), Access(results[0], Strided.identity(results[0].size)), opaque=opaque))

    def _in_place(self, node: Node) -> Storage | None:
        """Where a node's values lie already."""
        if node in self.stored_at or node.op is not Low.VIEW:
            return self.stored_at.get(node)
        source = self._in_place(node.inputs[0])
        layout = source and source.layout.after(node.attrs)
        return Storage(source.buffer, layout) if source and layout else None

    def _in_row_major(self, node: Node) -> Storage:
        return self._in_layout(node, None)

    def _in_layout(self, node: Node, layout: Strided | None) -> Storage:
        layout = layout or Strided.identity(node.size)
        storage = self.stored_at.get(node)
        if storage is not None and storage.layout == layout:
            return storage
        storage = Storage(Buffer(node.size, node.dtype), layout)
        return self._copy(node, storage) if node.size else storage

    def _contract(self, node: Node, contraction: Contraction) -> Storage:
        try:
            dims, summed, bases = self._product_loops(node, contraction, self.stored_at)
        except Misaligned:  # no loop nest reads the operands where they lie
            copies = {x: self._in_row_major(x) for x in node.inputs}
            dims, summed, bases = self._product_loops(node, contraction, copies)
        # Packing would take one element from each cache line of a flattened image that lies
        # channels last. One copy that takes them all is cheaper.
        is_scattered = all(dim.right not in (1, -1) for dim in (dims[-1], *summed))
        if is_scattered and (dense := _with_dense_right(node, contraction)) is not None:
            self.stored_at[dense.inputs[1]] = self._in_row_major(dense.inputs[1])
            return self._contract(dense, dense.attrs)

        # Sum in the order in which the left operand lies, since that one isn't packed.
        summed.sort(key=lambda dim: -typical(dim.left))
        parts = _parts(node.size, summed)
        if parts != 1:
            size, left, right = summed[0]
            summed[0] = Dim(size // parts, left, right)
            dims.insert(0, Dim(parts, size // parts * left, size // parts * right))
        sizes, *strides = zip(*dims, strict=True)
        a, b = (
            Access(base.buffer, Strided.of(sizes, steps, base.position.offset))
            for base, steps in zip(bases, strides, strict=True)
        )
        terms = tuple(dim for dim in summed if dim.size != 1)
        product = Product(a, b, terms, contraction.has_margins, contraction.rounding)
        layout = self._layouts.get(node)
        if parts != 1 or layout is None or not layout.cuts() <= {*row_major(sizes), node.size}:
            layout = Strided.identity(parts * node.size)
        partial = Access(Buffer(parts * node.size, node.dtype), layout)
        self._add(Stage((Instruction(Opcode.PRODUCT, (), node.dtype),), partial, product=product))
        if parts == 1:
            return Storage(*partial)
        storage = _row_major_storage(node)
        total = Access(storage.buffer, Strided.of([parts, node.size], [0, 1]))
        self._add(Stage((Instruction(Opcode.LOAD, (), node.dtype, partial),), total, Op.ADD))
        return storage

    @staticmethod
    def _product_loops(
        node: Node, contraction: Contraction, stored_at: Mapping[Node, Storage]
    ) -> tuple[list[Dim], list[Dim], list[Read]]:
        """The result's dimensions, the summed ones, and where the two operands are read."""

        def attempt(counters: list[Counter]) -> tuple[list[Dim], list[Dim], list[Read]]:
            reads = []
            for x, strided in zip(node.inputs, (contraction.left, contraction.right), strict=True):
                position = strided.at(counters)
                while x not in stored_at:
                    x, position = x.inputs[0], x.attrs(position)
                reads.append(Read(stored_at[x].buffer, stored_at[x].layout(position)))
            sizes = [counter.size for counter in counters]
            dims = list(map(Dim, sizes, *(read.position.steps(counters) for read in reads)))
            rank = next(n for n in range(len(sizes)) if math.prod(sizes[:n]) == node.size)
            return dims[:rank], dims[rank:], reads

        return with_refinement(contraction.sizes + contraction.summed, attempt)


def _with_dense_right(node: Node, contraction: Contraction) -> Node | None:
    """The same product with a right operand whose columns are contiguous, if a copy would pay."""
    sizes, rank = contraction.sizes + contraction.summed, len(contraction.sizes)
    strides = contraction.right.strides_over(sizes)
    axes = [axis for axis in range(len(sizes)) if strides[axis] and axis != rank - 1] + [rank - 1]
    shape, (left, right) = [sizes[axis] for axis in axes], node.inputs
    order = Strided.of(shape, (strides[axis] for axis in axes), contraction.right.offset)
    if not _SMALL_PRODUCT < typical(order.size) <= typical(right.size) or not strides[rank - 1]:
        return None
    view = Node(Low.VIEW, (right,), (order.size,), right.dtype, order)
    places = dict(zip(axes, row_major(shape), strict=True))
    reading = Strided.of(sizes, (places.get(axis, 0) for axis in range(len(sizes))))
    return Node(node.op, (left, view), node.shape, node.dtype, contraction._replace(right=reading))


def _row_major_storage(node: Node) -> Storage:
    return Storage(Buffer(node.size, node.dtype), Strided.identity(node.size))


def _parts(size: int, summed: list[Dim]) -> int:
    """The number of partial sums for a product with few results, so that threads can share it."""
    size, terms = typical(size), [typical(dim.size) for dim in summed]
    if size > 2 * _SMALL_PRODUCT:
        return 1
    if not is_static(summed[0].size) and math.prod(terms[1:]) >= _SUM_PER_PART:
        return summed[0].size  # nothing else is known to divide a free axis
    most = min(_MOST_PARTS, math.prod(terms) // _SUM_PER_PART)
    most = min(most, _SMALL_PRODUCT * _MOST_PARTS // 4 // size)
    return max((parts for parts in range(1, most + 1) if summed[0].size % parts == 0), default=1)
