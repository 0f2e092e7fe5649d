"""The Kullback-Leibler divergence, by a table of formulas for pairs of classes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from singe.core.errors import ArgumentTypeError, ShapeError
from singe.distributions.base import Distribution
from singe.distributions.choices import Bernoulli, Categorical
from singe.distributions.continuous import Beta, Gamma, Normal, Uniform
from singe.distributions.counts import Poisson
from singe.distributions.derived import Independent, TransformedDistribution, require_distributions
from singe.distributions.factors import solve_lower
from singe.distributions.formulas import HALF_LOG_TAU, times_log
from singe.distributions.multivariate_normal import MultivariateNormal
from singe.distributions.transform_base import tensor_pairs
from singe.distributions.values import UndefinedError, in_float32, in_float64, sum_last
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, logic
from singe.tensor.special.gamma import digamma_rise, log_beta, positive_log_gamma

__all__ = ["kl_divergence", "register_kl"]

F = TypeVar("F", bound=Callable[[Any, Any], Tensor])

_FORMULAS: dict[tuple[type, ...], Callable[[Any, Any], Tensor]] = {}
_lgamma, _digamma = positive_log_gamma(0), positive_log_gamma(1)


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of log p(x) - log q(x) under p. The batch shapes broadcast.

    A pair of classes without a formula raises `NotImplementedError`.
    """
    require_distributions("kl_divergence", p, q)
    pairs = itertools.product(type(p).__mro__, type(q).__mro__)
    formula = next((_FORMULAS[pair] for pair in pairs if pair in _FORMULAS), None)
    if formula is None:
        raise _no_formula(f"{type(p).__name__} and {type(q).__name__}")
    checks.broadcast("kl_divergence", p.batch_shape, q.batch_shape)
    if p.event_shape != q.event_shape:
        raise ShapeError(f"kl_divergence: event shapes {p.event_shape} and {q.event_shape} differ.")
    return formula(p, q)


def register_kl(type_p: type[Distribution], type_q: type[Distribution]) -> Callable[[F], F]:
    """Decorate a function of (p, q), to make it the formula for these classes and their subclasses.

    The entry nearest to the class of p wins, and among those the one nearest to that of q.
    """
    for cls in (type_p, type_q):
        if not (isinstance(cls, type) and issubclass(cls, Distribution)):
            raise ArgumentTypeError(f"register_kl: expected a class of distributions, got {cls!r}.")

    def register(formula: F) -> F:
        _FORMULAS[type_p, type_q] = formula
        return formula

    return register


def _no_formula(pair: str) -> UndefinedError:
    return UndefinedError(
        f"kl_divergence: there is no formula for {pair}. Give one with register_kl, or average "
        "p.log_prob(x) - q.log_prob(x) over draws from p."
    )


# Two of a kind.


@register_kl(Normal, Normal)
@in_float64
def _normals(p: Normal, q: Normal) -> Tensor:
    ratio, gap = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return ((ratio - 1) * (ratio + 1) + gap * gap) / 2 - ratio.log()


@register_kl(MultivariateNormal, MultivariateNormal)
@in_float32
def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    trace = solve_lower(q._scale_tril, p._scale_tril).square().sum((-2, -1))
    spread = (trace - p.event_shape[0] + q._squared_distance(p.loc)) / 2
    return spread + (q._half_log_det() - p._half_log_det())


@register_kl(Uniform, Uniform)
@in_float64
def _uniforms(p: Uniform, q: Uniform) -> Tensor:
    return logic.where((p.low < q.low) | (p.high > q.high), math.inf, q.entropy() - p.entropy())


