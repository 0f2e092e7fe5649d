"""Training mode and freezing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from singe.core import tree
from singe.module import patterns
from singe.module.tensors import Param
from singe.module.traversal import is_module, members, rewrite
from singe.tensor.base import Tensor
from singe.transforms.jit.flatten import Flattenable

if TYPE_CHECKING:
    from singe.module.module import Module

M = TypeVar("M", bound="Module")


class Mode(NamedTuple):
    wanted: bool = True
    """True after `train()`, False after `valid()`. Unfrozen parameters are tracked if True."""
    frozen: bool = False
    forced: bool | None = None
    """Set by `with_mode`."""
    by_name: bool = False
    """Whether a pattern froze this module directly, and not through a parent."""
    checkpointed: bool = False

    @property
    def training(self) -> bool:
        return self.wanted and not self.frozen if self.forced is None else self.forced

    def __str__(self) -> str:
        """As the calls that lead to it, for messages."""
        calls = ["train()" if self.wanted else "valid()"]
        if self.frozen:
            calls.append("freeze()")
        if self.by_name:
            calls.append("frozen by a pattern")
        if self.forced is not None:
            calls.append(f"with_mode(training={self.forced})")
        if self.checkpointed:
            calls.append("checkpoint")
        return f"mode [{', '.join(calls)}]"


def set_training(module: M, training: bool) -> M:
    def track(_path: str, x: Tensor, _mode: Mode) -> Tensor:
        return x._set(training=training, frozen=x.frozen) if isinstance(x, Param) else x

    return rewrite(module, track, lambda _, m: m._mode_after(training))


def with_owner_mode(owner: Mode, part: Any, untracked: dict[int, Param]) -> Any:
    """Put a new part into inference mode if the module that will hold it is in that mode.

    To keep ties, parameters that are already untracked stay the same objects. `untracked` maps the
    `id` of each other parameter to its replacement, and is shared by parts inserted together.
    """

    def untrack(_path: str, x: Tensor, _mode: Mode) -> Tensor:
        if isinstance(x, Param) and x.tracked:
            return untracked.setdefault(id(x), x._set(training=False, frozen=x.frozen))
        return x

    def adapt(path: str, leaf: Any) -> Any:
        if is_module(leaf) and leaf._mode.wanted:
            return rewrite(leaf, untrack, lambda _, m: m._mode_after(False))
        return untrack(path, leaf, owner)

    return part if owner.wanted else tree.map_leaves(part, adapt, Flattenable)


def set_frozen(module: M, chosen: Sequence[str], frozen: bool, keep_mode: bool) -> M:
    everything = dict(members(module))
    name = "freeze" if frozen else "unfreeze"
    paths = patterns.matching(name, chosen, everything) if chosen else set(everything)
    named = {id(everything[path]) for path in paths}  # any path of a tied parameter selects it
    whole: list[str] = []
    owners = [path for path, part in everything.items() if not isinstance(part, Tensor)]
    thawed: set[str] = set()

    def owner_of(path: str) -> str:
        return max((p for p in owners if path.startswith(f"{p}.")), key=len, default="")

    def mark(_path: str, x: Tensor, mode: Mode) -> Tensor:
        if isinstance(x, Param) and id(x) in named:
            return x._set(training=mode.wanted, frozen=frozen)
        return x

    def mode_of(path: str, part: Module) -> Mode:
        params = part.parameters().values()
        touched = id(part) in named or any(id(param) in named for param in params)
        if not frozen:
            follows_owner = not params and not part._mode.by_name and owner_of(path) in thawed
            if not touched and not follows_owner:
                return part._mode
            thawed.add(path)
            return part._mode._replace(frozen=False, by_name=False)
        if touched and all(param.frozen or id(param) in named for param in params):
            whole.append(f"{path}." if path else "")
        if f"{path}.".startswith(tuple(whole)):
            by_name = part._mode.by_name or (path in paths and owner_of(path) not in paths)
            return part._mode._replace(frozen=not keep_mode, by_name=by_name and not params)
        return part._mode

    return rewrite(module, mark, mode_of)
