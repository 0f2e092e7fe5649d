"""`from_torch`: a PyTorch module's tree as singe modules, each with a template of its code."""

from __future__ import annotations

from typing import Any

import torch

from singe.core import tree
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.interop.pytorch import closures, values
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.modules import ImportedLinear, joined
from singe.interop.pytorch.template import Template
from singe.module import Module, Param, State
from singe.module.modes import Mode
from singe.module.tensors import Constant
from singe.tensor.base import Tensor

Modes = dict[int, Any]


def imported(module: Any) -> Module:
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(
            f"from_torch: expected a torch.nn.Module, got {type(module).__name__}."
        )
    module = getattr(module, "_orig_mod", module)  # from torch.compile
    memo: dict[int, Any] = {}
    tensors: dict[int, Tensor] = {}
    for path, part in module.named_modules():
        _check(path or "the module", part)
        for name, x in (part._parameters | part._buffers).items():
            if x is not None and id(x) not in memo:
                held = _held(
                    tree.child_path(path, name), x, part._non_persistent_buffers_set & {name}
                )
                placeholder = memo[id(x)] = _placeholder(x)
                tensors[id(placeholder)] = held
    for part in module.modules():
        for x in vars(part).values():
            # The old weight_norm leaves such a result, and computes it again at each call.
            if isinstance(x, torch.Tensor) and not x.is_leaf:
                memo[id(x)] = x.detach().to("meta")
    try:
        template = closures.deep_copy(module, memo)
    except Exception as error:
        raise ArgumentError(f"from_torch: the module cannot be copied: {error}") from error
    modes, frozen = _after_switching(template)
    for key in frozen:
        if isinstance(x := tensors[key], Param):
            tensors[key] = x._set(training=True, frozen=True)
    return _converted(template, tensors, modes)


def _after_switching(template: Any) -> tuple[Modes, set[int]]:
    """Run any overrides of `train`, for each part's modes and the placeholders that it freezes."""
    if all(type(part).train is torch.nn.Module.train for part in template.modules()):
        return {}, set()
    memo: dict[int, Any] = {id(x): _read_only(x) for x in template.parameters()}
    scratch, parts = closures.deep_copy(template, memo), list(template.modules())
    flags = []
    for training in (False, True):
        try:
            scratch.train(training)
        except Exception as error:
            raise UnsupportedError(
                f"from_torch: an override of train may only set modes and requires_grad: {error}"
            ) from error
        flags.append([bool(memo[id(part)].training) for part in parts])
    frozen = {id(x) for x in template.parameters() if not memo[id(x)].requires_grad}
    return dict(zip(map(id, parts), zip(*flags, strict=True), strict=True)), frozen


def _read_only(like: Any) -> Any:
    zeros = torch.zeros((), dtype=like.dtype).expand(like.shape)
    return torch.nn.Parameter(zeros, like.requires_grad)


def _check(path: str, part: Any) -> None:
    if isinstance(part, torch.jit.ScriptModule):
        raise UnsupportedError(f"from_torch: {path} is TorchScript. Import the module's source.")
    if part._backward_hooks or part._backward_pre_hooks:
        raise UnsupportedError(f"from_torch: {path} has a backward hook, which would never run.")
    if any(map(torch.nn.parameter.is_lazy, (part._parameters | part._buffers).values())):
        raise ArgumentError(f"from_torch: {path} is lazy. Call the module once, to give it sizes.")


def _held(path: str, x: Any, is_unsaved: object) -> Tensor:
    if x._backward_hooks:
        raise UnsupportedError(f"from_torch: {path} has a gradient hook, which would never run.")
    try:
        copied = values.copy_from_torch(x)
    except UnsupportedError as error:
        raise UnsupportedError(f"from_torch: for {path}, singe would need {error}.") from None
    if isinstance(x, torch.nn.Parameter) and copied.dtype.is_float:
        return Param(copied)._set(training=True, frozen=not x.requires_grad)
    return Constant(copied) if is_unsaved else State(copied)


def _placeholder(x: Any) -> Any:
    empty = torch.empty(x.shape, dtype=x.dtype, device="meta")
    return (
        torch.nn.Parameter(empty, x.requires_grad) if isinstance(x, torch.nn.Parameter) else empty
    )


def _converted(module: Any, tensors: dict[int, Tensor], modes: Modes) -> Module:
    children: dict[str, Any] = {"_torch": Template(module, modes.get(id(module), (False, True)))}
    for name, x in (module._parameters | module._buffers).items():
        children[name] = None if x is None else tensors[id(x)]
    for name, child in module._modules.items():
        children[name] = None if child is None else _converted(child, tensors, modes)
    # As in PyTorch, eval mode does not stop gradients.
    mode = Mode(forced=None if module.training else False)
    if _is_ordinary_linear(module):
        sizes = {"in_features": module.in_features, "out_features": module.out_features}
        return ImportedLinear._join(mode, sizes | children)
    return joined(mode, children)


def _is_ordinary_linear(module: Any) -> bool:
    return (
        type(module).forward is torch.nn.Linear.forward
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._modules or module._buffers)
        and module._parameters.keys() == {"weight", "bias"}
    )
