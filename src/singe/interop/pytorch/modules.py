"""The singe modules that `from_torch` builds, and the other objects that their calls return."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
from collections.abc import Callable, Hashable
from typing import Any, Self

import torch

from singe.core import tree
from singe.interop.pytorch.template import Template
from singe.module import Module
from singe.module.modes import Mode
from singe.module.module import METHODS
from singe.nn.adapter import MergingModule
from singe.nn.linear import Linear
from singe.tensor.base import Tensor
from singe.transforms.jit.static import Static

_CONTAINER_METHODS = ("__getitem__", "__len__", "__iter__", "__contains__")


def _run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from singe.interop.pytorch.calls import run  # which needs the classes below

    return run(function, args, kwargs)


def _method(name: str) -> Callable[..., Any]:
    def call(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(instance, name)(*args, **kwargs)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = _run(call, self, *args, **kwargs)
        return iter(result) if name == "__iter__" else result

    return method


def _class_attribute(owner: Any, cls: type, name: str) -> Any:
    """A method or a property runs as `forward` does."""
    if inspect.isfunction(inspect.getattr_static(cls, name)):
        return functools.partial(_method(name), owner)
    return _run(operator.attrgetter(name), owner)


class ImportedModule(MergingModule):
    """Has the submodules and tensors of a PyTorch module, under the same names."""

    _torch: Template

    def _mode_after(self, training: bool) -> Mode:
        """An override of PyTorch's `train` may keep a part in the other mode."""
        own = self._torch.modes[training]
        return self._mode._replace(wanted=training, forced=None if own is training else own)

    def _missing_attribute(self, name: str) -> Any:
        module = self._torch.module
        if name in vars(module):
            return copy.deepcopy(vars(module)[name])
        if name == "save_pretrained" and hasattr(module, name):
            from singe.interop.pytorch.restoring import restored

            return lambda *args, **kwargs: restored(self).save_pretrained(*args, **kwargs)
        if hasattr(type(module), name) and not hasattr(torch.nn.Module, name):
            return _class_attribute(self, type(module), name)
        raise self._missing(name)

    def __getattr__(self, name: str) -> Any:
        contents = self._contents()
        if name in contents:
            return contents[name]
        if name.startswith("_"):
            raise self._missing(name)
        return self._missing_attribute(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return joined, self._split()


class ImportedLinear(ImportedModule, Linear):
    """An ordinary `torch.nn.Linear` is singe's own too, so that LoRA can adapt it."""

    def __call__(self, input: Any) -> Any:
        if isinstance(input, Tensor):
            return super().__call__(input)
        return _method("__call__")(self, input)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._join, self._split()


def joined(mode: Any, children: dict[str, Any]) -> Module:
    original: Any = type(children["_torch"].module)
    hidden = frozenset(METHODS.intersection(children))
    return _class_for(original, hidden)._join(mode, children)


@functools.cache
def _class_for(original: type[Any], hidden: frozenset[str]) -> type[ImportedModule]:
    """One with the original's name, the signature of its `forward`, and its indexing.

    As properties, the `hidden` methods of singe's modules win over children with their names.
    """
    forward = _method("__call__")
    with contextlib.suppress(ValueError):
        forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]
    methods = {name: _method(name) for name in _CONTAINER_METHODS if hasattr(original, name)}
    kept = {name: property(getattr(Module, name).__get__) for name in hidden}
    namespace = {"forward": forward, "__module__": __name__, **methods, **kept}
    return type(Module)(original.__name__, (ImportedModule,), namespace)  # type: ignore[misc,no-any-return]


class ImportedObject(tree.Branch):
    """An object with tensors in it, such as a distribution or a key/value cache, as a value.

    It has the original's attributes and methods, and becomes such an object again as an argument.
    """

    def __init__(self, cls: type, parts: dict[str, Any], settings: dict[str, Any]) -> None:
        self._class, self._parts, self._settings = cls, parts, settings

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        return (self._class, Static(tuple(self._settings.items()))), self._parts

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        return cls(fixed[0], children, dict(fixed[1].value))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if name in (attributes := self._settings | self._parts):
                return attributes[name]
            if hasattr(self._class, name):
                return _class_attribute(self, self._class, name)
        raise AttributeError(f"the imported object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"{self._class.__name__}({', '.join(self._parts)})"

    def __bool__(self) -> bool:
        return not hasattr(self._class, "__len__") or bool(len(self))

    __call__ = _method("__call__")
    __getitem__, __len__, __iter__ = map(_method, _CONTAINER_METHODS[:3])
