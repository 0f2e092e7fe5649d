"""The norms that treat each item of a batch on its own, and keep no running statistics."""

from __future__ import annotations

import math

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Composite, Shape
from singe.module import Module, Param
from singe.nn import arguments
from singe.nn.arguments import Sizes
from singe.nn.weights import along_channels, check_types
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.composite import composite
from singe.tensor.ops import arithmetic, conversion, creation, movement, norms, statistics, typeinfo
from singe.tensor.tape import taped, wrt

_EPSILON = {dtypes.float32: 2.0**-23, dtypes.float64: 2.0**-52}


@composite(Composite.STANDARDIZE)
def standardize(x: Tensor, axes: Shape, eps: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over these axes; and its mean and biased variance."""
    y, mean, variance, _ = _standardized(x, axes, eps)
    return y, mean, variance


def standardize_channels(
    x: Tensor, axes: Shape, eps: Operand, weight: Tensor | None, bias: Tensor | None, rank: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """`standardize`, then a weight and bias for the channels, which span axes 1 to `rank`."""
    shape = (*x.shape[1 : 1 + rank], *(1,) * (x.ndim - 1 - rank))
    weight, bias = (
        None if p is None else conversion.widen(p).reshape(shape) for p in (weight, bias)
    )
    if weight is None or not x.tracked:
        y, mean, variance = standardize(x, axes, eps)
        return _affine(y, weight, bias), mean, variance
    y, mean, variance, scale = _standardized(x, axes, eps)
    in_channel = tuple(axis for axis in axes if not 1 <= axis <= rank)
    across_channels = tuple(axis for axis in axes if 1 <= axis <= rank)
    count = math.prod(x.shape[axis] for axis in axes)

    # All three gradients come from the same two sums over each channel.
    def total(terms: Tensor) -> Tensor:
        return terms.sum(in_channel, keepdims=True)

    def rule(grad: Tensor, y: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        level, slope = (
            (weight * total(terms)).sum(across_channels, keepdims=True) / count
            for terms in (grad, grad * y)
        )
        return scale * (grad * weight - level - y * slope)

    result = _affine(y.detach(), weight.detach(), None if bias is None else bias.detach())
    edges = wrt(x, rule, y, scale, weight), wrt(weight, lambda grad, y: total(grad * y), y)
    return taped(result, *edges, None if bias is None else wrt(bias, total)), mean, variance


def _standardized(x: Tensor, axes: Shape, eps: Operand) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of `standardize`, and the factor by which it scales."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    variance = (centred * centred).mean(axes, keepdims=True)
    scale = 1 / (variance + eps).sqrt()

    # In closed form the backward pass takes one round of sums; composed, it would take two.
    def rule(grad: Tensor, y: Tensor, scale: Tensor) -> Tensor:
        slope = (grad * y).mean(axes, keepdims=True)
        return scale * (grad - grad.mean(axes, keepdims=True) - y * slope)

    y = centred.detach() * scale.detach()
    return taped(y, wrt(x, rule, y, scale)), mean.detach(), variance.detach(), scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = x if weight is None else x * weight
    return y if bias is None else y + bias


def check_parameters(name: str, input: Tensor, shape: Shape, **parameters: Tensor | None) -> None:
    """As in PyTorch, float32 parameters also serve an input in half precision."""
    for role, parameter in parameters.items():
        if parameter is None:
            continue
        checks.floats(name, parameter)
        if parameter.shape != shape:
            raise ShapeError(
                f"{name}: an input of shape {input.shape} needs a {role} of shape {shape}, "
                f"got {parameter.shape}."
            )
        if parameter.dtype is not dtypes.widened(input.dtype):
            check_types(name, input, parameter, role)


def scale_channels(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _affine(x, *(None if p is None else along_channels(p, x) for p in (weight, bias)))


def affine_parameters(
    shape: Shape, affine: bool, bias: bool, device: str | None, dtype: DType | None
) -> tuple[Param | None, Param | None]:
    """A weight of ones and a bias of zeros, as far as they are wanted."""
    if not affine:
        return None, None
    weight = Param(creation.ones(shape, dtype=dtype, device=device))
    return weight, Param(creation.zeros_like(weight)) if bias else None


@explain_keywords
def layer_norm(
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Operand = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 over the last axes, then weight and bias: [..., *normalized_shape]."""
    name = "layer_norm"
    axes = _last_axes(name, input, normalized_shape, weight=weight, bias=bias)
    eps = arguments.number(name, "eps", eps, 0)
    return _layer_norm(conversion.widen(input), weight, bias, axes, eps).astype(input.dtype)


@composite(Composite.LAYER_NORM)
def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, axes: Shape, eps: Operand
) -> Tensor:
    y, _, _ = standardize(x, axes, eps)
    return _affine(y, weight, bias)


