"""Error messages that suggest singe's equivalent of a PyTorch attribute or function."""

from __future__ import annotations

import opcode
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, NoReturn

from singe.core.errors import ImmutableError, SingeError

_LOAD_METHOD = opcode.opmap["LOAD_METHOD" if sys.version_info < (3, 12) else "LOAD_ATTR"]
_TYPES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
    "bool": "bool",
}
_FOR_BOTH = {
    "clamp": "singe.clip(x, min, max)",
    "chunk": "singe.split(x, count, axis=...)",
    "cumprod": "singe.cumulative_prod(x, axis=...)",
    "cumsum": "singe.cumulative_sum(x, axis=...)",
    "index_select": "singe.take(x, indices, axis=...)",
    "log_softmax": "singe.nn.log_softmax(x, axis=...)",
    "norm": "singe.vector_norm(x)",
    "numel": "x.size",
    "permute": "singe.permute_dims(x, axes)",
    "relu": "singe.nn.relu(x)",
    "repeat_interleave": "singe.repeat(x, repeats, axis=...)",
    "softmax": "singe.nn.softmax(x, axis=...)",
    "transpose": "singe.swapaxes(x, axis1, axis2), x.mT, or singe.permute_dims(x, axes)",
    "unbind": "singe.unstack(x, axis=...)",
    "unique": "singe.unique_values(x)",
    "unsqueeze": "singe.expand_dims(x, axis), or x[:, None]",
    **dict.fromkeys(["bmm", "dot", "mm"], "a @ b"),
}
_FOR_TENSORS = {
    **_FOR_BOTH,
    **{name: f"x.astype(singe.{dtype})" for name, dtype in _TYPES.items()},
    **dict.fromkeys(["clone", "contiguous", "copy"], "x itself: tensors never change"),
    **dict.fromkeys(["expand", "expand_as"], "singe.broadcast_to(x, shape)"),
    **dict.fromkeys(["grad", "retain_grad"], "grads = loss.backward(), and then grads[x]"),
    **dict.fromkeys(["type", "type_as"], "x.astype(dtype)"),
    **dict.fromkeys(["view", "view_as"], "x.reshape(shape)"),
    "cpu": 'x.to("cpu")',
    "cuda": 'x.to("cuda")',
    "data": "x.detach()",
    "dim": "x.ndim",
    "masked_fill": "singe.where(mask, value, x)",
    "repeat": "singe.tile(x, counts) for PyTorch's repeat, or singe.repeat for NumPy's",
    "requires_grad": "x = x.require_grad() to track it, and x.tracked to ask",
    "requires_grad_": "x = x.require_grad()",
    "scatter": "x.at[index].set(values)",
    "t": "x.T",
}
_FOR_THE_PACKAGE = {
    **_FOR_BOTH,
    **{name: f"singe.{dtype}" for name, dtype in _TYPES.items()},
    **dict.fromkeys(["array", "as_tensor", "from_numpy"], "singe.tensor(values)"),
    **dict.fromkeys(["cat", "concatenate"], "singe.concat(tensors, axis=...)"),
    **dict.fromkeys(["inference_mode", "no_grad"], "model.valid(), or x.detach()"),
    "compile": "singe.jit",
    "manual_seed": "singe.seed(n)",
    "multinomial": "singe.random.categorical(logits=...)",
    "rand": "singe.random.uniform(shape)",
    "randint": "singe.random.randint(shape, low, high)",
    "randn": "singe.random.normal(shape)",
    "randperm": "singe.random.permutation(n)",
}


class PyTorchHintError(SingeError, AttributeError):
    """A name from another library, which singe spells differently."""


def missing_attribute(owner: str, name: str) -> AttributeError:
    """The error for an attribute that tensors lack."""
    absent = f"{owner!r} object has no attribute {name!r}"
    functions = vars(sys.modules["singe"])
    if name in _FOR_TENSORS:
        return PyTorchHintError(f"{absent}. Use {_FOR_TENSORS[name]}.")
    if name.endswith("_") and not name.startswith("_"):
        return ImmutableError(
            f"{absent}: tensors cannot be changed in place. Keep a new one, as in x = x + y "
            "or x = x.at[index].set(values)."
        )
    if getattr(functions.get(name), "__module__", "").startswith("singe.tensor."):
        return PyTorchHintError(f"{absent}. Use the function singe.{name}.")
    return AttributeError(absent)


def missing_function(name: str) -> AttributeError:
    """The error for a name that the package lacks."""
    return missing_in("singe", name, _FOR_THE_PACKAGE)


def missing_in(module: str, name: str, spellings: Mapping[str, str]) -> AttributeError:
    """The error for a name that a module lacks, with our spelling if there is one."""
    absent = f"module {module!r} has no attribute {name!r}"
    if name in spellings:
        return PyTorchHintError(f"{absent}. Use {spellings[name]}.")
    return AttributeError(absent)


def unassignable(name: str) -> property:
    """A property that gives the hint on assignment too, which `__getattr__` would not see."""

    def refuse(x: object, *_value: Any) -> NoReturn:
        raise missing_attribute(type(x).__name__, name)

    return property(refuse, refuse)


def is_calling(frame: FrameType) -> bool:
    """Whether the frame is fetching an attribute in order to call it, as in `x.size()`.

    Inspecting the caller lets `size` return a plain int instead of a callable int subclass.
    """
    code, position = frame.f_code.co_code, frame.f_lasti
    return code[position] == _LOAD_METHOD and (
        sys.version_info < (3, 12) or bool(code[position + 1] & 1)
    )
