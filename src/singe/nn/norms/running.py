"""Batch and instance norm, which can keep running statistics for inference."""

import math
from typing import ClassVar

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Composite
from singe.graph.free_sizes import within_limit
from singe.module import Module, State
from singe.nn import arguments
from singe.nn.norms.per_item import (
    affine_parameters,
    check_parameters,
    scale_channels,
    standardize_channels,
)
from singe.nn.weights import along_channels
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.composite import composite
from singe.tensor.ops import conversion, creation


@explain_keywords
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Operand = 0.1,
    eps: Operand = 1e-5,
) -> Tensor:
    """Normalize each channel of [batch, channels, ...] over all the other axes.

    In training it uses the batch's statistics, and the running ones must be `nn.State` or None:
    the result carries their update.
    """
    running = running_mean, running_var
    return _norm("batch_norm", input, running, weight, bias, training, momentum, eps, pooled=True)


@explain_keywords
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: Operand = 0.1,
    eps: Operand = 1e-5,
) -> Tensor:
    """As `batch_norm`, with statistics for each item of [batch, channels, *sizes] on its own."""
    name, running = "instance_norm", (running_mean, running_var)
    return _norm(name, input, running, weight, bias, use_input_stats, momentum, eps, pooled=False)


def _norm(
    name: str,
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    measure: bool,
    momentum: Operand,
    eps: Operand,
    *,
    pooled: bool,
    averages: bool = False,
) -> Tensor:
    """`measure` takes the statistics from the input, and `pooled` takes them across the batch."""
    checks.floats(name, input)
    if input.ndim < 2:
        raise ShapeError(f"{name}: expected [batch, channels, ...], got shape {input.shape}.")
    mean, variance = running
    check_parameters(
        name,
        input,
        input.shape[1:2],
        weight=weight,
        bias=bias,
        running_mean=mean,
        running_var=variance,
    )
    momentum = arguments.number(name, "momentum", momentum, 0, 1)
    eps = arguments.number(name, "eps", eps, 0)
    x = conversion.widen(input)
    if measure:
        y = _measured(name, x, running, weight, bias, momentum, eps, pooled, averages)
    elif mean is None or variance is None:
        raise ArgumentError(f"{name}: outside training it needs running_mean and running_var.")
    else:
        y = _with_running_statistics(x, weight, bias, mean, variance, eps)
    return y.astype(input.dtype)


@composite(Composite.BATCH_NORM)
def _with_running_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: Operand,
) -> Tensor:
    scale = 1 / (conversion.widen(variance) + eps).sqrt()
    return scale_channels((x - along_channels(mean, x)) * along_channels(scale, x), weight, bias)


