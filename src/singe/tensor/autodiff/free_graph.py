"""Freeing the tape behind losses that training has moved past.

`backward` may be repeated, so a loss holds its whole tape, and a list of losses would hold every
step's activations. An optimizer therefore cuts a loss loose a few updates after it has stepped on
that loss's gradients.
"""

import math
import weakref
from collections.abc import Iterable

from singe.tensor.tape import TapeNode

UPDATES_KEPT = 3

Losses = tuple[weakref.ref[TapeNode], ...]


def losses_among(nodes: Iterable[TapeNode]) -> Losses:
    """Every computed scalar, since the one that a caller keeps may be a term of the whole loss."""
    computed = (node for node in nodes if node.edges and node.key is None)
    return tuple(weakref.ref(node) for node in computed if math.prod(node.shape) == 1)


def after_update(recent: tuple[Losses, ...], newest: Losses) -> tuple[Losses, ...]:
    """The losses of the last updates, oldest first, having retired those before them."""
    kept = (*recent, newest)[-UPDATES_KEPT:]
    if len(recent) == UPDATES_KEPT:
        in_use = {loss() for losses in kept for loss in losses}
        for loss in recent[0]:
            if (node := loss()) is not None and node not in in_use:
                node.retire()
    return kept