@register_kl(Gamma, Gamma)
@in_float64
def _gammas(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    shapes = (a - b) * _digamma(a) + (_lgamma(b) - _lgamma(a))
    return shapes + a * (ratio - 1) - b * ratio.log()


@register_kl(Beta, Beta)
@in_float64
def _betas(p: Beta, q: Beta) -> Tensor:
    a, b, c, d = p.concentration1, p.concentration0, q.concentration1, q.concentration0
    pulls = (c - a) * digamma_rise(a, b) + (d - b) * digamma_rise(b, a)
    return log_beta(c, d) - log_beta(a, b) + pulls


@register_kl(Poisson, Poisson)
@in_float64
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return times_log(p.rate, p.rate) - times_log(p.rate, q.rate) + (q.rate - p.rate)


@register_kl(Bernoulli, Bernoulli)
@in_float32
def _bernoullis(p: Bernoulli, q: Bernoulli) -> Tensor:
    zero, one = (x.divergence_terms(y) for x, y in zip(p._outcomes(), q._outcomes(), strict=True))
    return zero + one


@register_kl(Categorical, Categorical)
@in_float32
def _categoricals(p: Categorical, q: Categorical) -> Tensor:
    if (classes := p.param_shape[-1]) != q.param_shape[-1]:
        raise ShapeError(f"kl_divergence: p has {classes} classes, and q {q.param_shape[-1]}.")
    return p._outcomes().divergence_terms(q._outcomes()).sum(-1)


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _no_formula("two Independent with different reinterpreted_batch_ndims")
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    def error(_: int) -> UndefinedError:
        return _no_formula("two TransformedDistribution with different transforms")

    if (pairs := tensor_pairs(list(p.transforms), list(q.transforms))) is None:
        raise error(0)
    for a, b in pairs:
        along_axis.require_none(differs := a != b, differs, error)
    return kl_divergence(p.base_dist, q.base_dist)


# Different kinds: the mean of -log q(x), less the entropy of p.


@register_kl(Beta, Normal)
@register_kl(Gamma, Normal)
@register_kl(Uniform, Normal)
@in_float64
def _from_normal(p: Distribution, q: Normal) -> Tensor:
    spread = (p.variance + (p.mean - q.loc).square()) / (2 * q.variance)
    return spread + q.scale.log() + HALF_LOG_TAU - p.entropy()


@register_kl(Beta, Uniform)
@in_float64
def _beta_from_uniform(p: Beta, q: Uniform) -> Tensor:
    return logic.where((q.low > 0) | (q.high < 1), math.inf, q.entropy() - p.entropy())


@register_kl(Beta, Gamma)
@in_float64
def _beta_from_gamma(p: Beta, q: Gamma) -> Tensor:
    return _from_gamma(p, q, -digamma_rise(p.concentration1, p.concentration0))


@register_kl(Uniform, Gamma)
@in_float64
def _uniform_from_gamma(p: Uniform, q: Gamma) -> Tensor:
    is_outside = p.low < 0
    return logic.where(
        is_outside, math.inf, _from_gamma(p, q, _mean_log(p.low, p.high, is_outside))
    )


@register_kl(Uniform, Beta)
@in_float64
def _uniform_from_beta(p: Uniform, q: Beta) -> Tensor:
    a, b, is_outside = q.concentration1, q.concentration0, (p.low < 0) | (p.high > 1)
    pulls = (a - 1) * _mean_log(p.low, p.high, is_outside)
    pulls += (b - 1) * _mean_log(1 - p.high, 1 - p.low, is_outside)
    return logic.where(is_outside, math.inf, log_beta(a, b) - pulls - p.entropy())


@register_kl(Bernoulli, Poisson)
@in_float32
def _bernoulli_from_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - times_log(p.probs, q.rate) - p.entropy()


@register_kl(Gamma, Beta)
@register_kl(Gamma, Uniform)
@register_kl(Normal, Beta)
@register_kl(Normal, Gamma)
@register_kl(Normal, Uniform)
@register_kl(Poisson, Bernoulli)
def _from_smaller_support(p: Distribution, q: Distribution) -> Tensor:
    return creation.full_like(p.mean + q.mean, math.inf)


def _from_gamma(p: Distribution, q: Gamma, mean_log: Tensor) -> Tensor:
    a = q.concentration
    return _lgamma(a) - a * q.rate.log() - (a - 1) * mean_log + q.rate * p.mean - p.entropy()


def _mean_log(low: Tensor, high: Tensor, is_unused: Tensor) -> Tensor:
    """That of Uniform(low, high). Where it is unused, a stand-in keeps the gradients finite."""
    low, high = logic.where(is_unused, 1, low), logic.where(is_unused, 2, high)
    return (times_log(high, high) - times_log(low, low)) / (high - low) - 1
