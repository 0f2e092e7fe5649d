"""Records and compares the settings that must stay the same for a run to be resumed."""

from __future__ import annotations

import contextlib
import enum
import inspect
from typing import Any

from singe._moved import stored_name
from singe.config import Config, plain, schema
from singe.core import tree
from singe.core.dtypes import DType
from singe.core.errors import SingeError
from singe.module import Module, Param
from singe.optim import Rule
from singe.tensor.base import Tensor
from singe.train.step.batches import Batches

Setup = dict[str, Any]
_SHOWN = 3


def batching(train: Batches, accumulate: int) -> Setup:
    """The settings that determine which batches go into each update."""
    return {"train_loader": train.settings(), "accumulate": accumulate}


def describe(
    model: Module, rule: Rule, seed: int, monitor: str, batching: Setup, valid: Batches | None
) -> Setup:
    leaves = dict(tree.walk(model, stop=Config))
    classes = {path or "class": stored_name(type(part)) for path, part in model.modules().items()}
    tensors = {
        path: f"{'trainable ' if x.tracked else ''}{x.dtype} {x.shape}"
        for path, x in leaves.items()
        if isinstance(x, Tensor)
    }
    return {
        "seed": seed,
        "rule": plain.from_config(rule, tagged=True),
        **batching,
        "valid_loader": None if valid is None else valid.settings(),
        "monitor": monitor,
        "model": classes | tensors,
        "model_ties": _ties(leaves),
        "model_settings": {
            path: setting for path, x in leaves.items() if (setting := _setting(x)) is not None
        },
    }


def _setting(leaf: object) -> Any:
    """A module's attribute as JSON, or None if it cannot be compared across processes."""
    if isinstance(leaf, Config):
        return plain.from_config(leaf, tagged=True)
    if isinstance(leaf, tree.Opaque):  # the settings of an imported module
        return repr(leaf) if leaf._is_setting else None
    if inspect.isroutine(leaf):
        return leaf.__name__
    if isinstance(leaf, int | float | str):
        return leaf
    return str(leaf) if isinstance(leaf, enum.Enum | DType | None) else None


def _ties(leaves: dict[str, Any]) -> dict[str, str]:
    """Map each repeated path of a tied parameter to its first path."""
    first: dict[int, str] = {}
    firsts = {p: first.setdefault(id(x), p) for p, x in leaves.items() if isinstance(x, Param)}
    return {path: origin for path, origin in firsts.items() if origin != path}


def differences(stored: Setup, current: Setup) -> str:
    """Describe the first few differences. Empty if there are none."""
    old = {key: stored.get(key) for key in current}
    old["accumulate"] = stored.get("accumulate", 1)
    old["model_ties"] = stored.get("model_ties", current["model_ties"])
    # Fill in defaults: settings added by a newer singe must not stop a run from resuming.
    with contextlib.suppress(SingeError, TypeError, ValueError):
        old["rule"] = plain.from_config(schema.from_table(Rule, stored.get("rule", {}), ""), True)
    if isinstance(settings := old["model_settings"], dict):
        old["model_settings"] = {
            path: settings.get(path, value) for path, value in current["model_settings"].items()
        }
    return compare(old, current)


def compare(old: Setup, new: Setup) -> str:
    found = _compare(old, new, "")
    more = f"; and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
    return "; ".join(found[:_SHOWN]) + more


def _compare(old: Any, new: Any, path: str) -> list[str]:
    if not isinstance(old, dict) or not isinstance(new, dict):
        same = old == new or (old != old and new != new)
        return [] if same else [f"{path} was {_show(old)} and is now {_show(new)}"]
    if old.get("__type__") != new.get("__type__"):
        return _compare(old.get("__type__"), new.get("__type__"), path)
    found = [
        difference
        for key in old | new
        for difference in _compare(old.get(key), new.get(key), tree.child_path(path, key))
    ]
    if not found and path == "rule.groups" and list(old) != list(new):
        return [f"{path} was in the order {list(old)} and is now in the order {list(new)}"]
    return found


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("__type__", "given"))
    return "absent" if value is None else str(value)
