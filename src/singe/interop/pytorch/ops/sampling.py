"""Operators that draw random numbers, which come from singe's stream."""

from __future__ import annotations

import math
from typing import Any

import torch

from singe import nn
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.core.ops import Shape
from singe.distributions import samplers, tails
from singe.interop.pytorch.ops.arguments import require
from singe.interop.pytorch.ops.table import aten, op, rewrite
from singe.nn.dropout import dropout
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation, logic, movement, sorting, typeinfo
from singe.tensor.ops.conversion import widen
from singe.tensor.random import sampling
from singe.tensor.tape import taped, wrt


@op("rand.default")
def rand(size: Shape, *, dtype: DType) -> Tensor:
    return sampling.uniform(size, dtype=dtype)


@rewrite("rand.default")
def marked_rand(size: Any, **options: Any) -> Any:
    x = torch.rand_like(torch.empty(size, **options))
    x.is_never_negative = True
    return x


@op("rand_like")
def rand_like(x: Tensor, *, dtype: DType) -> Tensor:
    return rand(x.shape, dtype=dtype)


@op("randn")
def randn(size: Shape, *, dtype: DType) -> Tensor:
    return sampling.normal(size, dtype=dtype)


@op("randn_like")
def randn_like(x: Tensor, *, dtype: DType) -> Tensor:
    return randn(x.shape, dtype=dtype)


@op("randint")
def randint(*args: Any, dtype: DType) -> Tensor:
    *low, high, size = args
    return sampling.randint(size, low[0] if low else 0, high)


@op("randint_like")
def randint_like(x: Tensor, *bounds: Any, dtype: DType) -> Tensor:
    whole = (n.astype(dtypes.int64) if isinstance(n, Tensor) else n for n in bounds)
    return randint(*whole, x.shape, dtype=dtype)


@op("random", infers=None)
def random(x: Tensor, *bounds: int | None) -> Tensor:
    """With no upper bound, any whole number up to the last that the type can count to."""
    if x.dtype.is_float:
        top = int(2 / typeinfo.finfo(x.dtype).eps)
    else:
        top = 1 if x.dtype is dtypes.bool_ else int(x.dtype.limits[1])
    low, high = (0, None, *bounds)[-2:] if len(bounds) != 1 else (0, *bounds)
    if high is not None and high > top + 1 and not x.dtype.is_float:
        raise ArgumentError(f"random_: {high - 1} is out of range for {x.dtype}.")
    return sampling.randint(x.shape, low or 0, top + 1 if high is None else high).astype(x.dtype)


@op("randperm")
def randperm(n: int, *, dtype: DType) -> Tensor:
    return sampling.permutation(n)


@op("uniform")
def uniform(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return sampling.uniform(x.shape, low, high, dtype=x.dtype)


@op("normal_functional")
def normal_like(x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return sampling.normal(x.shape, mean, std, dtype=x.dtype)


@op("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Operand, std: Operand = 1.0) -> Tensor:
    """Unlike `mean + std * randn()`, it has gradients of zero."""
    given = [x for x in (mean, std) if isinstance(x, Tensor)]
    if isinstance(std, Tensor):
        require(std >= 0, ArgumentError("normal: std must be at least 0."))
    shape = checks.broadcast("normal", given[0].shape, given[-1].shape)
    y = sampling.normal(shape, mean, std, dtype=typeinfo.result_type(*given))
    return taped(y.detach(), *(wrt(x, creation.zeros_like) for x in given))


@op("exponential")
def exponential(x: Tensor, rate: float = 1) -> Tensor:
    """Never 0, since the Gumbel trick takes its logarithm."""
    least = typeinfo.finfo(x.dtype).smallest_normal if x.dtype.is_half else 0
    return (-samplers.open_unit(x).log() / rate).clip(least)


@op("geometric")
def geometric(x: Tensor, p: float) -> Tensor:
    return (samplers.open_unit(x).log() / math.log1p(-p)).ceil()


@op("bernoulli")
def bernoulli(x: Tensor, p: Operand | None = None) -> Tensor:
    chance = x if p is None else p
    if isinstance(chance, Tensor):
        chance = chance.detach()
        require((chance >= 0) & (chance <= 1), ArgumentError("bernoulli: p must be from 0 to 1."))
    return sampling.bernoulli(x.shape, chance)


@rewrite("bernoulli_.float")
def bernoulli_in_place(x: Any, p: float = 0.5) -> Any:
    return x.copy_(aten.bernoulli.p(x, p))


@op("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    if not weights.dtype.is_float:
        raise DTypeError(f"multinomial: the weights must be floats, got {weights.dtype}.")
    if count < 1 or not (replacement or count <= weights.shape[-1]):
        raise ShapeError(f"multinomial: cannot draw {count} from weights of shape {weights.shape}.")
    weights = widen(weights.detach())
    require(
        (logic.isfinite(weights) & (weights >= 0)).all(-1) & (weights > 0).any(-1),
        ArgumentError("multinomial: the weights must be finite, at least 0, and not all 0."),
    )
    logits = weights.log()
    if replacement or count == 1:
        shape = (*weights.shape[:-1], count, weights.shape[-1])
        return sampling.categorical(logits=movement.broadcast_to(logits[..., None, :], shape))
    noise = (-samplers.open_unit(logits).log()).log().astype(logits.dtype)
    return sorting.topk(logits - noise, count)[1]  # the Gumbel trick


@op("_standard_gamma", infers=None)
def gamma(shape: Tensor) -> Tensor:
    return samplers.gamma(shape, creation.ones_like(shape))


@op("_sample_dirichlet", infers=None)
def dirichlet(concentration: Tensor) -> Tensor:
    shares = nn.softmax(samplers.log_gamma(concentration), -1)
    return samplers.inside(shares, concentration.dtype, below_one=True)


@op("_dirichlet_grad", infers=None)
def dirichlet_gradient(draws: Tensor, concentration: Tensor, total: Tensor) -> Tensor:
    """Each share follows a beta distribution. This is its derivative, divided by 1 - x."""
    x, a, whole = (x.astype(dtypes.float64) for x in (draws, concentration, total))
    return (x * tails.logit_beta_drift(a, whole - a, x.log() - (-x).log1p())).astype(draws.dtype)


@op("poisson")
def poisson(rate: Tensor) -> Tensor:
    require(rate >= 0, ArgumentError("poisson: the rate must be at least 0."))
    return taped(samplers.poisson(rate).astype(rate.dtype), wrt(rate, creation.zeros_like))


@rewrite("dropout")
def dropout_or_same(x: Any, p: float, train: bool) -> Any:
    checks.between("dropout", "p", p, 0, 1)
    return NotImplemented if train and p else x


@rewrite("dropout_")
def dropout_in_place(x: Any, p: float, train: bool) -> Any:
    return x.copy_(torch.dropout(x, p, train)) if train and p else x


op("dropout")(dropout)


@op("native_dropout")
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    factor = dropout(creation.ones_like(x), p, train is not False)
    return logic.where(factor > 0, x * factor, 0), factor > 0


@rewrite("rrelu_with_noise.default")
def randomized_relu(
    x: Any, noise: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Any:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2)
    return x * noise.copy_(torch.where(x <= 0, aten.uniform(x, lower, upper), 1))


@rewrite("rrelu_with_noise_")
def randomized_relu_in_place(x: Any, *args: Any) -> Any:
    return x.copy_(randomized_relu(x, *args))
