"""The activations as layers. All except `GLU` keep their input's shape."""

import math

from singe.core.dtypes import DType
from singe.module import Module, Param
from singe.nn import arguments
from singe.nn.activations import functions
from singe.nn.softmax import log_softmax, softmax
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation


class ReLU(Module):
    """`relu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.relu(input)


class LeakyReLU(Module):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = arguments.number("LeakyReLU", "negative_slope", negative_slope)

    def forward(self, input: Tensor) -> Tensor:
        return functions.leaky_relu(input, self.negative_slope)


class PReLU(Module):
    """`prelu` with one learned slope, or one for each channel of [batch, num_parameters, ...]."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_parameters = checks.integer("PReLU", "num_parameters", num_parameters, least=1)
        slope = checks.between("PReLU", "init", init, -math.inf, math.inf)
        self.weight = Param(creation.full(num_parameters, slope, dtype=dtype, device=device))

    def forward(self, input: Tensor) -> Tensor:
        return functions.prelu(input, self.weight)


class ELU(Module):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = arguments.number("ELU", "alpha", alpha)

    def forward(self, input: Tensor) -> Tensor:
        return functions.elu(input, self.alpha)


class CELU(Module):
    """`celu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = arguments.nonzero("CELU", "alpha", alpha)

    def forward(self, input: Tensor) -> Tensor:
        return functions.celu(input, self.alpha)


class SELU(Module):
    """`selu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.selu(input)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = arguments.choice(
            "GELU", "approximate", approximate, functions.GELU_APPROXIMATIONS
        )

    def forward(self, input: Tensor) -> Tensor:
        return functions.gelu(input, self.approximate)


class SiLU(Module):
    """`silu` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.silu(input)


class Mish(Module):
    """`mish` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.mish(input)


class Softplus(Module):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = arguments.nonzero("Softplus", "beta", beta)
        self.threshold = arguments.number("Softplus", "threshold", threshold)

    def forward(self, input: Tensor) -> Tensor:
        return functions.softplus(input, self.beta, self.threshold)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.sigmoid(input)


class LogSigmoid(Module):
    """`logsigmoid` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.logsigmoid(input)


class Tanh(Module):
    """`tanh` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.tanh(input)


class Hardtanh(Module):
    """`hardtanh` as a layer."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        self.min_val = checks.between("Hardtanh", "min_val", min_val, -math.inf, math.inf)
        self.max_val = checks.between("Hardtanh", "max_val", max_val, min_val, math.inf)

    def forward(self, input: Tensor) -> Tensor:
        return functions.hardtanh(input, self.min_val, self.max_val)


class ReLU6(Module):
    """`relu6` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.relu6(input)


class Hardsigmoid(Module):
    """`hardsigmoid` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.hardsigmoid(input)


class Hardswish(Module):
    """`hardswish` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.hardswish(input)


class GLU(Module):
    """`glu` as a layer: [..., 2 * width, ...] -> [..., width, ...]."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = checks.integer("GLU", "axis", axis)

    def forward(self, input: Tensor) -> Tensor:
        return functions.glu(input, self.axis)


class Softmax(Module):
    """`softmax` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = checks.integer("Softmax", "axis", axis)

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.axis)


class LogSoftmax(Module):
    """`log_softmax` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        self.axis = checks.integer("LogSoftmax", "axis", axis)

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.axis)
