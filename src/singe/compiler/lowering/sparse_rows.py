"""Keeps a few rows that are added into zeros, such as an embedding's gradient, in a small buffer.

Each row that is written gets a slot in that buffer. The scatters and the elementwise work on their
results run on the slots, with the same terms in the same order, so no bit changes. Work on the
whole table finds a row's slot in a map. A gather of a few rows finds it by sorting, and so needs
nothing of the table's size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from singe.core.dtypes import bool_, int64
from singe.core.ops import ELEMENTWISE, REDUCTIONS, Op, Shape, StridedSlice
from singe.graph.control_flow import is_control, map_bodies
from singe.graph.node import Graph, Node
from singe.graph.rewrite import Rewriter, transform
from singe.graph.row_scatters import are_few, is_row_index, is_row_scatter
from singe.graph.sizes import is_static

_LEAST_ROW_BYTES = 32  # or the map would be nearly as large as the table
_WIDEST_VECTOR = 32  # elements
_BLOCK_MULTIPLE = 64  # elements; a long sum is cut into tasks at multiples of this

_Scatters = dict[Node, tuple[Node, ...]]
"""For each node that differs from one repeated row only where some scatters write, those."""


def compacted(graph: Graph) -> Graph:
    """The graph is returned as it is if there is nothing to do."""
    nodes = graph.nodes()
    changed = {x: map_bodies(x, compacted) for x in nodes if is_control(x)}
    if any(attrs != node.attrs for node, attrs in changed.items()):

        def with_bodies(node: Node, operands: list[Node]) -> Node:
            attrs = changed.get(node, node.attrs)
            new = Node(node.op, tuple(operands), node.shape, node.dtype, attrs, node.origin)
            return new if operands or node.op in (Op.FULL, Op.IOTA) else node

        graph = transform(graph, with_bodies)
    if not _scatters_of(nodes):
        return graph
    merged = Rewriter([]).rewrite(graph)  # so that equal indices are one node
    return _Compactor(merged).rewrite(merged)


def _scatters_of(nodes: Sequence[Node]) -> _Scatters:
    found: _Scatters = {}
    for node in nodes:
        own: tuple[Node, ...] = (node,) if is_row_scatter(node) else ()
        if node.op in ELEMENTWISE and any(x in found for x in node.inputs):
            varying = [x for x in node.inputs if _has_rows_of(x, node)]
            if all(x in found or x.op is Op.FULL for x in varying):
                own = tuple(dict.fromkeys(y for x in varying for y in found.get(x, ())))
        if own and node.size and are_few(_indices(own), node.shape[0]):
            found[node] = own
    return found


def _has_rows_of(operand: Node, node: Node) -> bool:
    return len(operand.shape) == len(node.shape) and operand.shape[0] != 1


def _indices(scatters: Sequence[Node]) -> list[Node]:
    return list(dict.fromkeys(scatter.inputs[1] for scatter in scatters))


def _picks_few_rows(node: Node) -> bool:
    if node.op is not Op.GATHER or node.attrs != 0 or not node.size:
        return False
    table, index = node.inputs
    return is_row_index(index) and are_few([index], table.shape[0])


class _Compactor(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__([])
        nodes = graph.nodes()
        self._scatters = _scatters_of(nodes)
        self._new: dict[Node, Node] = {}
        sums = [x for x in nodes if x.op in (Op.SUM, Op.PROD) and x.dtype.is_float]
        self._summed = {x.inputs[0].size for x in sums}
        """Any sum of a table's size may come to share a loop with the work on that table."""
        self._partly_summed = {x.inputs[0].size for x in sums if x.size != 1}

        needed = [*graph.outputs]
        for node in nodes:
            if node not in self._scatters and not _picks_few_rows(node):
                streams = node.op in ELEMENTWISE or node.op in REDUCTIONS
                own = (x for x in node.inputs if x in self._scatters)
                needed += (x for x in own if not streams or not self._suits_a_map(x))
        self._dense = {scatter for x in needed for scatter in self._scatters.get(x, ())}

    def rebuild(self, node: Node, operands: list[Node]) -> Node:
        if _picks_few_rows(node) and self._is_compact(node.inputs[0]):
            new = self._rows(node.inputs[0], operands[1])
        else:
            if node not in self._scatters:
                pairs = zip(node.inputs, operands, strict=True)
                operands = [self._table(x) if self._is_compact(x) else y for x, y in pairs]
            new = super().rebuild(node, operands)
        self._new[node] = new
        return new

    def _is_compact(self, node: Node) -> bool:
        return node in self._scatters and self._dense.isdisjoint(self._scatters[node])

    def _suits_a_map(self, node: Node) -> bool:
        width = math.prod(node.shape[1:])
        if not is_static(*node.shape) or width * node.dtype.itemsize < _LEAST_ROW_BYTES:
            return False
        is_aligned = width % _WIDEST_VECTOR == 0 and node.size % _BLOCK_MULTIPLE == 0
        return node.size not in (self._partly_summed if is_aligned else self._summed)

    def _table(self, node: Node) -> Node:
        """All of a node's rows. The last slot stands for those that nothing writes."""
        indices = self._new_indices(node)
        keys = self._joined(indices)
        count, column = keys.shape[0], (node.shape[0], *keys.shape[1:])
        unwritten = self.build(Op.BROADCAST, [self._number(count)], column, int64)
        slots = self.like(unwritten, Op.SCATTER, [unwritten, keys, self._iota(keys.shape)], 0)
        compact = self._compact(node, {x: self._gather(slots, x) for x in indices}, count + 1)
        if node.size in self._summed:
            return self._reshape(self._in_blocks(compact, slots), node.shape)
        return self._gather(compact, slots)

    def _in_blocks(self, compact: Node, slots: Node) -> Node:
        """The table in a loop nest that gives a sum the tasks and lanes of a flat loop."""
        width = math.prod(compact.shape[1:])
        run = math.gcd(width, _BLOCK_MULTIPLE)
        runs, blocks = _BLOCK_MULTIPLE // run, slots.size * width // _BLOCK_MULTIPLE
        # Transposed, or the runs of a block would merge with the blocks into one loop.
        number = self._reshape(self._iota((blocks, runs)), (1, blocks, runs))
        number = self.build(Op.PERMUTE, [number], (runs, blocks, 1), int64, (2, 1, 0))
        in_row = self._number(width // run)
        row = self.like(number, Op.FLOOR_DIVIDE, [number, in_row])
        slot = self._gather(self._reshape(slots, (slots.size, 1, 1)), row)
        start = self.like(number, Op.MULTIPLY, [slot, in_row])
        rest = self.like(number, Op.REMAINDER, [number, in_row])
        place = self.like(number, Op.ADD, [start, rest])
        place = self.build(Op.PERMUTE, [place], (blocks, runs, 1), int64, (1, 0, 2))
        return self._gather(self._reshape(compact, (compact.size // run, 1, run)), place)

    def _rows(self, node: Node, wanted: Node) -> Node:
        """Some of a node's rows. A row's slot is its rank among the distinct indices."""
        pieces = wanted.inputs if wanted.op is Op.CONCAT and wanted.attrs == 0 else (wanted,)
        indices = list(dict.fromkeys(x for x in (*pieces, *self._new_indices(node)) if x.size))
        keys = self._joined(indices)
        order = self.like(keys, Op.ARGSORT, [keys], 0)
        ascending = self._gather(keys, order)
        before = self.like(keys, Op.SUBTRACT, [self._iota(keys.shape), self._number(1)])
        earlier = self._gather(ascending, self.like(keys, Op.MAXIMUM, [before, self._number(0)]))
        is_new = self.build(Op.NOT_EQUAL, [ascending, earlier], keys.shape, bool_)
        ranks = self.like(keys, Op.CUMULATIVE_SUM, [self.like(keys, Op.CAST, [is_new])], 0)
        ranks = self.like(keys, Op.SCATTER, [keys, order, ranks], 0)
        slots, rest = {}, len(keys.shape) - 1
        starts = itertools.accumulate((x.shape[0] for x in indices), initial=0)
        for index, start in zip(indices, starts, strict=False):
            piece = StridedSlice((start, *[0] * rest), (1,) * (rest + 1))
            slots[index] = self.like(index, Op.SLICE, [ranks], piece)
        compact = self._compact(node, slots, keys.shape[0])
        return self._gather(compact, self._joined([slots[x] for x in pieces if x.size]))

    def _compact(self, root: Node, slots: dict[Node, Node], count: int) -> Node:
        """A node's values in `count` slots, given the slots that each index writes."""
        inside, pending = {root}, [root]
        for node in pending:
            if node.op in ELEMENTWISE:
                pending += (more := {x for x in node.inputs if _has_rows_of(x, node)} - inside)
                inside |= more
        compact: dict[Node, Node] = {}
        for node in sorted(inside, key=lambda node: node.serial):
            shape = (count, *node.shape[1:])
            if node.op is Op.SCATTER_ADD:
                base, index, values = node.inputs
                while base.op is not Op.FULL:  # its zeros may be negative
                    base = base.inputs[0]
                zeros = self.build(Op.FULL, (), shape, node.dtype, base.attrs)
                operands = [zeros, slots[self._renewed(index)], self._renewed(values)]
            else:
                operands = [compact.get(x) or self._renewed(x) for x in node.inputs]
            compact[node] = self.build(node.op, operands, shape, node.dtype, node.attrs)
        return compact[root]

    def _renewed(self, node: Node) -> Node:
        return self._new.get(node, node)  # an input stays as it is

    def _new_indices(self, node: Node) -> list[Node]:
        return list(map(self._renewed, _indices(self._scatters[node])))

    def _joined(self, parts: Sequence[Node]) -> Node:
        shape = (sum(x.shape[0] for x in parts), *parts[0].shape[1:])
        return parts[0] if len(parts) == 1 else self.build(Op.CONCAT, parts, shape, int64, 0)

    def _gather(self, x: Node, index: Node) -> Node:
        sizes = (n if m == 1 else m for n, m in zip(x.shape[1:], index.shape[1:], strict=True))
        return self.build(Op.GATHER, [x, index], (index.shape[0], *sizes), x.dtype, 0)

    def _reshape(self, x: Node, shape: Shape) -> Node:
        return self.build(Op.RESHAPE, [x], shape, x.dtype)

    def _iota(self, shape: Shape) -> Node:
        return self.build(Op.IOTA, (), shape, int64)

    def _number(self, number: int) -> Node:
        return self.build(Op.FULL, (), (), int64, number)
