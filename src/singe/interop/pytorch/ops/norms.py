"""Normalization."""

from __future__ import annotations

import math
from typing import Any

import torch

from singe import nn
from singe.core.ops import Shape
from singe.interop.pytorch.ops.table import op, rewrite
from singe.interop.pytorch.proxy import on_proxies
from singe.nn.norms.per_item import scale_channels, standardize
from singe.tensor.base import Tensor
from singe.tensor.ops.conversion import widen

Optional = Tensor | None


@op("layer_norm")
def layer_norm(
    x: Tensor,
    shape: Shape,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return nn.layer_norm(x, shape, weight, bias, eps)


@op("group_norm")
def group_norm(
    x: Tensor,
    groups: int,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    return nn.group_norm(x, groups, weight, bias, eps)


op("rms_norm")(nn.rms_norm)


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
    return nn.batch_norm(x, mean, variance, weight, bias, eps=eps)


@rewrite("batch_norm")
def batch_norm(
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
    if not training:
        return NotImplemented
    y, own_mean, own_variance = _with_batch_statistics(x, weight, bias, eps)
    with torch.no_grad():
        for running, own in ((mean, own_mean), (variance, own_variance)):
            if running is not None:
                running.lerp_(own.to(running.dtype), momentum)
    return y


@on_proxies
def _with_batch_statistics(
    x: Tensor, weight: Optional, bias: Optional, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and the unbiased variance."""
    count = math.prod([x.shape[0], *x.shape[2:]])
    y, mean, variance = standardize(widen(x), (0, *range(2, x.ndim)), eps)
    y = scale_channels(y, weight, bias).astype(x.dtype)
    return y, mean.reshape(-1), variance.reshape(-1) * (count / (count - 1))
