"""`Module.with_params`: checks the given tensors, and substitutes them for parameters."""

from __future__ import annotations

from collections.abc import Mapping

from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    DTypeError,
    ShapeError,
)
from singe.module import patterns
from singe.module.tensors import Param
from singe.module.traversal import M, members, rewrite
from singe.tensor import checks
from singe.tensor.base import Tensor


def with_params(module: M, given: Mapping[str, Tensor]) -> M:
    if not isinstance(given, Mapping) or not all(isinstance(path, str) for path in given):
        raise ArgumentTypeError(
            "with_params: expected a dict from paths to tensors, with keys like those of "
            f"model.parameters(), got {given!r:.80}."
        )
    everything = dict(members(module))
    chosen: dict[int, tuple[str, Tensor]] = {}
    for path, values in given.items():
        param = _parameter_at(path, everything)
        _check_fit(path, param, values)
        first, earlier = chosen.setdefault(id(param), (path, values))
        if earlier is not values:
            raise ArgumentError(
                f"with_params: {first} and {path} are one tied parameter, but were given two "
                "different tensors. Give one of the paths, and the other follows."
            )

    def substitute(_path: str, x: Tensor, _mode: object) -> Tensor:
        values = chosen[id(x)][1] if id(x) in chosen else x
        return x._computed_as(values) if isinstance(x, Param) and values is not x else x

    return rewrite(module, substitute)


def _parameter_at(path: str, everything: Mapping[str, object]) -> Param:
    found = everything.get(path)
    if isinstance(found, Param):
        return found
    if isinstance(found, Tensor):
        raise ArgumentError(
            f"with_params: {path} is no parameter. Give it other values with model.replace(...)."
        )
    paths = [name for name, x in everything.items() if isinstance(x, Param)]
    hint = patterns.nearest(path, paths) if paths else "The model has none."
    raise ArgumentError(f"with_params: there is no parameter at {path!r}. {hint}")


def _check_fit(path: str, param: Param, values: Tensor) -> None:
    checks.tensors(f"with_params, at {path}", values)
    if values.shape != param.shape:
        raise ShapeError(
            f"with_params: {path} has shape {param.shape}, but was given {values.shape}."
        )
    if values.dtype is not param.dtype:
        raise DTypeError(
            f"with_params: {path} is {param.dtype}, but was given {values.dtype}. "
            "Convert the tensor or the model with .astype(...)."
        )
    if values.device != param.device:
        raise DeviceError(
            f"with_params: {path} is on {param.device!r}, but was given a tensor on "
            f"{values.device!r}. Move it with .to({param.device!r})."
        )
