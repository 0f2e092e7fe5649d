"""Parameter groups: settings that differ between parameters."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from singe.config import schema
from singe.core.errors import ArgumentError, SingeError
from singe.module import patterns
from singe.tensor import checks

if TYPE_CHECKING:
    from singe.optim.rule import Rule

_SCALE = "lr_scale"
_WHOLE_MODEL = ("clip_norm", "groups")


class Group(NamedTuple):
    """How one parameter is updated."""

    rule: Rule
    lr_scale: float = 1.0
    has_own_lr: bool = False


def check_settings(rule: Rule) -> None:
    """Check names and types. Combinations are checked later, since patterns may overlap."""
    for pattern, settings in (rule.groups or {}).items():
        where = f"{type(rule).__name__}.groups[{pattern!r}]"
        values = schema.values_of(rule)
        known = [_SCALE, *(name for name in values if name not in _WHOLE_MODEL)]
        for name, value in settings.items():
            if name in _WHOLE_MODEL:
                raise ArgumentError(f"{where}: {name} is for the whole model, not for a group.")
            if name not in known:
                raise ArgumentError(f"{where}: unknown setting {name!r}. Use: {', '.join(known)}.")
            if name == _SCALE:
                checks.between(where, name, value, 0, math.inf)
            else:
                schema.checked_fields(type(rule), values | {name: value}, where)


def check_patterns(rule: Rule, paths: Collection[str]) -> None:
    patterns.matching(f"{type(rule).__name__}.groups", rule.groups or (), paths)


def group_of(rule: Rule, paths: tuple[str, ...]) -> Group:
    """The group of the parameter that is found at all these paths."""
    group = _resolve(rule._with_lr(0.0), paths) if rule.groups else Group(rule)
    return group if group.has_own_lr else group._replace(rule=group.rule._with_lr(rule.lr))


@functools.lru_cache(maxsize=4096)
def _resolve(rule: Rule, paths: tuple[str, ...]) -> Group:
    settings: dict[str, Any] = {}
    for pattern, changes in (rule.groups or {}).items():
        if any(patterns.matches(pattern, path) for path in paths):
            settings = {**changes, **settings}
    scale = float(settings.pop(_SCALE, 1))
    try:
        return Group(rule.replace(groups=None, **settings), scale, "lr" in settings)
    except SingeError as error:
        raise ArgumentError(f"groups give {paths[0]} settings that don't work. {error}") from error
