"""Calling PyTorch code with singe's values, and getting singe's values back."""

from __future__ import annotations

import collections
import contextlib
import copy
import random
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import numpy as np
import torch

from singe.backends import devices
from singe.core import tree
from singe.core.backend import Backend
from singe.core.errors import TraceError
from singe.graph import tracing
from singe.interop.pytorch import patches, sizes, values
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.instances import Instances
from singe.interop.pytorch.interception import Interception
from singe.interop.pytorch.modules import ImportedObject
from singe.interop.pytorch.proxy import Proxy, outside, proxy_of
from singe.module import Module
from singe.tensor import tape
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.transforms.jit.guards.functions import skipping_installed_code

_CALLABLE_DATA = (torch.nn.Module, torch.distributions.Transform)
_PLAIN = (type(None), bool, int, float, str, type)


def run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The results carry the updates of any buffers, as those of `State.update` do."""
    running = Interception(_backend_of((args, kwargs)))
    boundary, stack = Boundary(running), contextlib.ExitStack()

    def start() -> Any:
        given = boundary.to_torch((args, kwargs))
        stack.enter_context(intercepting(running))
        return given

    def finish(result: Any) -> Any:
        if isinstance(result, Iterator | KeysView | ValuesView | ItemsView):
            result = list(result)
        stack.close()
        return _with_updates(boundary.to_singe(result), boundary.instances.updates())

    with stack:  # only the user's code is of interest to the guards of `jit`
        given_args, given_kwargs = tracing.unwatched(start, ())
        result = function(*given_args, **given_kwargs)
        return tracing.unwatched(lambda: finish(result), ())


@contextlib.contextmanager
def intercepting(running: Interception) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if (trace := tracing.thread.trace) is not None:
            stack.enter_context(patches.TRACING.applied())
            if trace.is_export:
                stack.enter_context(patches.EXPORTING.applied())
            stack.enter_context(_refusing_other_draws())
            stack.enter_context(skipping_installed_code())
        stack.enter_context(patches.RUNNING.applied())
        stack.enter_context(running.running())
        yield


@contextlib.contextmanager
def _refusing_other_draws() -> Iterator[None]:
    before = _generators()
    yield
    if drawn := [name for name, state in _generators().items() if state != before[name]]:
        raise TraceError(
            f"from_torch: the model draws from {drawn[0]}, which a compiled program would not do "
            "again. Draw with torch.rand and the like, or run the model uncompiled."
        )


def _generators() -> dict[str, Any]:
    _, words, *rest = np.random.get_state()
    return {"Python's random": random.getstate(), "np.random": (np.asarray(words).tobytes(), rest)}


def _backend_of(arguments: Any) -> Backend:
    if (trace := tracing.thread.trace) is not None:
        return trace.target
    found = (x.device for _, x in tree.walk(arguments) if isinstance(x, Tensor))
    return devices.backend_of(next(found, None))


def _with_updates(result: Any, updates: list[tape.StateUpdate]) -> Any:
    if not updates:
        return result
    leaves = tree.walk(result, Module)
    floats = {path: y for path, y in leaves if isinstance(y, Tensor) and y.dtype.is_float}
    if not floats:
        raise UnsupportedError(
            "from_torch: the call changes a buffer, and returns no floats to carry that change to "
            "an optimizer's step or to update_statistics. Return its input too."
        )
    everywhere = range(len(floats))
    carriers = tape.with_shared_updates([*floats.values()], [(x, everywhere) for x in updates])
    new = dict(zip(floats, carriers, strict=True))
    return tree.map_leaves(result, new.get, Module)


class Boundary:
    """Converts the arguments and results of one call."""

    def __init__(self, running: Interception) -> None:
        self._device = running.backend.device
        self.instances = Instances(running, self._call_singe, self.to_torch)
        self._proxies: dict[int, tuple[Any, Proxy]] = {}
        self._open: set[int] = set()

    def to_torch(self, value: Any) -> Any:
        return tree.map_leaves(value, self._leaf_to_torch, (Module, ImportedObject))

    def _leaf_to_torch(self, _path: str, value: Any) -> Any:
        if isinstance(value, Module):
            return self.instances.of(value)
        if isinstance(value, ImportedObject):
            instance: Any = object.__new__(value._class)
            vars(instance).update(value._settings | self.to_torch(value._parts))
            return instance
        if isinstance(value, collections.UserDict):  # such as a tokenizer's result
            mapping = copy.copy(value)
            mapping.data = self.to_torch(value.data)
            return mapping
        if not isinstance(value, Tensor | np.ndarray | torch.Tensor) or isinstance(value, Proxy):
            return sizes.symbol(value)
        if id(value) not in self._proxies:  # attention asks whether its query is its key
            self._proxies[id(value)] = value, proxy_of(self._tensor(value))
        return self._proxies[id(value)][1]

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, torch.Tensor):
            return outside(lambda: values.copy_from_torch(value, self._device))
        return value if isinstance(value, Tensor) else creation.tensor(value, None, self._device)

    def to_singe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, torch.Tensor):
            return value.cell.read() if isinstance(value, Proxy) else self._tensor(value)
        if isinstance(value, sizes.SYMBOLS):
            return sizes.number(value)
        if id(value) in self.instances.modules:
            return self.instances.modules[id(value)]
        if isinstance(value, tuple) and tree.split(value) is None:  # a Size, or a result of max
            items = list(map(self.to_singe, value))
            return tuple(items) if isinstance(value, torch.Size) else _named(value, items)
        if parts := tree.split(value):
            return parts[0].join(list(map(self.to_singe, parts[1])))
        return self._object_to_singe(value)

    def _object_to_singe(self, value: Any) -> Any:
        is_code = callable(value) and not isinstance(value, _CALLABLE_DATA)
        if is_code or not hasattr(value, "__dict__") or id(value) in self._open:
            return value
        self._open.add(id(value))
        attributes = {name: self.to_singe(x) for name, x in vars(value).items()}
        self._open.remove(id(value))
        parts = {name: x for name, x in attributes.items() if _has_tensors(x)}
        settings = {name: x for name, x in vars(value).items() if name not in parts}
        return ImportedObject(type(value), parts, settings) if parts else value

    def _call_singe(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def call() -> Any:
            given_args, given_kwargs = self.to_singe((args, kwargs))
            result = module(*given_args, **given_kwargs)
            if not torch.is_grad_enabled():
                result = tree.map_leaves(result, _detached, Module)
            self._proxies.clear()  # a result is new memory, even if it is one of the arguments
            return self.to_torch(result)

        return outside(call)


def _detached(_path: str, value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor | Module) for _, leaf in tree.walk(value, Module))


def _named(original: Any, items: list[Any]) -> tuple[Any, ...]:
    fields = getattr(original, "__match_args__", None)
    if not fields:
        return tuple(items)
    return collections.namedtuple(type(original).__name__, fields)(*items)
