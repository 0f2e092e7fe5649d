"""Seals a module's attributes: freezes its containers, and rejects hidden parameters."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from singe.core import dtypes, tree
from singe.core.callsite import warn
from singe.core.errors import ArgumentTypeError
from singe.core.frozen import FrozenDict, FrozenList
from singe.tensor import precision
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.transforms.jit.flatten import Flattenable, attributes_of, held_tensors

_SEARCH_DEPTH = 3
_PLAIN = (int, float, str, bytes, type, type(None), tree.Opaque)
_OPAQUE = (*_PLAIN, Flattenable, Tensor, types.ModuleType)


def sealed(value: Any, name: str) -> Any:
    """An attribute as a built module holds it: containers frozen, and arrays as tensors."""
    if (torch := sys.modules.get("torch")) and (found := _pytorch_part(torch, value, name)):
        path, part = found
        warn(
            f"{path} is a PyTorch {type(part).__name__}, so it is not among parameters() and will "
            "never be trained, moved or saved. Use singe's own layers, or convert a tensor with "
            "singe.tensor(x.detach())."
        )
    return _sealed(value, name)


def _pytorch_part(
    torch: Any, value: Any, path: str, depth: int = _SEARCH_DEPTH
) -> tuple[str, object] | None:
    """The first PyTorch module or tensor in a value or its containers, with its path."""
    for place, leaf in tree.walk(value, (Flattenable, Tensor), path):
        if isinstance(leaf, torch.nn.Module | torch.Tensor):
            return place, leaf
        # A function that closes over a PyTorch model, such as a fixed teacher, is deliberate.
        if depth and not (callable(leaf) or isinstance(leaf, _OPAQUE)):
            for part in _parts(leaf):
                if found := _pytorch_part(torch, part, place, depth - 1):
                    return f"something in {place}", found[1]
    return None


def _sealed(value: Any, name: str) -> Any:
    if type(value) is Tensor and value.tracked:
        raise ArgumentTypeError(
            f"{name} is a tracked tensor but no nn.Param, so it would never be trained. Wrap the "
            "finished values, as in nn.Param(values * 0.02), or detach() them."
        )
    if type(value) is Tensor or isinstance(value, np.ndarray):
        value = creation.tensor(value)
    if isinstance(value, Flattenable | Tensor):
        if _is_being_built(value):
            raise ArgumentTypeError(f"{name} holds a module that contains it. Modules form a tree.")
        mark_held(value)
        return value
    parts = tree.split(value)
    if parts is None:
        if _hides_a_network(value, _SEARCH_DEPTH):
            raise ArgumentTypeError(
                f"{name} is a {type(value).__name__} that holds a module or a parameter, which "
                "would never be trained, moved or saved there. Keep layers in attributes, lists, "
                "tuples or dicts, and call them, and the module's own methods, from forward."
            )
        return value
    form, children = parts
    if isinstance(value, list | dict):
        form = tree.Form(FrozenList if isinstance(value, list) else FrozenDict, form.keys)
    return form.join([_sealed(child, name) for child in children])


def warn_of_rounded_arrays(attributes: dict[str, Any], owner: str) -> None:
    """Warn if a float64 array is rounded to float32 in a module that has float64 tensors."""
    leaves = tree.walk(attributes, _OPAQUE, owner)
    path = next((path for path, leaf in leaves if precision.is_rounded(leaf)), None)
    tensors = (leaf for _, leaf in tree.walk(attributes) if isinstance(leaf, Tensor))
    if path and any(x.dtype is dtypes.float64 for x in tensors):
        warn(
            f"{path} is a float64 array, which becomes float32 although the module holds float64 "
            "tensors. Use singe.tensor(array, singe.float64), or singe.set_default_dtype."
        )


def mark_held(value: Any) -> None:
    """Mark a module's children, so that donating one of them doesn't invalidate the module."""
    if isinstance(value, Flattenable):
        object.__setattr__(value, "_is_child", True)
    elif type(value) is Tensor:
        held_tensors[id(value)] = value
    elif isinstance(value, list | tuple | dict):
        for child in value.values() if isinstance(value, dict) else value:
            mark_held(child)


def _is_being_built(value: object) -> bool:
    return isinstance(value, Flattenable) and "_building" in attributes_of(value)


def _hides_a_network(value: Any, depth: int) -> bool:
    """Whether an opaque object holds trainable tensors. An untracked teacher model is fine."""
    if isinstance(value, _PLAIN) or inspect.ismodule(value):
        return False
    if isinstance(value, Flattenable | Tensor):
        leaves = (leaf for _, leaf in tree.walk(value))
        return _is_being_built(value) or any(isinstance(x, Tensor) and x.tracked for x in leaves)
    return depth > 0 and any(_hides_a_network(part, depth - 1) for part in _parts(value))


def _parts(value: Any) -> Iterable[Any]:
    if inspect.ismethod(value):
        yield value.__self__
    elif inspect.isfunction(value):
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that isn't bound yet
                yield cell.cell_contents
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from value
    else:
        yield from (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
