"""Normalization layers."""

import math

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ShapeError
from singe.module import Module, Param, State
from singe.nn.normalization import standardize
from singe.tensor import checks, conversion, creation
from singe.tensor.base import Tensor


class BatchNorm2d(Module):
    """Normalize each channel over batch, height and width: [batch, channels, height, width].

    Training uses the batch's statistics, and inference their running averages. With
    `momentum=None` those are plain averages over all batches.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        name = type(self).__name__
        self.num_features = checks.integer(name, "num_features", num_features, least=1)
        self.eps = checks.between(name, "eps", eps, 0, math.inf)
        self.momentum = (
            None if momentum is None else checks.between(name, "momentum", momentum, 0, 1)
        )
        ones = creation.ones(num_features, dtype=dtype, device=device)
        zeros = creation.zeros_like(ones)
        count = creation.zeros((), dtype=dtypes.int64, device=device)
        self.weight = Param(ones) if affine else None
        self.bias = Param(zeros) if affine else None
        self.running_mean = State(zeros) if track_running_stats else None
        self.running_var = State(ones) if track_running_stats else None
        self.num_batches_tracked = State(count) if track_running_stats else None

    def forward(self, input: Tensor) -> Tensor:
        name = type(self).__name__
        checks.floats(name, input)
        if input.ndim != 4 or input.shape[1] != self.num_features:
            raise ShapeError(
                f"{name}: expected [batch, {self.num_features}, height, width], "
                f"got shape {input.shape}."
            )
        x = conversion.widen(input)
        channels = (self.num_features, *(1,) * (x.ndim - 2))
        if self.training or self.running_mean is None or self.running_var is None:
            y = self._by_batch(x)
        else:
            scale = 1 / (conversion.widen(self.running_var) + self.eps).sqrt()
            y = (x - self.running_mean.reshape(channels)) * scale.reshape(channels)
        if self.weight is not None and self.bias is not None:
            y = y * self.weight.reshape(channels) + self.bias.reshape(channels)
        return y.astype(input.dtype)

    def _by_batch(self, x: Tensor) -> Tensor:
        count = x.size // self.num_features
        if count == 1:
            raise ShapeError(
                f"{type(self).__name__}: shape {x.shape} has one value per channel, which has no "
                "variance. Use a larger batch (drop_last=True), or model.valid()."
            )
        y = x
        if count:
            y, mean, variance = standardize(x, (0, *range(2, x.ndim)), self.eps)
        if (
            self.running_mean is None
            or self.running_var is None
            or self.num_batches_tracked is None
        ):
            return y
        if count:
            rate: Tensor | float | None = self.momentum
            if rate is None:
                rate = 1 / (self.num_batches_tracked + 1).astype(x.dtype)
            unbiased = variance.reshape(-1) * (count / (count - 1))
            y = self.running_mean.update(y, scale=1 - rate, add=rate * mean.reshape(-1))
            y = self.running_var.update(y, scale=1 - rate, add=rate * unbiased)
        return self.num_batches_tracked.update(y, add=1)
