"""Other forms of an operator: the pure one of a mutating op, and PyTorch's decomposition."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


@functools.cache
def out_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if argument.is_out)


@functools.cache
def takes_dtype(op: Any) -> bool:
    return any(x.name == "dtype" and x.kwarg_only for x in op._schema.arguments)


@functools.cache
def takes_device(op: Any) -> bool:
    return any(x.name == "device" and x.kwarg_only for x in op._schema.arguments)


@functools.cache
def pure_form(op: Any) -> Any:
    """The op with the same arguments that returns what this one writes, if there is one."""
    name = op._opname
    if name.startswith("__i"):
        name = f"__{name[3:]}"
    elif not out_names(op):
        name = name.removesuffix("_")
    wanted = _signature(op)
    for candidate in (name, f"{name}_functional"):
        packet = getattr(getattr(torch.ops, op.namespace), candidate, None)
        for overload in packet.overloads() if packet else ():
            other = getattr(packet, overload)
            if not other._schema.is_mutable and _signature(other) == wanted:
                return other if len(other._schema.returns) == len(op._schema.returns) else None
    return None


def _signature(op: Any) -> list[str]:
    arguments = (x for x in op._schema.arguments if not x.is_out)
    return [str(x.type) for x in arguments if not (x.kwarg_only and x.name in _FACTORY_OPTIONS)]


@functools.cache
def decomposition(op: Any) -> Callable[..., Any] | None:
    """The op's own definition if it has one in other ops, or else that of PyTorch's compiler."""
    function: Callable[..., Any] | None
    if op.namespace == "prims":  # what the latter are written in
        function = getattr(op, "impl_aten", None)
    elif _COMPOSITE in op.py_kernels or (
        torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(_COMPOSITE)
    ):
        function = op.decompose
    else:
        function = decomposition_table.get(op)
    return function
