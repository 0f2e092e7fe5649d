"""Recognising whole rows that are added into zeros, as in an embedding's gradient."""

from __future__ import annotations

from collections.abc import Sequence

from singe.core.ops import Op
from singe.graph.building import is_zeros
from singe.graph.node import Node
from singe.graph.sizes import typical


def is_row_index(index: Node) -> bool:
    return all(size == 1 for size in index.shape[1:])


def is_row_scatter(node: Node) -> bool:
    if node.op is not Op.SCATTER_ADD or node.attrs != 0:
        return False
    base, index, values = node.inputs
    return is_zeros(base) and is_row_index(index) and index.shape[0] == values.shape[0] != 0


def are_few(indices: Sequence[Node], rows: int) -> bool:
    """Whether work on a row for each index beats work on the whole table."""
    return 2 * sum(typical(index.shape[0]) for index in indices) <= typical(rows)


def written_rows(total: Node) -> list[Node] | None:
    """The indices outside which a sum of such scatters is zero. None for any other node."""
    found, pending = list[Node](), [total]
    for node in pending:
        if node.shape != total.shape:
            return None
        if is_row_scatter(node):
            found.append(node.inputs[1])
        elif node.op in (Op.ADD, Op.RESHAPE):
            pending += (x for x in node.inputs if x not in pending)
        elif not is_zeros(node):
            return None
    return list(dict.fromkeys(found))
