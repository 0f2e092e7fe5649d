"""Noticing what a call stores in its modules' attributes, which the next call will not find."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from singe.core import tree
from singe.core.callsite import warn
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.template import Template
from singe.transforms.jit.guards.kinds import is_random_generator
from singe.transforms.jit.static import Static

_BOOKKEEPING = {*vars(torch.nn.Module()), "forward"}


class Attributes:
    """In a library's class only numbers count, since it also keeps caches and flags that way."""

    def __init__(self, path: str, template: Template, instance: Any) -> None:
        self._path, self._instance = path, instance
        self._is_users = any(isinstance(x, type) for x in template.users_code)
        self._names = [
            name
            for name, value in vars(instance).items()
            if name not in _BOOKKEEPING and (self._is_users or type(value) in (int, float))
        ]
        if self._is_users:  # buffers that are not state
            unsaved = instance._non_persistent_buffers_set
            self._names += (k for k, x in instance._buffers.items() if x is None or k in unsaved)
        self._before = list(map(self._contents, self._names))

    def _contents(self, name: str) -> Any:
        value = vars(self._instance).get(name, self._instance._buffers.get(name))
        if is_random_generator(value) and not isinstance(value, torch.Generator):
            return pickle.dumps(value)
        leaves = tree.walk(value)
        return [(path, _Same(x) if hasattr(x, "__dict__") else Static(x)) for path, x in leaves]

    def report_changes(self) -> None:
        for name, before in zip(self._names, self._before, strict=True):
            if self._contents(name) == before:
                continue
            place = tree.child_path(self._path, name)
            if isinstance(before, bytes):
                raise UnsupportedError(
                    f"from_torch: the call draws from {place}, which would give every call the "
                    "same numbers. Draw with torch.rand and the like."
                )
            warn(
                f"from_torch: the call sets {place}, but every call starts from the attributes "
                "that were imported. If a later call or your own code reads that value, return "
                "it or keep it in a persistent buffer."
            )


class _Same:
    """Compares by identity. Holding the object keeps its `id` from being used again."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
