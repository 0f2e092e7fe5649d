"""Visiting and rebuilding the tree of a module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from singe.core import tree
from singe.module.tensors import Identified, State
from singe.tensor.base import Tensor
from singe.tensor.tape import StateUpdate
from singe.transforms.jit.flatten import Flattenable

if TYPE_CHECKING:
    from singe.module.modes import Mode
    from singe.module.module import Module

M = TypeVar("M", bound="Module")

_LEAVES = (Flattenable, Tensor, int, float, str, type(None))
"""The types at which a walk stops. All but the first are listed only to make it faster."""


def children(module: Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves and submodules directly inside a module, through lists, tuples and dicts."""
    return tree.walk(module._split()[1], _LEAVES, path)


def members(module: Module, path: str = "") -> Iterator[tuple[str, Module | Tensor]]:
    """The module, and every module and tensor inside it, at every path."""
    yield path, module
    for child_path, child in children(module, path):
        if isinstance(child, Tensor):
            yield child_path, child
        elif is_module(child):
            yield from members(child, child_path)


def rewrite(
    module: M,
    change: Callable[[str, Tensor, Mode], Tensor],
    mode_of: Callable[[str, Module], Mode] = lambda _, module: module._mode,
) -> M:
    """A copy with changed tensors and modes, parents first. Ties are kept.

    `change` is given a tensor's first path, the tensor, and the new mode of its module.
    """
    result: M = _Rewriter(change, mode_of).rebuild("", module)
    return result


class _Rewriter:
    """A class, since a recursive closure's reference cycle would keep old weights alive."""

    def __init__(
        self, change: Callable[[str, Tensor, Mode], Tensor], mode_of: Callable[[str, Module], Mode]
    ) -> None:
        self._change = change
        self._mode_of = mode_of
        self._done: dict[int, Tensor] = {}

    def rebuild(self, path: str, module: Any) -> Any:
        mode = self._mode_of(path, module)
        visit = functools.partial(self._visit, mode)
        return module._join(mode, tree.map_leaves(module._split()[1], visit, _LEAVES, path))

    def _visit(self, mode: Mode, path: str, leaf: Any) -> Any:
        if isinstance(leaf, Identified):
            if id(leaf) not in self._done:
                self._done[id(leaf)] = self._change(path, leaf, mode)
            return self._done[id(leaf)]
        if isinstance(leaf, Tensor):
            return self._change(path, leaf, mode)
        return self.rebuild(path, leaf) if is_module(leaf) else leaf


def state_changer(updates: Iterable[StateUpdate]) -> Callable[[Tensor], Tensor]:
    """A function that applies the updates for a given state tensor to it, in order."""
    by_id: dict[str, list[StateUpdate]] = {}
    for update in updates:
        by_id.setdefault(update.key, []).append(update)
    return lambda x: x._after(by_id[x.id]) if isinstance(x, State) and x.id in by_id else x


def is_module(value: object) -> bool:
    return isinstance(value, Flattenable) and hasattr(type(value), "forward")