@explain_keywords
def rms_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: Operand | None = None
) -> Tensor:
    """Mean square 1 over the last axes, then weight: [..., *normalized_shape].

    By default `eps` is the machine epsilon of float32, or of float64 for such an input.
    """
    name = "rms_norm"
    axes = _last_axes(name, input, normalized_shape, weight=weight)
    x = conversion.widen(input)
    eps = _EPSILON[x.dtype] if eps is None else arguments.number(name, "eps", eps, 0)
    y = x * (1 / ((x * x).mean(axes, keepdims=True) + eps).sqrt())
    return (y if weight is None else y * weight).astype(input.dtype)


@explain_keywords
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Operand = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 in each item's groups of channels: [batch, channels, *sizes]."""
    name = "group_norm"
    checks.floats(name, input)
    groups = checks.integer(name, "num_groups", num_groups, least=1)
    if input.ndim < 2 or input.shape[1] % groups:
        raise ShapeError(
            f"{name}: expected [batch, channels, ...] with channels that divide into {groups} "
            f"groups, got shape {input.shape}."
        )
    batch, channels, *sizes = input.shape
    check_parameters(name, input, (channels,), weight=weight, bias=bias)
    x = conversion.widen(input).reshape(batch, groups, channels // groups, *sizes)
    eps = arguments.number(name, "eps", eps, 0)
    y, _, _ = standardize_channels(x, tuple(range(2, x.ndim)), eps, weight, bias, rank=2)
    return y.reshape(input.shape).astype(input.dtype)


@explain_keywords
def normalize(input: Tensor, p: float = 2.0, axis: Sizes = 1, eps: Operand = 1e-12) -> Tensor:
    """The input divided by its p-norm along an axis, or by `eps` if that is greater."""
    name = "normalize"
    checks.floats(name, input)
    x = conversion.widen(input)
    order = checks.between(name, "p", arguments.static(name, "p", p), 0, math.inf)
    axes, floor = checks.axes(name, axis, x.ndim), arguments.number(name, "eps", eps, 0)
    if order:  # the norm itself may be out of range, though the result never is
        factor = norms.safe_factor(x, axes)
        x, floor = x * factor, floor * factor
    length = statistics.vector_norm(x, axis=axes, keepdims=True, ord=order)
    return (x / arithmetic.clip(length, min=floor)).astype(input.dtype)


@explain_keywords
def cosine_similarity(x1: Tensor, x2: Tensor, axis: int = 1, eps: Operand = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along an axis, after broadcasting."""
    name = "cosine_similarity"
    checks.floats(name, x1)
    checks.floats(name, x2)
    shape = checks.broadcast(name, x1.shape, x2.shape)
    axis = checks.axis(name, axis, len(shape))
    first, second = (
        normalize(movement.broadcast_to(conversion.widen(x), shape), 2, axis, eps) for x in (x1, x2)
    )
    return (first * second).sum(axis).astype(typeinfo.result_type(x1, x2))


def _last_axes(name: str, input: Tensor, sizes: Sizes, **parameters: Tensor | None) -> Shape:
    checks.floats(name, input)
    shape = _normalized_shape(name, sizes)
    if input.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name}: an input of shape {input.shape} doesn't end in {shape}.")
    check_parameters(name, input, shape, **parameters)
    return tuple(range(input.ndim - len(shape), input.ndim))


def _normalized_shape(name: str, sizes: Sizes) -> Shape:
    shape = checks.sizes(name, sizes)
    if not shape:
        raise ArgumentError(f"{name}: normalized_shape needs at least one size.")
    return shape


class LayerNorm(Module):
    """`layer_norm` with a learned weight and bias: [..., *normalized_shape] -> the same."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape = _normalized_shape("LayerNorm", normalized_shape)
        self.eps = checks.between("LayerNorm", "eps", eps, 0, math.inf)
        self.weight, self.bias = affine_parameters(
            self.normalized_shape, elementwise_affine, bias, device, dtype
        )

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`rms_norm` with a learned weight: [..., *normalized_shape] -> the same."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape = _normalized_shape("RMSNorm", normalized_shape)
        self.eps = None if eps is None else checks.between("RMSNorm", "eps", eps, 0, math.inf)
        self.weight, _ = affine_parameters(
            self.normalized_shape, elementwise_affine, False, device, dtype
        )

    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """`group_norm` with a weight and bias per channel: [batch, num_channels, ...] -> the same."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        name = "GroupNorm"
        self.num_groups = checks.integer(name, "num_groups", num_groups, least=1)
        self.num_channels = checks.integer(name, "num_channels", num_channels, least=1)
        if num_channels % num_groups:
            raise ArgumentError(
                f"{name}: {num_channels} channels don't divide into {num_groups} groups."
            )
        self.eps = checks.between(name, "eps", eps, 0, math.inf)
        self.weight, self.bias = affine_parameters((num_channels,), affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        checks.tensors("GroupNorm", input)
        if input.shape[1:2] != (self.num_channels,):
            raise ShapeError(
                f"GroupNorm: expected [batch, {self.num_channels}, ...], got shape {input.shape}."
            )
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
