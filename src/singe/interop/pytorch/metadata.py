"""What PyTorch says of an op without computing it: whether the arguments are valid, and each
result's type, shape and strides. Its kernels for the meta device answer, at the present sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from singe.interop.pytorch import sizes, variants
from singe.interop.pytorch.proxy import Proxy


class Inferred(NamedTuple):
    results: Any
    """Meta tensors, nested as the op's results are."""
    is_view: bool
    """Whether they share memory with the first argument."""


class _TensorKey(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: Any
    capacity: int


class _NumberKey(NamedTuple):
    """With its type, since 1, 1.0 and True are equal."""

    type: type
    value: Any


def map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments and results nest only in lists and tuples."""
    if type(value) in (list, tuple, torch.Size) or isinstance(value, list):
        return tuple([map_arguments(change, item) for item in value])
    return change(value)


def infer(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inferred:
    keys = map_arguments(_key, (args, tuple(kwargs.values())))
    return _inferred(
        op, keys[0], tuple(zip(kwargs, keys[1], strict=True)), torch.get_default_dtype()
    )


def guess(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The results of an op that singe lacks. One that has no meta kernel is run on ones."""

    def real(value: Any) -> Any:
        key = _key(value)
        return torch.ones(key.shape, dtype=key.dtype) if type(key) is _TensorKey else _argument(key)

    try:
        return infer(op, args, kwargs).results
    except RuntimeError:
        options = {name: map_arguments(real, value) for name, value in kwargs.items()}
        results = op(*as_lists(map_arguments(real, args)), **options)
        return map_arguments(lambda y: y.to("meta") if torch.is_tensor(y) else y, results)


def _key(value: Any) -> Any:
    if isinstance(value, Proxy):
        meta = value.cell.meta
        capacity = meta.untyped_storage().nbytes() // meta.itemsize
        return _TensorKey(meta.shape, meta.stride(), meta.storage_offset(), meta.dtype, capacity)
    if isinstance(value, sizes.SYMBOLS):
        value = sizes.present(sizes.number(value))
    return _NumberKey(type(value), value) if isinstance(value, int | float) else value


def _argument(key: Any) -> Any:
    if type(key) is _TensorKey:
        memory = torch.empty(key.capacity, dtype=key.dtype, device="meta")
        return memory.as_strided(key.shape, key.strides, key.offset)
    return key.value if type(key) is _NumberKey else key


@functools.lru_cache(maxsize=8192)
def _inferred(op: Any, keys: Any, named: Any, _default_dtype: Any) -> Inferred:
    args = as_lists(map_arguments(_argument, keys))
    kwargs = {name: as_lists(map_arguments(_argument, key)) for name, key in named}
    if variants.takes_device(op):
        kwargs["device"] = "meta"
    kwargs.pop("pin_memory", None)
    results = op(*args, **kwargs)
    first = results[0] if isinstance(results, list | tuple) and results else results
    is_view = bool(args) and all(map(torch.is_tensor, (first, args[0])))
    return Inferred(results, is_view and torch._C._is_alias_of(first, args[0]))


def as_lists(value: Any) -> Any:
    return list(map(as_lists, value)) if type(value) is tuple else value
