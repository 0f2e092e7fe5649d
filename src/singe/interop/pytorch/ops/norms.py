"""Normalization."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from singe import nn
from singe.core.ops import Shape
from singe.graph.free_sizes import same
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.arguments import floats
from singe.interop.pytorch.ops.table import op, rewrite
from singe.interop.pytorch.proxy import on_proxies
from singe.nn.norms.per_item import check_parameters, standardize_channels
from singe.tensor.base import Tensor
from singe.tensor.ops.conversion import widen

Optional = Tensor | None


def _checked(eps: float) -> float:
    if eps < 0:
        raise UnsupportedError("a negative eps")
    return eps


@op("layer_norm")
def layer_norm(
    x: Tensor,
    shape: Shape,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return nn.layer_norm(x, shape, weight, bias, _checked(eps))


@op("group_norm")
def group_norm(
    x: Tensor,
    groups: int,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    return nn.group_norm(x, groups, weight, bias, _checked(eps))


@op("rms_norm")
def rms_norm(x: Tensor, shape: Shape, weight: Optional = None, eps: float | None = None) -> Tensor:
    return nn.rms_norm(x, shape, weight, eps and _checked(eps))


@op("batch_norm")
def with_running_statistics(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return nn.batch_norm(x, mean, variance, weight, bias, eps=eps) if x.ndim > 1 or x.size else x


def _running_norm(
    pooled: bool,
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: Any,
    eps: float,
    cudnn_enabled: bool = True,
) -> Any:
    """`pooled` takes the statistics across the batch."""
    if not training:
        if pooled:
            return NotImplemented
        return torch.batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False)
    if not x.numel():
        return x.clone()
    y, *own = _measured(x, weight, bias, mean, variance, eps, pooled)
    with torch.no_grad():
        for running, new in zip((mean, variance), own, strict=True):
            if running is not None:
                running.lerp_(new.to(running.dtype), momentum)
    return y


rewrite("batch_norm")(functools.partial(_running_norm, True))
rewrite("instance_norm")(functools.partial(_running_norm, False))


@on_proxies
def _measured(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    eps: float,
    pooled: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and the unbiased variance."""
    name = "batch_norm" if pooled else "instance_norm"
    running = {"running_mean": running_mean, "running_var": running_var}
    check_parameters(name, floats(x), x.shape[1:2], weight=weight, bias=bias, **running)
    axes = (0, *range(2, x.ndim)) if pooled else tuple(range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    y, mean, variance = standardize_channels(widen(x), axes, eps, weight, bias)
    if not pooled:
        mean, variance = mean.mean(0), variance.mean(0)
    correction = math.nan if same(count, 1) else count / (count - 1)
    return y.astype(x.dtype), mean.reshape(-1), variance.reshape(-1) * correction
