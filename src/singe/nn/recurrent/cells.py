"""Recurrent cells, which run one time step per call, for loops that the caller writes."""

from collections.abc import Sequence
from typing import Any, ClassVar

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentTypeError, ShapeError
from singe.core.ops import Shape
from singe.module import Module
from singe.nn.linear import linear
from singe.nn.recurrent.steps import Hidden, Step, elman_step, gru_step, lstm_step
from singe.nn.sequence_checks import check_dtype, check_input
from singe.nn.weights import uniform_param
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.conversion import widen


def initial_state(name: str, hx: object, shapes: Sequence[Shape], input: Tensor) -> Hidden:
    """The checked initial state, or zeros if there is none, in the compute dtype."""
    if hx is None:
        dtype = dtypes.widened(input.dtype)
        return tuple(creation.zeros(shape, dtype=dtype, device=input.device) for shape in shapes)
    if len(shapes) == 1:
        parts: dict[str, Any] = {"hx": hx}
    elif isinstance(hx, tuple | list) and len(hx) == 2:
        parts = {"h_0": hx[0], "c_0": hx[1]}
    else:
        raise ArgumentTypeError(f"{name}: hx must be a pair (h_0, c_0), got {type(hx).__name__}.")
    for (role, part), shape in zip(parts.items(), shapes, strict=True):
        check_dtype(name, role, part, input.dtype)
        if part.shape != shape:
            raise ShapeError(
                f"{name}: for an input of shape {input.shape}, {role} must have shape {shape}, "
                f"got {part.shape}."
            )
    return tuple(widen(part) for part in parts.values())


class _Cell(Module):
    _gates: ClassVar[int]
    _state_parts: ClassVar[int] = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        name = type(self).__name__
        self.input_size = checks.integer(name, "input_size", input_size, least=1)
        self.hidden_size = checks.integer(name, "hidden_size", hidden_size, least=1)
        self.bias = bias
        rows = self._gates * self.hidden_size
        self.weight_ih = uniform_param((rows, input_size), hidden_size, device, dtype)
        self.weight_hh = uniform_param((rows, hidden_size), hidden_size, device, dtype)
        self.bias_ih = uniform_param((rows,), hidden_size, device, dtype) if bias else None
        self.bias_hh = uniform_param((rows,), hidden_size, device, dtype) if bias else None

    def _advance(self, step: Step, input: Tensor, hx: object) -> Hidden:
        name = type(self).__name__
        check_input(name, "the input", input, (), self.input_size, self.weight_ih.dtype)
        shapes = [(*input.shape[:-1], self.hidden_size)] * self._state_parts
        state = step(
            _wide_linear(input, self.weight_ih, self.bias_ih),
            initial_state(name, hx, shapes, input),
            lambda h: _wide_linear(h, self.weight_hh, self.bias_hh),
        )
        return tuple(part.astype(input.dtype) for part in state)


def _wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(widen(x), widen(weight), None if bias is None else widen(bias))


class RNNCell(_Cell):
    """One step of `RNN`: [batch, input_size] and [batch, hidden_size] -> [batch, hidden_size]."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        elman_step("RNNCell", nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._advance(elman_step("RNNCell", self.nonlinearity), input, hx)[0]


class GRUCell(_Cell):
    """One step of `GRU`: [batch, input_size] and [batch, hidden_size] -> [batch, hidden_size]."""

    _gates = 3

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._advance(gru_step, input, hx)[0]


class LSTMCell(_Cell):
    """One step of `LSTM`: [batch, input_size] and (h, c) -> (h, c), each [batch, hidden_size]."""

    _gates = 4
    _state_parts = 2

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        h, c = self._advance(lstm_step, input, hx)
        return h, c
