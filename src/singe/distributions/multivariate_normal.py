"""The normal distribution of a vector."""

from __future__ import annotations

from typing import ClassVar

from singe import linalg
from singe.core.errors import ShapeError
from singe.core.ops import Shape
from singe.distributions import constraints, factors
from singe.distributions.base import Distribution, Values
from singe.distributions.constraints import Constraint
from singe.distributions.formulas import HALF_LOG_TAU
from singe.distributions.values import float_tensors, in_float32
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import manipulation, movement
from singe.tensor.ops.creation import ShapeLike
from singe.tensor.ops.einsum import einsum
from singe.tensor.random import sampling


def _is_symmetric(matrix: Tensor) -> Tensor:
    """Up to the rounding of a product or an inverse, which goes by the size of the diagonal."""
    roots = abs(linalg.diagonal(matrix)).sqrt()
    tolerance = 1e-6 + 1e-5 * roots[..., None] * roots[..., None, :]
    return (abs(matrix - matrix.mT) <= tolerance).all((-2, -1))


def _is_factor(matrix: Tensor) -> Tensor:
    is_lower = (manipulation.tril(matrix) == matrix).all((-2, -1))
    return is_lower & (linalg.diagonal(matrix) > 0).all(-1)


_SYMMETRIC = Constraint("finite and symmetric", _is_symmetric, event_dim=2)


class MultivariateNormal(Distribution):
    """The normal distribution of a vector with mean `loc`.

    Give its covariance matrix, the inverse of that, or its lower Cholesky factor `scale_tril`.
    """

    arg_constraints: ClassVar = {
        "loc": constraints.real_vector,
        "covariance_matrix": _SYMMETRIC,
        "precision_matrix": _SYMMETRIC,
        "scale_tril": Constraint(
            "lower triangular with a positive diagonal", _is_factor, event_dim=2
        ),
    }
    _shareable = ("_covariance_matrix", "_precision_matrix", "_scale_tril")
    _scale_tril: Tensor
    _covariance_matrix: Tensor | None = None
    _precision_matrix: Tensor | None = None

    def __init__(
        self,
        loc: Values,
        covariance_matrix: Values | None = None,
        precision_matrix: Values | None = None,
        scale_tril: Values | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name = type(self).__name__
        given = self._only_one(
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        (role,), (mean, matrix) = given, float_tensors(name, loc=loc, **given)
        if not mean.ndim or matrix.shape[-2:] != mean.shape[-1:] * 2:
            raise ShapeError(
                f"{name}: loc needs a shape [..., n] and {role} a shape [..., n, n], got "
                f"{mean.shape} and {matrix.shape}."
            )
        batch = checks.broadcast(name, mean.shape[:-1], matrix.shape[:-2])
        self.loc = movement.broadcast_to(mean, batch + mean.shape[-1:])
        # Not broadcast, so that a shared matrix is factored once. It has an axis for each of the
        # batch's, so that the two still line up when `vmap` or `scan` adds one.
        matrix = matrix.reshape(checks.padded(matrix.shape, len(batch) + 2))
        setattr(self, f"_{role}", matrix)
        super().__init__(validate_args=validate_args)
        if covariance_matrix is not None:
            self._scale_tril = factors.cholesky(matrix)
        elif precision_matrix is not None:
            self._scale_tril = in_float32(factors.factor_of_inverse)(matrix)

    @property
    def event_shape(self) -> Shape:
        return self.loc.shape[-1:]

    @property
    def scale_tril(self) -> Tensor:
        """The lower triangular L for which L @ L.mT is the covariance matrix."""
        return self._for_each(self._scale_tril)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariances, of shape (*batch_shape, n, n)."""
        given, factor = self._covariance_matrix, self._scale_tril
        return self._for_each(factor @ factor.mT if given is None else given)

    @property
    @in_float32
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance matrix."""
        if self._precision_matrix is not None:
            return self._for_each(self._precision_matrix)
        inverse = factors.inverse(self._scale_tril)
        return self._for_each(inverse.mT @ inverse)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return movement.broadcast_to(self._scale_tril.square().sum(-1), self.loc.shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        noise = sampling.normal(shape, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + einsum("...ij,...j->...i", self._scale_tril, noise)

    @in_float32
    def log_prob(self, value: Values) -> Tensor:
        distance = self._squared_distance(self._validate_sample(value))
        return -distance / 2 - self._half_log_det() - HALF_LOG_TAU * self.event_shape[0]

    @in_float32
    def entropy(self) -> Tensor:
        entropy = self._half_log_det() + (HALF_LOG_TAU + 0.5) * self.event_shape[0]
        return movement.broadcast_to(entropy, self.batch_shape)

    def _for_each(self, matrix: Tensor) -> Tensor:
        return movement.broadcast_to(matrix, self.batch_shape + matrix.shape[-2:])

    def _half_log_det(self) -> Tensor:
        return linalg.diagonal(self._scale_tril).log().sum(-1)

    def _squared_distance(self, x: Tensor) -> Tensor:
        """Mahalanobis's, from the mean."""
        whitened = factors.solve_lower(self._scale_tril, (x - self.loc)[..., None])
        return whitened.square().sum((-2, -1))
