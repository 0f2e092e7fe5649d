"""`to_torch`: an imported model as the PyTorch module that it came from."""

from __future__ import annotations

from typing import Any

import torch

from singe.core import tree
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.interop.pytorch import closures, values
from singe.interop.pytorch.modules import ImportedModule
from singe.module import Module, Param
from singe.module.tensors import Identified
from singe.nn.adapter import Adapter
from singe.nn.lora import merge_lora
from singe.tensor.base import Tensor


def restored(model: Module) -> Any:
    if isinstance(model, Module) and any(isinstance(x, Adapter) for x in model.modules().values()):
        model = merge_lora(model, untie=True)
    if not isinstance(model, ImportedModule):
        raise ArgumentTypeError(
            f"to_torch: expected a model that from_torch made, got {type(model).__name__}. For the "
            "weights of another model, use singe.save."
        )
    template = model._torch.module
    found = _Matcher()
    found.match("", model, template)
    module = closures.deep_copy(template, found.memo)
    for path, part in module.named_modules(remove_duplicate=False):
        part.training = found.modes[path]
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, torch.nn.utils.weight_norm.__globals__["WeightNorm"]):
                hook(part, ())  # or its `weight` would have no values before the first call
    return module


class _Matcher:
    """Pairs a model's tensors with the template's placeholders."""

    def __init__(self) -> None:
        self.memo: dict[int, Any] = {}
        self.modes: dict[str, bool] = {}
        self._sources: dict[int, tuple[str, Tensor]] = {}
        """By the `id` of a placeholder."""
        self._placeholders: dict[int, tuple[str, Any]] = {}
        """By the `id` of a tensor."""

    def match(self, path: str, model: Any, template: Any) -> None:
        is_imported = isinstance(model, ImportedModule)
        if not is_imported or not _is_alike(model._torch, template):
            raise _changed(path, f"is now a {type(model).__name__} that was not imported there")
        self.modes[path] = model.training
        for name, old in (template._parameters | template._buffers | template._modules).items():
            new, place = model._contents().get(name), tree.child_path(path, name)
            if old is None or new is None:
                if old is not new:
                    raise _changed(place, "was added" if old is None else "was removed")
            elif isinstance(old, torch.nn.Module):
                self.match(place, new, old)
            else:
                self._match_tensor(place, new, old)

    def _match_tensor(self, path: str, x: Any, placeholder: Any) -> None:
        if not isinstance(x, Tensor) or x.shape != placeholder.shape:
            now = f"has shape {x.shape}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise _changed(path, f"had shape {tuple(placeholder.shape)}, and now {now}")
        first, source = self._sources.setdefault(id(placeholder), (path, x))
        if isinstance(x, Identified):
            if source is not x:
                raise _changed(path, f"is no longer tied to {first} (as after LoRA on one of them)")
            first, earlier = self._placeholders.setdefault(id(x), (path, placeholder))
            if earlier is not placeholder:
                raise _changed(path, f"is now tied to {first}")
        if id(placeholder) not in self.memo:
            real = values.copy_to_torch(x)
            if isinstance(placeholder, torch.nn.Parameter):
                real = torch.nn.Parameter(real, isinstance(x, Param) and not x.frozen)
            self.memo[id(placeholder)] = real


def _is_alike(own: Any, module: Any) -> bool:
    return own.module is module or own == type(own)(module, own.modes)


def _changed(path: str, how: str) -> ArgumentError:
    return ArgumentError(
        f"to_torch: {path} {how}, so the original module cannot hold this model. Make that change "
        "in PyTorch, before from_torch."
    )
