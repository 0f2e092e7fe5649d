"""Probability distributions, with the names and arguments of `torch.distributions`."""

from singe.distributions import constraints
from singe.distributions.base import Distribution
from singe.distributions.choices import Bernoulli, Categorical
from singe.distributions.continuous import Beta, Gamma, Normal, StudentT, Uniform
from singe.distributions.counts import NegativeBinomial, Poisson
from singe.distributions.derived import Independent, TransformedDistribution
from singe.distributions.divergences import kl_divergence, register_kl
from singe.distributions.maps import AffineTransform, ExpTransform, SigmoidTransform, TanhTransform
from singe.distributions.multivariate_normal import MultivariateNormal
from singe.distributions.transforms import ComposeTransform, Transform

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
