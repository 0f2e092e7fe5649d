"""The PyTorch modules that one call runs: new instances, whose tensors are proxies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from singe.core import tree
from singe.core.errors import ArgumentTypeError
from singe.graph import tracing
from singe.interop.pytorch import closures, lost_state, values
from singe.interop.pytorch.aliases import Cell
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.interception import Interception
from singe.interop.pytorch.modules import ImportedModule
from singe.interop.pytorch.ops import table
from singe.interop.pytorch.proxy import OVERRIDES, Proxy, proxy_of, row_major
from singe.interop.pytorch.template import Template
from singe.module import Module, Param, State
from singe.nn.lora import LoRA
from singe.tensor.base import Tensor
from singe.tensor.tape import StateUpdate

_TRAINED = (torch.nn.Module, torch.nn.Parameter)
_BATCH_NORM_OPTIONS = ("weight", "bias", "training", "momentum", "eps")
CallSinge = Callable[[Module, tuple[Any, ...], dict[str, Any]], Any]


class _Built(NamedTuple):
    path: str
    template: Template
    instance: Any
    registered: dict[str, Any]
    """The parameters, buffers and submodules that the instance started with."""


class SingeLayer(torch.nn.Module):  # type: ignore[misc]
    """Stands for a singe module among PyTorch ones."""

    def __init__(self, attribute: Callable[[str], Any]) -> None:
        super().__init__()
        self._attribute = attribute

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._attribute(name)


class Instances:
    def __init__(
        self, running: Interception, call_singe: CallSinge, to_torch: Callable[[Any], Any]
    ) -> None:
        self._running, self._call_singe, self._to_torch = running, call_singe, to_torch
        self.modules: dict[int, Module] = {}
        """By the `id` of each instance."""
        self._built: list[_Built] = []
        self._watched: list[lost_state.Attributes] = []
        self._proxies: dict[int, Proxy] = {}
        self._held: dict[int, Tensor] = {}
        """By the `id` of each proxy."""

    def of(self, module: Module) -> Any:
        start, memo = len(self._built), dict[int, Any]()
        instance = self._instance(module, "", memo)
        new = self._built[start:]
        functions = [function for built in new for function in built.template.closures]
        with closures.rebound(functions, (built.template.module for built in new), memo):
            for built in new:
                built.template.fill(built.instance, memo)
        self._watched += (lost_state.Attributes(x.path, x.template, x.instance) for x in new)
        return instance

    def _instance(self, module: Module, path: str, memo: dict[int, Any]) -> Any:
        owner = module.base if isinstance(module, LoRA) else module
        if isinstance(owner, ImportedModule):
            instance = self._imported(module, owner._torch, path, memo)
        else:
            instance = SingeLayer(lambda name: self._to_torch(getattr(module, name)))
            instance.training = module.training
        self.modules[id(instance)] = module
        original = vars(owner._torch.module).get("forward") if hasattr(owner, "_torch") else None
        if not isinstance(module, ImportedModule) or (path and module._mode.checkpointed):
            vars(instance)["forward"] = lambda *args, **kwargs: self._call_singe(
                module, args, kwargs
            )
        elif original is None:
            vars(instance)["forward"] = self._attributed(instance.forward, module, path)
        return instance

    def _imported(self, module: Any, template: Template, path: str, memo: dict[int, Any]) -> Any:
        original = template.module
        instance = memo[id(original)] = object.__new__(type(original))
        registered: dict[str, Any] = {}
        for registry in ("_parameters", "_buffers"):
            found = vars(instance)[registry] = {}
            for name, placeholder in getattr(original, registry).items():
                found[name] = memo[id(placeholder)] = self._tensor(module, name, path)
            registered |= found
        memo.pop(id(None), None)
        children = vars(instance)["_modules"] = {}
        for name in original._modules:
            child, child_path = module._contents().get(name), tree.child_path(path, name)
            if not isinstance(child, Module | None):
                raise ArgumentTypeError(
                    f"{child_path} must be a module, not a {type(child).__name__}."
                )
            children[name] = None if child is None else self._instance(child, child_path, memo)
        vars(instance)["training"] = module.training
        if isinstance(original, _BatchNorm) and original.momentum is None and module.training:
            # PyTorch would read the count into Python, which a compiled program cannot do.
            count = module._contents().get("num_batches_tracked")
            vars(instance)["momentum"] = count if count is None else proxy_of(1 / (count + 1))
        self._built.append(_Built(path, template, instance, registered | children))
        return instance

    def _tensor(self, module: Module, name: str, path: str) -> Proxy | None:
        x = (module.base if isinstance(module, LoRA) else module)._contents().get(name)
        if x is None:
            return None
        adapter = module._adapters().get(name) if isinstance(module, ImportedModule) else None
        adapter = module if isinstance(module, LoRA) and name == "weight" else adapter
        if adapter is not None:  # merged only if it is read
            meta = row_major(x.shape, values.torch_dtype(x.dtype))
            return Proxy(Cell(functools.partial(adapter._merged, x), meta), x.shape)
        if not isinstance(x, Tensor):
            place = tree.child_path(path, name)
            raise ArgumentTypeError(f"{place} must be a tensor, not a {type(x).__name__}.")
        if id(x) not in self._proxies:
            proxy = self._proxies[id(x)] = proxy_of(x)
            proxy._is_param = isinstance(x, Param)  # which `isinstance(x, Parameter)` asks
            self._held[id(proxy)] = x
            if isinstance(x, State):
                self._running.forms.add_state(x)
        return self._proxies[id(x)]

    def _attributed(self, forward: Any, module: Module, path: str) -> Callable[..., Any]:
        """Names the module in errors and profiles. A library's code runs without `jit` watching."""
        running = self._running

        @functools.wraps(forward)
        def attributed(*args: Any, **kwargs: Any) -> Any:
            outer, outer_path, running.path = tracing.origin(), running.path, path
            trace = tracing.thread.trace
            if trace is not None and id(module) in trace.layer_names:
                tracing.attribute(trace.layer_names[id(module)][0], outer.activity)
            try:
                return tracing.unwatched(lambda: forward(*args, **kwargs), module)
            finally:
                running.path = outer_path
                tracing.attribute(*outer)

        return attributed

    def updates(self) -> list[StateUpdate]:
        """What the call did to the buffers. Any other change to a module cannot be kept."""
        changed: dict[int, StateUpdate] = {}
        for path, _, instance, registered in self._built:
            now = instance._parameters | instance._buffers | instance._modules
            for name in registered | now:
                old, new = registered.get(name), now.get(name)
                if new is old and not (isinstance(old, Proxy) and old.cell.root.writes):
                    continue
                held = self._held.get(id(old))
                if update := self._update(tree.child_path(path, name), held, old, new):
                    changed[id(held)] = update
        for attributes in self._watched:
            attributes.report_changes()
        return list(changed.values())

    def _update(self, path: str, held: Tensor | None, old: Any, new: Any) -> StateUpdate | None:
        if isinstance(held, State) and isinstance(new, Proxy):
            value = new.cell.read()
            if (value.shape, value.dtype) == (held.shape, held.dtype):
                return self._running.forms.update(held, value)
            change = f"gives the buffer {path} another shape or type"
        elif isinstance(held, Param) or any(isinstance(x, _TRAINED) for x in (old, new)):
            change = f"changes {path}, but only an optimizer or `replace` can change a model"
        elif new is old:
            change = f"changes {path} in place. Make it a persistent buffer, so that it is saved"
        else:
            return None  # perhaps a cache; `lost_state` reports it
        raise UnsupportedError(f"from_torch: the call {change}.")


def _batch_norm(x: Any, mean: Any, variance: Any, **options: Any) -> Any:
    """The operator takes only a plain momentum."""
    if not isinstance(options["momentum"], Proxy):
        return torch.nn.functional.batch_norm(x, mean, variance, **options)
    weight, bias, *settings = (options[name] for name in _BATCH_NORM_OPTIONS)
    return table.REWRITES["batch_norm"](x, weight, bias, mean, variance, *settings, False)


OVERRIDES[torch.nn.functional.batch_norm] = _batch_norm
