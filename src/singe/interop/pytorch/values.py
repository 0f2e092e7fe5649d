"""Element types and values, between the two libraries."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.interop.pytorch.errors import UnsupportedError
from singe.tensor.base import Tensor, adopt

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_DTYPES: dict[Any, DType] = {
    getattr(torch, name): getattr(dtypes, "bool_" if name == "bool" else name)
    for name in _NAMES.split()
}


def singe_dtype(dtype: Any) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the element type {dtype}")
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def shared_array(x: Any) -> Array:
    """A PyTorch tensor's values, in its own memory if that is the CPU's."""
    dtype = singe_dtype(x.dtype)
    if x.layout is not torch.strided:
        raise UnsupportedError(f"a tensor with the layout {x.layout}")
    if x.is_meta:
        raise UnsupportedError("a tensor on the meta device, which has no values")
    bits = x.detach().view(torch.int16) if dtype is dtypes.bfloat16 else x
    array: Array = bits.numpy(force=True).view(dtype.numpy)
    return array


def shared_tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def copy_from_torch(x: Any, device: str | None = None) -> Tensor:
    return adopt(np.array(shared_array(x), order="C"), device)


def copy_to_torch(x: Tensor) -> Any:
    return shared_tensor(x.numpy())
