"""Probability distributions, with the names and arguments of `torch.distributions`."""

from singe.distributions import constraints
from singe.distributions.base import Distribution
from singe.distributions.choices import Bernoulli, Categorical
from singe.distributions.continuous import Beta, Gamma, Normal, StudentT, Uniform
from singe.distributions.counts import NegativeBinomial, Poisson
from singe.distributions.derived import Independent, TransformedDistribution
from singe.distributions.kl import kl_divergence, register_kl
from singe.distributions.multivariate_normal import MultivariateNormal
from singe.distributions.transform_base import ComposeTransform, Transform
from singe.distributions.transforms import (
    AffineTransform,
    ExpTransform,
    SigmoidTransform,
    TanhTransform,
)

__all__ = [
    "AffineTransform",
    "Bernoulli",
    "Beta",
    "Categorical",
    "ComposeTransform",
    "Distribution",
    "ExpTransform",
    "Gamma",
    "Independent",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "SigmoidTransform",
    "StudentT",
    "TanhTransform",
    "Transform",
    "TransformedDistribution",
    "Uniform",
    "constraints",
    "kl_divergence",
    "register_kl",
]
