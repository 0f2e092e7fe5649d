"""The rows of a table that sparse lookups have used.

A lookup leaves a count for each row on the tape, as an update under the table's id. So the counts
pass through transforms and compiled calls as updates of running state do, and have one shape
whatever the batch. A table's gradient is sparse if it has counts. It is an ordinary tensor either
way: a compiled step that reads only a few of its rows never makes the others.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from singe.core import dtypes
from singe.core.frozen import FrozenDict
from singe.core.ids import ParamId
from singe.graph import row_scatters, tracing
from singe.graph.node import Node
from singe.tensor import dispatch
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, arithmetic, creation, logic, movement, sets, sorting
from singe.tensor.tape import StateUpdate, TapeNode

K = TypeVar("K")


def lookup(table: Tensor, index: Tensor, skipped: int | None) -> Tensor:
    """The rows at `index` [n, 1]. All but the `skipped` row count as used."""
    y = along_axis.gather(table, index, 0)
    node = table._node
    if y._node is not None and node is not None and node.key is not None and not node.parents:
        ones = creation.ones_like(index)
        zeros = creation.zeros((table.shape[0], 1), dtype=dtypes.int64, device=table.device)
        terms = ones if skipped is None else logic.where(index == skipped, 0, ones)
        y._node.updates = (as_update(node.key, along_axis.scatter_add(zeros, index, terms, 0)),)
        y._node.dense_keys = tuple
    return y


def as_update(key: ParamId, counts: Tensor) -> StateUpdate:
    one = creation.ones((1,) * counts.ndim, dtype=counts.dtype, device=counts.device)
    return StateUpdate(key, one, counts, counts_rows=True)


def dense_keys(nodes: Iterable[TapeNode], roots: Iterable[TapeNode]) -> set[ParamId | None]:
    """The tensors that these nodes use other than by sparse lookups, or that are roots."""
    found = {root.key for root in roots}
    for node in nodes:
        if node.dense_keys is None:
            found.update(parent.key for parent in node.parents if parent.key != node.key)
        else:
            found.update(node.dense_keys())
    return found


def dense_keys_of_call(
    inside: Iterable[TapeNode],
    roots: Iterable[TapeNode],
    parents: Mapping[TapeNode, TapeNode | None],
    renamed: Mapping[Any, ParamId] = FrozenDict(),
) -> set[ParamId | None]:
    """As `dense_keys`, for a traced function. `parents` has the caller's node for each end."""
    found = {renamed.get(key, key) for key in dense_keys(inside, roots)}
    return found | {
        x.key for end, x in parents.items() if x and x.key != renamed.get(end.key, end.key)
    }


def sparse_in_sum(terms: Iterable[tuple[Collection[K], Collection[K]]]) -> set[K]:
    """Each term has its keys and the sparse ones among them. One dense term makes a sum dense."""
    sparse, dense = set[K](), set[K]()
    for keys, own in terms:
        sparse.update(own)
        dense.update(key for key in keys if key not in own)
    return sparse - dense


def candidates(counts: Tensor) -> Tensor | None:
    """An index [n, 1] that has every used row, if a short one is known.

    It may repeat rows, and have unused ones.
    """
    if counts.ndim != 2 or counts.shape[1] != 1:
        return None
    if tracing.thread.trace is None:
        return sets.nonzero(counts)[0].reshape(-1, 1)
    node, trace = counts._data, counts._backend
    if not isinstance(node, Node) or not isinstance(trace, tracing.Trace):
        return None
    indices = row_scatters.written_rows(node)
    if not indices or not row_scatters.are_few(indices, node.shape[0]):
        return None
    parts = [dispatch.traced(trace, index) for index in indices]
    return parts[0] if len(parts) == 1 else movement.concat(parts)


def measured(grads: Mapping[K, Tensor], counts: Mapping[K, Tensor]) -> list[Tensor]:
    """Tensors with the joint norm of these gradients."""
    return [_values(x, counts[key]) if key in counts else x for key, x in grads.items()]


def _values(grad: Tensor, counts: Tensor) -> Tensor:
    """Each used row of a gradient once, among any number of zeros."""
    counts = counts.to(grad.device)
    index = candidates(counts)
    if index is None or grad.ndim != 2 or grad.shape[0] != counts.shape[0]:
        return logic.where(counts != 0, grad, 0)
    order = sorting.argsort(index, axis=0)
    ascending, places = along_axis.gather(index, order, 0), creation.positions_along(index, 0)
    earlier = along_axis.gather(ascending, arithmetic.maximum(places - 1, 0), 0)
    is_first = (places == 0) | (ascending != earlier)
    is_kept = along_axis.scatter(is_first, order, is_first, 0)
    is_kept &= along_axis.gather(counts, index, 0) != 0
    return logic.where(is_kept, along_axis.gather(grad, index, 0), 0)
