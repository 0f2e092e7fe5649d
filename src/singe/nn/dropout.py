"""Dropout of elements or of whole channels. The layers do nothing in inference mode."""

from singe.core import dtypes
from singe.core.errors import ArgumentTypeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape
from singe.module import Module
from singe.nn import arguments
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion, logic
from singe.tensor.random import sampling


@explain_keywords
def dropout(input: Tensor, p: Operand = 0.5, training: bool | None = None) -> Tensor:
    """In training, zero each element with probability `p` and scale the rest by 1 / (1 - p).

    `training` is required.
    """
    checks.floats("dropout", input)
    return _drop("dropout", input, input.shape, p, training)


@explain_keywords
def dropout1d(input: Tensor, p: Operand = 0.5, training: bool | None = None) -> Tensor:
    """`dropout` of whole channels of [batch, channels, length]. The batch axis may be left out."""
    arguments.batched("dropout1d", input, 1)
    return _drop("dropout1d", input, (*input.shape[:-1], 1), p, training)


@explain_keywords
def dropout2d(input: Tensor, p: Operand = 0.5, training: bool | None = None) -> Tensor:
    """`dropout` of whole channels of [batch, channels, height, width]."""
    checks.floats("dropout2d", input)
    if input.ndim != 4:  # PyTorch reads three axes as a batch of sequences, not as one image
        raise ShapeError(
            f"dropout2d: expected [batch, channels, height, width], got shape {input.shape}. "
            "Add a batch axis to an image, or use dropout1d for sequences."
        )
    return _drop("dropout2d", input, (*input.shape[:2], 1, 1), p, training)


@explain_keywords
def dropout3d(input: Tensor, p: Operand = 0.5, training: bool | None = None) -> Tensor:
    """As `dropout1d`, for [batch, channels, depth, height, width]."""
    arguments.batched("dropout3d", input, 3)
    return _drop("dropout3d", input, (*input.shape[:-3], 1, 1, 1), p, training)


def _drop(name: str, input: Tensor, draws: Shape, p: Operand, training: bool | None) -> Tensor:
    if training is None:
        raise ArgumentTypeError(
            f"{name} needs training=, or it would stay on in inference. "
            "In a module, pass training=self.training."
        )
    arguments.number(name, "p", p, 0, 1)
    terms = arguments.flag(name, "training", training) and dropout_terms(name, draws, p, input)
    if not terms:
        return input._alias()
    return logic.where(terms[0], 0, conversion.widen(input) * terms[1]).astype(input.dtype)


def dropout_terms(name: str, draws: Shape, p: Operand, x: Tensor) -> tuple[Tensor, Operand] | None:
    """Which elements of `x` to zero, and the factor for the others. None if `p` is 0."""
    p = arguments.number(name, "p", p, 0, 1)
    if arguments.is_zero(p):
        return None
    if isinstance(p, Tensor):
        factor: Operand = logic.where(p < 1, 1 / (1 - p), 0).astype(dtypes.widened(x.dtype))
    else:
        factor = 1 / (1 - p) if p < 1 else 0
    return sampling.bernoulli(draws, p, device=x.device), factor


class _Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.between(type(self).__name__, "p", p, 0, 1)


class Dropout(_Dropout):
    """`dropout` as a layer: any shape -> the same."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)


class Dropout1d(_Dropout):
    """`dropout1d` as a layer: [batch, channels, length] -> the same."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout1d(input, self.p, self.training)


class Dropout2d(_Dropout):
    """`dropout2d` as a layer: [batch, channels, height, width] -> the same."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training)


class Dropout3d(_Dropout):
    """`dropout3d` as a layer: [batch, channels, depth, height, width] -> the same."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout3d(input, self.p, self.training)