def _measured(
    name: str,
    x: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    rate: Operand,
    eps: Operand,
    pooled: bool,
    averages: bool,
) -> Tensor:
    states = [state for state in running if isinstance(state, State)]
    if len(states) < 2 and any(state is not None for state in running):
        raise ArgumentTypeError(
            f"{name}: tensors never change, so in training running_mean and running_var must "
            "both be nn.State, or both None."
        )
    axes = (0, *range(2, x.ndim)) if pooled else tuple(range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if not within_limit(2, count) and count == 1:
        fix = "a larger batch (drop_last=True), or model.valid()" if pooled else "a larger input"
        raise ShapeError(
            f"{name}: shape {x.shape} has one value per channel, which has no variance. Use {fix}."
        )
    if not x.size:
        return scale_channels(x, weight, bias)
    y, mean, variance = standardize_channels(x, axes, eps, weight, bias)
    if not states:
        return y
    if not pooled:
        mean, variance = mean.mean(0), variance.mean(0)
    unbiased = variance.reshape(-1) * (count / (count - 1))
    y = states[0]._update(y, 1 - rate, rate * mean.reshape(-1), averages=averages)
    return states[1]._update(y, 1 - rate, rate * unbiased, averages=averages)


class _RunningNorm(Module):
    """The tensors that batch and instance norm share."""

    def __init__(
        self,
        num_features: int,
        eps: float,
        affine: bool,
        track_running_stats: bool,
        device: str | None,
        dtype: DType | None,
        bias: bool,
    ) -> None:
        name = type(self).__name__
        self.num_features = checks.integer(name, "num_features", num_features, least=1)
        self.eps = checks.between(name, "eps", eps, 0, math.inf)
        self.weight, self.bias = affine_parameters((num_features,), affine, bias, device, dtype)
        ones = creation.ones(num_features, dtype=dtype, device=device)
        count = creation.zeros((), dtype=dtypes.int64, device=device)
        self.running_mean = State(creation.zeros_like(ones)) if track_running_stats else None
        self.running_var = State(ones) if track_running_stats else None
        self.num_batches_tracked = State(count) if track_running_stats else None

    def _normalized(
        self, x: Tensor, rate: Operand, *, pooled: bool, averages: bool = False
    ) -> Tensor:
        name, running = type(self).__name__, (self.running_mean, self.running_var)
        measure = self.training or self.running_mean is None
        return _norm(
            name,
            x,
            running,
            self.weight,
            self.bias,
            measure,
            rate,
            self.eps,
            pooled=pooled,
            averages=averages,
        )


class _BatchNorm(_RunningNorm):
    _layouts: ClassVar[dict[int, str]]
    """For each number of axes that it takes, what follows the channels."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, affine, track_running_stats, device, dtype, bias)
        name = type(self).__name__
        self.momentum = (
            None if momentum is None else checks.between(name, "momentum", momentum, 0, 1)
        )

    def forward(self, input: Tensor) -> Tensor:
        name, counter = type(self).__name__, self.num_batches_tracked
        checks.floats(name, input)
        if input.ndim not in self._layouts or input.shape[1] != self.num_features:
            layouts = (f"[batch, {self.num_features}{rest}]" for rest in self._layouts.values())
            raise ShapeError(f"{name}: expected {' or '.join(layouts)}, got shape {input.shape}.")
        if not self.training or counter is None:
            return self._normalized(input, 0, pooled=True)
        rate: Operand | None = self.momentum
        if rate is None:
            rate = 1 / (counter + 1).astype(dtypes.widened(input.dtype))
        y = self._normalized(input, rate, pooled=True, averages=self.momentum is None)
        return counter.update(y, add=1)


class BatchNorm1d(_BatchNorm):
    """As `BatchNorm2d`, for [batch, num_features] or [batch, num_features, length] -> the same."""

    _layouts: ClassVar = {2: "", 3: ", length"}


class BatchNorm2d(_BatchNorm):
    """Normalize each channel over the other axes: [batch, num_features, height, width] -> the same.

    Training uses the batch's statistics, and inference their running averages. With
    `momentum=None` those are plain averages over all batches.
    """

    _layouts: ClassVar = {4: ", height, width"}


class BatchNorm3d(_BatchNorm):
    """As `BatchNorm2d`, for [batch, num_features, depth, height, width] -> the same."""

    _layouts: ClassVar = {5: ", depth, height, width"}


class _InstanceNorm(_RunningNorm):
    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, affine, track_running_stats, device, dtype, bias)
        self.momentum = checks.between(type(self).__name__, "momentum", momentum, 0, 1)

    def forward(self, input: Tensor) -> Tensor:
        name = type(self).__name__
        x = arguments.batched(name, input, self._rank)
        if x.shape[1] != self.num_features:
            raise ShapeError(
                f"{name}: an input of shape {input.shape} has {x.shape[1]} channels, "
                f"not {self.num_features}."
            )
        # As in PyTorch, num_batches_tracked is saved but stays at 0.
        return arguments.batched_as(input, self._normalized(x, self.momentum, pooled=False))


class InstanceNorm1d(_InstanceNorm):
    """Normalize each channel of each item: [batch, num_features, length] -> the same."""

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalize each channel of each item: [batch, num_features, height, width] -> the same."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """As `InstanceNorm2d`, for [batch, num_features, depth, height, width] -> the same."""

    _rank = 3
