"""The carry of a loop: checking that a step keeps it alike, and tracing a step on stand-ins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from singe.core.errors import ArgumentTypeError
from singe.tensor.base import RuntimeFloat, Tensor
from singe.tensor.tape import CutHistory, TapeNode, identity_edges, next_serial
from singe.transforms.bodies.body import Body
from singe.transforms.bodies.effects import with_merged_updates
from singe.transforms.bodies.leaves import Leaves, Mismatch, fits, has_history, rebuilt, strong
from singe.transforms.bodies.scanning import Carried


class LoopCarry:
    """A carry as it is before some step."""

    def __init__(self, name: str, init: Any, device: str | None) -> None:
        self.leaves = Leaves(with_merged_updates(init), "carry", device)
        self.was_retyped = False
        """Whether the last step gave a Python number the type that it met."""
        self.tensors = list(self.leaves.tensors)
        self._name, self._device, self._weak = name, device, set(self.leaves.weak)
        self._mismatch = Mismatch(
            name, "before a step", "after it", "A carry must keep its structure, shapes and types."
        )

    @property
    def value(self) -> Any:
        return self.leaves.rebuild(self.tensors)

    def result(self, tensors: list[Tensor]) -> Any:
        pairs = enumerate(tensors)
        return self.leaves.rebuild([x if n in self.leaves.held else strong(x) for n, x in pairs])

    def after_step(self, returned: Any) -> list[Tensor]:
        """The tensors of a step's result. A Python number takes the type that it has met."""
        leaves = Leaves(with_merged_updates(returned), "carry", self._device)
        following = []
        for n, place in enumerate(self.leaves.places_in(leaves, self._mismatch)):
            x, y = self.tensors[n], leaves.tensors[place]
            if n in self._weak and y.dtype is not x.dtype and fits(x, y.dtype):
                self._mismatch.require_shape(self.leaves.label(n), x, y)
            else:
                if place in leaves.weak and type(x) is not RuntimeFloat and fits(y, x.dtype):
                    y = strong(y, x.dtype)
                self._mismatch.require_alike(self.leaves.label(n), x, y)
            following.append(y)
        return following

    def take(self, returned: Any) -> None:
        """Go on with the result of a step that has run."""
        if (following := self.leaves.quick_match(returned, self.tensors)) is None:
            self._advance(self.after_step(returned))
        else:
            self.tensors, self.was_retyped = following, False

    def _advance(self, following: list[Tensor]) -> None:
        kinds = ((_type_of(self.tensors[n]), _type_of(following[n])) for n in self._weak)
        self.was_retyped = any(old != new for old, new in kinds)
        self._weak -= {n for n, y in enumerate(following) if y.dtype.is_float}
        self._weak |= {n for n, y in enumerate(following) if type(y) is RuntimeFloat}
        self.tensors = following

    def trace(self, step: Callable[[Body, Any], tuple[Any, Any]]) -> TracedStep:
        """Trace `step(body, carry)`, which returns the next carry and anything else.

        A step may make a leaf tracked, or give a number a type. It is then traced again, until
        the stand-ins are what every step gives.
        """
        starts, seen = self.leaves.tensors, list[object]()
        tracked = {n for n, x in enumerate(starts) if has_history(x)}
        fixed: set[int] = set()  # tracked leaves that a step passes on, and so just closes over
        keyless: set[int] = set()  # places that hold a result of `require_grad` only at times
        while True:
            body, given, inners = Body(self._name), list(starts), {}
            for n, like in enumerate(self.tensors):
                if n not in fixed:
                    cut = self._cut(n) if n in tracked else None
                    given[n], inners[n] = body.stand_in(like, like.shape, cut)
            returned, other = step(body, self.leaves.rebuild(given))
            following = [
                y if n in self.leaves.held or type(y) is RuntimeFloat else y._alias()
                for n, y in enumerate(body.call(self.after_step, returned))
            ]
            moving = [n for n, y in enumerate(following) if not _is_same(y, given[n])]
            keyless |= {n for n in moving if _has_key(given[n]) and not _has_key(following[n])}
            for n in keyless.intersection(moving):
                following[n] = _without_key(following[n])
            gaining = {n for n in moving if has_history(following[n])} - tracked
            passed_on = {n for n, x in enumerate(given) if x.tracked}.difference(moving)
            kinds = {n: _kind(following[n], body) for n in moving}
            changed = gaining | (passed_on ^ fixed)
            changed |= {n for n in moving if kinds[n] != _kind(given[n], body)}
            if not changed:
                carries = {n: Carried(self._start(n), inners[n], following[n]) for n in inners}
                return TracedStep(body, carries, moving, other)

            tracked, fixed = tracked | gaining, passed_on
            if (state := (tracked, fixed, set(keyless), kinds)) in seen:
                raise ArgumentTypeError(
                    f"{self._name}: {self.leaves.label(min(changed))} is another parameter or kind "
                    "of tensor after each step. A carry must keep its parameters in their places."
                )
            seen.append(state)
            self._advance([following[n] if n in kinds else x for n, x in enumerate(self.tensors)])

    def _start(self, n: int) -> Tensor:
        x, like = self.leaves.tensors[n], self.tensors[n]
        if like.tracked and not has_history(like):
            reason = (
                f"{self.leaves.label(n)} gets new values inside {self._name}, so it has no one "
                "gradient. Call backward inside the loop, or use with_params to keep the history."
            )
            return x._on_tape(CutHistory(x, reason, next_serial()))
        return x._alias() if x.dtype is like.dtype else strong(x, like.dtype)

    def _cut(self, n: int) -> str:
        return (
            f"inside {self._name}, gradients cannot go back through {self.leaves.label(n)} to "
            "earlier steps. detach() it, or call backward after the loop."
        )

    def after_loop(self, step: TracedStep, results: list[Tensor]) -> Any:
        """The final carry, from the loop's results for the step's carries."""
        finals = list(self.leaves.tensors)
        for (n, carry), values in zip(step.carries.items(), results, strict=True):
            if n in step.moving:
                finals[n] = rebuilt(carry.following, values)
        return self.result(finals)


class TracedStep(NamedTuple):
    body: Body
    carries: dict[int, Carried]
    """By place among the leaves. A tracked leaf that every step passes on has none."""
    moving: list[int]
    """The places of the leaves that a step changes."""
    other: Any


def _type_of(x: Tensor) -> object:
    return type(x), x.dtype


def _is_same(y: Tensor, x: Tensor) -> bool:
    return y._data is x._data and y._node is x._node


def _has_key(x: Tensor) -> bool:
    return type(x) is Tensor and x._metadata()[0] is not None


def _without_key(x: Tensor) -> Tensor:
    return x._on_tape(TapeNode(x, identity_edges(x))) if _has_key(x) else x


def _kind(x: Tensor, body: Body) -> object:
    """What a stand-in must share with the tensor that takes its place."""
    key, settings = x._metadata()
    if type(x) is Tensor or x._holds_history:
        return type(x), x.dtype, key is None
    return type(x), x.dtype, settings, key if x.tracked and key not in body.fresh else None
