"""Training mode and freezing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from singe.module import patterns
from singe.module.tensors import Param
from singe.module.traversal import members, rewrite
from singe.tensor.base import Tensor

if TYPE_CHECKING:
    from singe.module.module import Module

M = TypeVar("M", bound="Module")


class Mode(NamedTuple):
    wanted: bool = True
    """True after `train()`, False after `valid()`. Parameters are tracked by this alone."""
    frozen: bool = False
    forced: bool | None = None
    """Set by `with_mode`."""

    @property
    def training(self) -> bool:
        return self.wanted and not self.frozen if self.forced is None else self.forced


def set_training(module: M, training: bool) -> M:
    def track(_path: str, x: Tensor, _mode: Mode) -> Tensor:
        return x._set(training=training, frozen=x.frozen) if isinstance(x, Param) else x

    return rewrite(module, track, lambda _, m: Mode(training, m._mode.frozen))


def set_frozen(module: M, chosen: Sequence[str], frozen: bool, keep_mode: bool) -> M:
    everything = dict(members(module))
    name = "freeze" if frozen else "unfreeze"
    paths = patterns.matching(name, chosen, everything) if chosen else set(everything)
    named = {id(everything[path]) for path in paths}  # a tie is named by any of its paths
    whole: list[str] = []

    def mark(_path: str, x: Tensor, mode: Mode) -> Tensor:
        if isinstance(x, Param) and id(x) in named:
            return x._set(training=mode.wanted, frozen=frozen)
        return x

    def mode_of(path: str, part: Module) -> Mode:
        params = part.parameters().values()
        touched = id(part) in named or any(id(param) in named for param in params)
        if not frozen:
            return part._mode._replace(frozen=False) if touched else part._mode
        if touched and all(param.frozen or id(param) in named for param in params):
            whole.append(f"{path}." if path else "")
        if f"{path}.".startswith(tuple(whole)):
            return part._mode._replace(frozen=not keep_mode)
        return part._mode

    return rewrite(module, mark, mode_of)
