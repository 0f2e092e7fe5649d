"""`Gradients`: what `backward` returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any, Self

from singe.core import tree
from singe.core.callsite import returns_new_value
from singe.core.errors import ArgumentTypeError, GradientError, MissingGradientError
from singe.core.ids import ParamId
from singe.tensor import checks
from singe.tensor.autodiff import used_rows
from singe.tensor.autodiff.free_graph import Losses
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import arithmetic, norms
from singe.tensor.tape import StateUpdate


class Gradients(tree.Branch):
    """An immutable map from tracked tensors to their gradients.

    `grads[x]` takes a tensor, a parameter or an id. `grads + other` accumulates, and `grads * k`
    and `grads / k` scale. Parameters are keyed by id, so the gradients apply to any copy of a
    model. It also holds the updates of running state, in order. These are never scaled or clipped.
    For a table with a sparse gradient it holds which rows were used, and only those count.
    """

    __slots__ = ("_grads", "_losses", "_updates")

    def __init__(
        self,
        grads: dict[ParamId, Tensor],
        updates: tuple[StateUpdate, ...] = (),
        losses: Losses = (),
    ) -> None:
        # New tensor objects, so that donating these gradients doesn't invalidate others.
        self._grads = {key: grad._alias() for key, grad in grads.items()}
        updates = _with_summed_counts(updates, grads)
        self._updates = tuple(u.with_tensors(x._alias() for x in u.tensors()) for u in updates)
        self._losses = losses

    def get(self, x: Tensor | ParamId, default: Tensor | None = None) -> Tensor | None:
        """The gradient of a tensor or an id, or `default` where `grads[x]` would raise."""
        key = _key(x)
        return self._grads[key]._alias() if key in self._grads else default

    def __getitem__(self, x: Tensor | ParamId) -> Tensor:
        grad = self.get(x)
        if grad is None:
            raise MissingGradientError(
                "there is no gradient for this tensor. Only trainable parameters and results of "
                ".require_grad() get one, and only if the loss was computed from them."
            )
        return grad

    def __contains__(self, x: Tensor | ParamId) -> bool:
        return _key(x) in self._grads

    def __iter__(self) -> Iterator[ParamId]:
        return iter(self._grads)

    def __len__(self) -> int:
        return len(self._grads)

    def __add__(self, other: Gradients) -> Gradients:
        if not isinstance(other, Gradients):
            return NotImplemented
        grads = dict(self._grads)
        for key, grad in other._grads.items():
            grads[key] = grads[key] + grad if key in grads else grad
        sparse = used_rows.sparse_in_sum((x._grads, x._row_counts()) for x in (self, other))
        updates = self._updates + other._updates
        updates = tuple(u for u in updates if not u.counts_rows or u.key in sparse)
        return Gradients(grads, updates, self._losses + other._losses)

    def __mul__(self, factor: Operand) -> Gradients:
        return self._map(lambda grad: grad * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Operand) -> Gradients:
        return self._map(lambda grad: grad / divisor)

    @returns_new_value("grads = grads.to(device)")
    def to(self, device: str) -> Gradients:
        """The same gradients and state updates on another device, under the same ids."""
        moved = tree.map_leaves(self, lambda _, x: x.to(device) if isinstance(x, Tensor) else x)
        return Gradients(moved._grads, moved._updates, self._losses)

    def only(self, model: object) -> Gradients:
        """The gradients and state updates that belong to this model."""
        keys = {_key(leaf) for _, leaf in tree.walk(model) if isinstance(leaf, Tensor)}
        return Gradients(
            {key: grad for key, grad in self._grads.items() if key in keys},
            tuple(update for update in self._updates if update.key in keys),
            self._losses,
        )

    def norm(self) -> Tensor:
        """The Euclidean norm of all the gradients together."""
        if not self._grads:
            raise GradientError("norm: there are no gradients.")
        return norms.joint_norm(used_rows.measured(self._grads, self._row_counts()))

    @returns_new_value("grads = grads.clip_norm(max_norm)")
    def clip_norm(self, max_norm: Operand) -> Gradients:
        """Scale the gradients so that their global norm is at most `max_norm`, as in PyTorch."""
        _check_limit("clip_norm", max_norm)
        if not self._grads:
            return self
        measured = used_rows.measured(self._grads, self._row_counts())
        grads = norms.clipped(list(self._grads.values()), max_norm, measured)
        return Gradients(dict(zip(self._grads, grads, strict=True)), self._updates, self._losses)

    @returns_new_value("grads = grads.clip_value(limit)")
    def clip_value(self, limit: Operand) -> Gradients:
        """Clamp every element to [-limit, limit]."""
        _check_limit("clip_value", limit)
        return self._map(lambda grad: arithmetic.clip(grad, -limit, limit))

    @returns_new_value("grads = grads.map(fn)")
    def map(self, fn: Callable[[Tensor], Tensor]) -> Gradients:
        """Apply `fn` to each gradient. Updates of running state are kept."""
        grads = {key: fn(grad._alias()) for key, grad in self._grads.items()}
        checks.tensors("Gradients.map", *grads.values())
        return Gradients(grads, self._updates, self._losses)

    def _row_counts(self) -> dict[ParamId, Tensor]:
        """For each sparse gradient, how often each row was used: [..., rows, 1]."""
        return {update.key: update.add for update in self._updates if update.counts_rows}

    def _map(self, change: Callable[[Tensor], Tensor]) -> Gradients:
        return self.map(lambda grad: change(grad).astype(grad.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (self._grads, self._updates)

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        # Ids are leaves, not keys, so that they stay out of jit's cache key.
        children = {"ids": tuple(self._grads), "values": tuple(self._grads.values())}
        return None, {**children, "updates": self._updates}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        return cls(dict(zip(children["ids"], children["values"], strict=True)), children["updates"])

    def __repr__(self) -> str:
        return f"Gradients({len(self._grads)} tensors, {len(self._updates)} state updates)"


def _with_summed_counts(
    updates: tuple[StateUpdate, ...], keys: Container[ParamId]
) -> tuple[StateUpdate, ...]:
    """With one count of used rows for each of these tables, so that sums keep their form."""
    counts: dict[ParamId, StateUpdate] = {}
    for update in updates:
        if update.counts_rows and update.key in keys:
            known = counts.get(update.key)
            counts[update.key] = known._replace(add=known.add + update.add) if known else update
    return *(update for update in updates if not update.counts_rows), *counts.values()


def _key(x: Tensor | ParamId) -> ParamId | None:
    if isinstance(x, Tensor):
        return x._metadata()[0]
    if isinstance(x, ParamId):
        return x
    raise ArgumentTypeError(f"gradients are keyed by tensor or ParamId, not {type(x).__name__}.")


def _check_limit(name: str, limit: Operand) -> None:
    if not isinstance(limit, Tensor):
        checks.between(name, "the limit", limit, 0, math.inf)
