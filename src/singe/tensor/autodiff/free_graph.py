"""Frees the graphs of old losses.

`backward` may be called more than once, so a loss keeps its whole graph alive, and a list of losses
would keep every step's activations. An optimizer therefore frees a loss's graph a few updates after
it has applied that loss's gradients.
"""

import math
import weakref
from collections.abc import Iterable

from singe.graph.free_sizes import same
from singe.tensor.tape import TapeNode

UPDATES_KEPT = 3

Losses = tuple[weakref.ref[TapeNode], ...]


def losses_among(nodes: Iterable[TapeNode]) -> Losses:
    """Every computed scalar node, since the user may keep one term of the loss, not the total."""
    computed = (node for node in nodes if node.edges and node.key is None)
    return tuple(weakref.ref(node) for node in computed if same(math.prod(node.shape), 1))


def after_update(recent: tuple[Losses, ...], newest: Losses) -> tuple[Losses, ...]:
    """Add the newest losses to the recent ones, and free the graphs of those that drop out."""
    kept = (*recent, newest)[-UPDATES_KEPT:]
    if len(recent) == UPDATES_KEPT:
        in_use = {loss() for losses in kept for loss in losses}
        for loss in recent[0]:
            if (node := loss()) is not None and node not in in_use:
                node.free()
    return kept
