"""A PyTorch module without its tensors: the code and the settings of an imported one."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import pickle
import sys
import types
from typing import Any

import torch

# The first op would import it, maybe while `len` is replaced for free axes, and it would keep that.
import torch._dynamo

from singe.core import tree
from singe.interop.pytorch import closures
from singe.transforms.jit.guards.kinds import INSTALLED

_ATOMS = (type(None), bool, int, float, str, types.BuiltinFunctionType, type)


class Template(tree.Opaque):
    """Its module is never run or changed. Each call runs a new instance."""

    __slots__ = ("__dict__", "_key", "closures", "modes", "module")

    def __init__(self, module: Any, modes: tuple[bool, bool] = (False, True)) -> None:
        """The module's parameters and buffers are placeholders, on the meta device.

        `modes` says whether it is training after the model's `eval()`, and after its `train()`.
        """
        self.module, self.modes, self.closures = module, modes, closures.functions_in(module)
        self._key: Any = None
        # `jit` looks into `__dict__`, and watches what the code reads if it finds any there.
        self.users_code = [x for x in _code_of(module) if not _is_installed(x)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Template, (self.module, self.modes)

    def __repr__(self) -> str:
        numbers = (
            f"{name}={value!r}"
            for name, value in vars(self.module).items()
            if isinstance(value, int | float) and name[0] != "_" and name != "training"
        )
        return f"{type(self.module).__name__}({self.module.extra_repr() or ', '.join(numbers)})"

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        """Modules that were built alike share compiled programs, and can be stacked."""
        return isinstance(other, Template) and self._identity() == other._identity()

    def _identity(self) -> Any:
        if self._key is None:
            self._key, file = id(self), io.BytesIO()
            with contextlib.suppress(Exception):  # any object's own code may refuse
                settings = {k: x for k, x in vars(self.module).items() if k != "training"}
                _SettingsPickler(file, self.module).dump(settings)
                self._key = type(self.module), self.modes, file.getvalue()
        return self._key

    def fill(self, instance: Any, memo: dict[int, Any]) -> None:
        """Give an instance copies of the attributes. `memo` has the modules and tensors to use."""
        attributes = vars(instance)
        for name, value in vars(self.module).items():
            if name in attributes:
                continue
            if isinstance(value, _ATOMS):
                attributes[name] = value
            elif isinstance(value, torch.Tensor | types.FunctionType):
                attributes[name] = memo.get(id(value), value)
            elif isinstance(value, dict | set) and not value:
                attributes[name] = memo.setdefault(id(value), value.copy())
            else:
                attributes[name] = copy.deepcopy(value, memo)


class _SettingsPickler(pickle.Pickler):
    """Names code by its identity, and a module's own parts by their paths."""

    def __init__(self, file: io.BytesIO, module: Any) -> None:
        super().__init__(file)
        parts = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
        self._paths = {id(part): path for path, part in parts}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # or equal strings would differ by which of them are one object
            return value.encode()
        if isinstance(value, torch.nn.Module | torch.Tensor | types.FunctionType | type):
            return self._paths.get(id(value), id(value))
        return None


def _code_of(module: Any) -> list[Any]:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    callables = (x for x in (*vars(module).values(), *hooks) if callable(x))
    functions = (x.func if isinstance(x, functools.partial) else x for x in callables)
    return [*type(module).__mro__, *functions]


def _is_installed(code: Any) -> bool:
    name = getattr(code, "__module__", None) or type(code).__module__
    is_known = name.partition(".")[0] in (*sys.stdlib_module_names, "torch")
    return is_known or (getattr(sys.modules.get(name), "__file__", "") or "").startswith(INSTALLED)
