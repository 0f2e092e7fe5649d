"""Operators that draw random numbers, which come from singe's stream."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch

from singe import nn
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.core.ops import Shape
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.arguments import require
from singe.interop.pytorch.ops.special import lgamma
from singe.interop.pytorch.ops.table import aten, op, rewrite
from singe.nn.dropout import dropout
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import along_axis, creation, cumulative, logic, movement, sorting, typeinfo
from singe.tensor.ops.conversion import widen
from singe.tensor.random import sampling
from singe.tensor.tape import taped, wrt

_ROUNDS = 24
"""Of rejection sampling. All of them fail with a chance under 1e-14."""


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


def _open_unit(shape: Shape) -> Tensor:
    """Uniform, and never 0 or 1."""
    return sampling.uniform(shape, dtype=dtypes.float64).clip(2.0**-54)


@op("exponential")
def exponential(x: Tensor, rate: float = 1) -> Tensor:
    """Never 0, since the Gumbel trick takes its logarithm."""
    least = typeinfo.finfo(x.dtype).smallest_normal if x.dtype.is_half else 0
    return (-_open_unit(x.shape).log() / rate).clip(least)


@op("geometric")
def geometric(x: Tensor, p: float) -> Tensor:
    return (_open_unit(x.shape).log() / math.log1p(-p)).ceil()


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
    noise = (-_open_unit(logits.shape).log()).log().astype(logits.dtype)
    return sorting.topk(logits - noise, count)[1]  # the Gumbel trick


def _first_accepted(proposals: Tensor, accepted: Tensor) -> Tensor:
    return along_axis.gather(proposals, accepted.astype(dtypes.uint8).argmax(0)[None], 0)[0]


def _log_gamma_draws(shape: Tensor) -> Tensor:
    """Marsaglia and Tsang's method. A shape under 1 is raised by 1, and the draw scaled down."""
    a = shape.detach().astype(dtypes.float64)
    d = logic.where(a < 1, a + 1, a) - 1 / 3
    rounds = (_ROUNDS // 2, *a.shape)  # each accepts 95%
    z = sampling.normal(rounds, dtype=dtypes.float64)
    log_v = 3 * (z / (9 * d).sqrt()).log1p()
    accepted = _open_unit(rounds).log() < z * z / 2 + d * (log_v - log_v.expm1())
    y = d.log() + _first_accepted(log_v, accepted)
    return y + logic.where(a < 1, _open_unit(a.shape).log() / a, 0)


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise UnsupportedError("from_torch: singe has no gradient for draws from a gamma distribution.")


@op("_standard_gamma", infers=None)
def gamma(shape: Tensor) -> Tensor:
    y = _log_gamma_draws(shape).exp().clip(typeinfo.finfo(shape.dtype).smallest_normal)
    return taped(y.astype(shape.dtype), wrt(shape, _refuse_gradient))


@op("_sample_dirichlet", infers=None)
def dirichlet(concentration: Tensor) -> Tensor:
    info, y = typeinfo.finfo(concentration.dtype), nn.softmax(_log_gamma_draws(concentration), -1)
    return y.clip(info.smallest_normal, 1 - info.eps / 2).astype(concentration.dtype)


@op("poisson")
def poisson(rate: Tensor) -> Tensor:
    """By inversion under a rate of 10, and from there by Hörmann's transformed rejection."""
    mean = rate.detach().astype(dtypes.float64)
    require(mean >= 0, ArgumentError("poisson: the rate must be at least 0."))
    counts = creation.positions((49, *[1] * mean.ndim), mean.device).astype(dtypes.float64)
    chances = cumulative.cumulative_prod(
        logic.where(counts == 0, (-mean).exp(), mean / counts.clip(1)), axis=0
    )
    small = (cumulative.cumulative_sum(chances, axis=0) < _open_unit(mean.shape)).sum(0)

    u, v = _open_unit((_ROUNDS, *mean.shape)) - 0.5, _open_unit((_ROUNDS, *mean.shape))
    b, edge = 0.931 + 2.53 * mean.sqrt(), 0.5 - abs(u)
    a = 0.02483 * b - 0.059
    k = ((2 * a / edge + b) * u + mean + 0.43).floor()
    height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    accepted = (k >= 0) & (height.log() <= k * mean.log() - mean - lgamma(k + 1))
    y = logic.where(mean < 10, small.astype(dtypes.float64), _first_accepted(k, accepted))
    return taped(y.astype(rate.dtype), wrt(rate, creation.zeros_like))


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
