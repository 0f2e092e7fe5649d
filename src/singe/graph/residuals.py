"""Dividing the work of a loop's gradient: what the forward loop saves, and what is done after."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from singe.core.ops import ELEMENTWISE, VIEWS, Op
from singe.graph.attention import dropout_formulas
from singe.graph.building import cast, elementwise, is_zeros, reshape
from singe.graph.node import Node, ancestors
from singe.graph.sizes import typical

_RECOMPUTED_DEPTH = 6
_REARRANGING = (Op.RESHAPE, Op.PERMUTE)


class Residuals:
    """Sorts the nodes of a backward iteration by what they depend on."""

    def __init__(
        self,
        roots: Sequence[Node],
        gradients: Collection[Node],
        carried: Collection[Node],
        scanned: Collection[Node],
    ) -> None:
        """`gradients` are the backward iteration's own inputs, and the others the forward one's."""
        self.backward = set(gradients)
        self.forward = {*carried, *scanned}
        """The nodes that change between iterations, but not with any gradient."""
        for node in ancestors(roots):
            if not self.backward.isdisjoint(node.inputs):
                self.backward.add(node)
            elif not self.forward.isdisjoint(node.inputs):
                self.forward.add(node)
        self._scanned = set(scanned)
        self.saved: list[Node] = []
        """What the forward loop must stack."""
        self.deferred: list[Node] = []
        """What the backward loop must stack, for the sums that follow it."""

    def split(self, term: Node) -> tuple[Node | None, Node | None]:
        """The parts of a term to add up in the loop, and after it from stacked operands.

        A weight's gradient is then one long product instead of a short one in every iteration.
        """
        nodes, linear, wanted = ancestors([term]), set[Node](), {term}
        for node in reversed(nodes):
            is_sum = node.op is Op.ADD and node.inputs[0].shape == node.inputs[1].shape
            if node in wanted and node in self.backward and (is_sum or node.op in _REARRANGING):
                linear.add(node)
                wanted.update(node.inputs)
        parts: dict[Node, tuple[Node | None, Node | None]] = {}
        for node in filter(wanted.__contains__, nodes):
            if node in linear:
                inside, after = zip(*(parts[x] for x in node.inputs), strict=True)
                parts[node] = _rebuilt(node, inside), _rebuilt(node, after)
            else:
                parts[node] = (None, node) if self._defers(node) else (node, None)
        return parts[term]

    def _defers(self, node: Node) -> bool:
        operands = list(map(_beneath_views, node.inputs))
        if node.op is Op.SUM:  # a bias's gradient, if the weight's has stacked its terms anyway
            return operands[0] in self.deferred
        # Without a forward operand the iteration is recomputed, which is done to save memory.
        if node.op is not Op.MATMUL or sum(x in self.forward for x in operands) != 1:
            return False
        # Adding to a small total in each iteration moves less memory than stacking the operands.
        (rows, terms), columns = map(typical, node.inputs[0].shape[-2:]), typical(node.shape[-1])
        if rows * columns < terms * (rows + columns) or node not in self.backward:
            return False
        for x in operands:
            stacks = self.deferred if x in self.backward else self.saved
            if x not in stacks and x not in self._scanned:
                stacks.append(x)
        return True

    def save_for(self, roots: Sequence[Node]) -> None:
        """Save the forward values that the roots need, but for those that are cheap to repeat."""
        late = [node for node in ancestors(roots) if node not in self.forward]
        drawn = dropout_formulas(late)  # attention's kernel repeats them, and never holds them
        late += drawn
        needed = {x for x in (*roots, *(x for n in late for x in n.inputs)) if x in self.forward}
        for node in sorted(needed - drawn, key=lambda node: node.serial):
            while not self._is_at_hand(node, _RECOMPUTED_DEPTH):
                missing = {x for x in node.inputs if not self._is_at_hand(x, _RECOMPUTED_DEPTH)}
                if not _is_cheap(node) or len(missing) != 1 or _bytes(*missing) > _bytes(node):
                    self.saved.append(node)
                    break
                (node,) = missing

    def _is_at_hand(self, node: Node, depth: int) -> bool:
        if node not in self.forward or node in self._scanned or node in self.saved:
            return True
        if not depth or not _is_cheap(node):
            return False
        return all(self._is_at_hand(x, depth - 1) for x in node.inputs)


def accumulated(total: Node, term: Node) -> Node:
    """total + term. A scatter adds straight into the total, so it touches only its own rows."""
    pending, plain = [term], list[Node]()
    while pending:
        node = pending.pop()
        source = node.inputs[0] if node.op is Op.RESHAPE else node
        if node.op is Op.ADD and node.inputs[0].shape == node.inputs[1].shape:
            pending += node.inputs
        elif (
            source.op is Op.SCATTER_ADD and is_zeros(source.inputs[0]) and node.dtype is total.dtype
        ):
            base = reshape(total, source.shape)
            total = reshape(source.with_inputs((base, *source.inputs[1:])), total.shape)
        else:
            plain.append(node)
    for node in plain:
        total = elementwise(Op.ADD, total, cast(node, total.dtype))
    return total


def _rebuilt(node: Node, operands: Sequence[Node | None]) -> Node | None:
    present = [x for x in operands if x is not None]
    if len(present) < len(operands):
        return next(iter(present), None)
    return node if tuple(present) == node.inputs else node.with_inputs(present)


def _beneath_views(node: Node) -> Node:
    while node.op in _REARRANGING:
        node = node.inputs[0]
    return node


def _is_cheap(node: Node) -> bool:
    return node.op in VIEWS or (node.op in ELEMENTWISE and ELEMENTWISE[Op(node.op)].cost == 1)


def _bytes(node: Node) -> int:
    return typical(node.size) * node.dtype.itemsize
