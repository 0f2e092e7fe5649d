"""Recurrent layers over whole sequences: stacked, bidirectional, and on padded batches."""

from collections.abc import Sequence
from typing import ClassVar

from singe.core import dtypes
from singe.core.callsite import warn
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from singe.core.ops import Shape
from singe.module import Module
from singe.nn.dropout import dropout
from singe.nn.linear import linear
from singe.nn.recurrent.cells import initial_state
from singe.nn.recurrent.repeated_linear import repeated_linear
from singe.nn.recurrent.steps import Hidden, Step, elman_step, gru_step, lstm_step
from singe.nn.sequence_checks import check_input, require_batch_first
from singe.nn.weights import uniform_param
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.along_axis import require_none
from singe.tensor.ops.conversion import widen
from singe.tensor.ops.logic import where
from singe.tensor.ops.movement import concat, permute_dims
from singe.tensor.ops.stacking import stack, unstack
from singe.transforms.loops import scan

Lengths = Tensor | Sequence[int] | None


class _Recurrent(Module):
    """What `RNN`, `GRU` and `LSTM` share. Inside, sequences are [length, batch, features]."""

    _gates: ClassVar[int]
    _state_parts: ClassVar[int] = 1
    weight_ih_l0: Tensor

    def _build(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
        device: str | None,
        dtype: DType | None,
    ) -> None:
        name = type(self).__name__
        require_batch_first(name, batch_first)
        self.input_size = checks.integer(name, "input_size", input_size, least=1)
        self.hidden_size = checks.integer(name, "hidden_size", hidden_size, least=1)
        self.num_layers = checks.integer(name, "num_layers", num_layers, least=1)
        self.bias = bias
        self.dropout = checks.between(name, "dropout", dropout, 0, 1)
        self.bidirectional = bidirectional
        self.proj_size = checks.integer(name, "proj_size", proj_size, least=0)
        if proj_size >= hidden_size:
            raise ArgumentError(
                f"{name}: proj_size {proj_size} must be less than hidden_size {hidden_size}."
            )
        if dropout and num_layers == 1:
            warn(f"{name}: dropout acts between layers, so with num_layers=1 it does nothing.")
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                for kind, shape in self._param_shapes(layer).items():
                    setattr(self, kind + suffix, uniform_param(shape, hidden_size, device, dtype))

    def _suffixes(self, layer: int) -> list[str]:
        """The suffix of a layer's parameter names, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _param_shapes(self, layer: int) -> dict[str, Shape]:
        rows, outputs = self._gates * self.hidden_size, self.proj_size or self.hidden_size
        inputs = outputs * len(self._suffixes(layer)) if layer else self.input_size
        shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, outputs)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        return shapes

    def _run(
        self, step: Step, input: Tensor, hx: object, lengths: Lengths
    ) -> tuple[Tensor, Hidden]:
        name = type(self).__name__
        check_input(name, "the input", input, ["length"], self.input_size, self.weight_ih_l0.dtype)
        *batch, length, _ = input.shape
        if not length:
            raise ShapeError(f"{name}: the input of shape {input.shape} has no time steps.")
        rows = batch[0] if batch else 1
        passes = self.num_layers * len(self._suffixes(0))
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: self._state_parts]
        shapes = [(passes, *batch, width) for width in widths]
        parts = [
            unstack(part.reshape(passes, rows, part.shape[-1]))
            for part in initial_state(name, hx, shapes, input)
        ]
        starts = zip(*parts, strict=True)

        x = permute_dims(widen(input).reshape(rows, length, self.input_size), (1, 0, 2))
        real = None if lengths is None else _real_steps(name, lengths, input)
        if real is not None:
            x = where(real, x, 0)  # a NaN in the padding would reach the weights' gradients
        ends = []
        for layer in range(self.num_layers):
            if layer:
                x = dropout(x, self.dropout, training=self.training)
            outputs = []
            for suffix in self._suffixes(layer):
                output, end = self._scan(step, layer, suffix, x, next(starts), real)
                outputs.append(output)
                ends.append(end)
            x = concat(outputs, axis=-1) if self.bidirectional else outputs[0]
        if real is not None:
            x = where(real, x, 0)

        output = permute_dims(x, (1, 0, 2)).reshape(*batch, length, x.shape[-1])
        final = (
            stack(part).reshape(shape).astype(input.dtype)
            for part, shape in zip(zip(*ends, strict=True), shapes, strict=True)
        )
        return output.astype(input.dtype), tuple(final)

    def _scan(
        self, step: Step, layer: int, suffix: str, x: Tensor, state: Hidden, real: Tensor | None
    ) -> tuple[Tensor, Hidden]:
        """One layer in one direction: its outputs in order of time, and its last state."""
        params = {kind: widen(getattr(self, kind + suffix)) for kind in self._param_shapes(layer)}
        inputs = linear(x, params["weight_ih"], params.get("bias_ih"))
        recur = repeated_linear(params["weight_hh"], params.get("bias_hh"))
        project = repeated_linear(params["weight_hr"], None) if self.proj_size else None

        def advance(state: Hidden, row: tuple[Tensor, Tensor | None]) -> tuple[Hidden, Tensor]:
            new = step(row[0], state, recur)
            if project is not None:
                new = (project(new[0]), *new[1:])
            if row[1] is not None:
                # Padding leaves the state unchanged, so the reverse direction starts at each
                # sequence's own end.
                new = tuple(where(row[1], *pair) for pair in zip(new, state, strict=True))
            return new, new[0]

        state, outputs = scan(advance, state, (inputs, real), reverse=suffix.endswith("_reverse"))
        return outputs, state


def _real_steps(name: str, lengths: Tensor | Sequence[int], input: Tensor) -> Tensor:
    """Which steps are not padding, as [length, batch, 1]."""
    length = input.shape[-2]
    counts = (
        lengths if isinstance(lengths, Tensor) else creation.tensor(lengths, None, input.device)
    )
    if counts.size and not counts.dtype.is_int:
        raise DTypeError(f"{name}: lengths must be ints, got {counts.dtype}.")
    if counts.shape != input.shape[:-2]:
        raise ShapeError(
            f"{name}: for an input of shape {input.shape}, lengths must have shape "
            f"{input.shape[:-2]}, got {counts.shape}."
        )

    def error(count: int) -> Exception:
        return OutOfRangeError(f"{name}: lengths must be from 0 to {length}, got {count}.")

    counts = counts.astype(dtypes.int64)
    require_none((counts < 0) | (counts > length), counts, error)
    return creation.positions((length, 1, 1), input.device) < counts.reshape(counts.size, 1)


class RNN(_Recurrent):
    """An Elman network: h = nonlinearity(W_ih x + b_ih + W_hh h + b_hh).

    [batch, length, input_size] -> (output, h_n). The output is [batch, length, directions *
    hidden_size]; `hx` and h_n are [num_layers * directions, batch, hidden_size]. With `lengths`,
    [batch], each sequence stops at its own end, and the output is zero beyond it.
    """

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        elman_step("RNN", nonlinearity)
        sizes = input_size, hidden_size, num_layers
        self._build(*sizes, bias, batch_first, dropout, bidirectional, 0, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(
        self, input: Tensor, hx: Tensor | None = None, *, lengths: Lengths = None
    ) -> tuple[Tensor, Tensor]:
        output, (h_n,) = self._run(elman_step("RNN", self.nonlinearity), input, hx, lengths)
        return output, h_n


class GRU(_Recurrent):
    """Gated recurrent units. As in PyTorch, the reset gate acts after the recurrent product.

    [batch, length, input_size] -> (output, h_n). The output is [batch, length, directions *
    hidden_size]; `hx` and h_n are [num_layers * directions, batch, hidden_size]. With `lengths`,
    [batch], each sequence stops at its own end, and the output is zero beyond it.
    """

    _gates = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        self._build(*sizes, bias, batch_first, dropout, bidirectional, 0, device, dtype)

    def forward(
        self, input: Tensor, hx: Tensor | None = None, *, lengths: Lengths = None
    ) -> tuple[Tensor, Tensor]:
        output, (h_n,) = self._run(gru_step, input, hx, lengths)
        return output, h_n


class LSTM(_Recurrent):
    """Long short-term memory. With `proj_size`, h is projected to that width at every step.

    [batch, length, input_size] -> (output, (h_n, c_n)). With width = proj_size or hidden_size, the
    output is [batch, length, directions * width], h is [num_layers * directions, batch, width] and
    c is [num_layers * directions, batch, hidden_size]. `hx` is (h_0, c_0). With `lengths`, [batch],
    each sequence stops at its own end, and the output is zero beyond it.
    """

    _gates = 4
    _state_parts = 2

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        self._build(*sizes, bias, batch_first, dropout, bidirectional, proj_size, device, dtype)

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None, *, lengths: Lengths = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, (h_n, c_n) = self._run(lstm_step, input, hx, lengths)
        return output, (h_n, c_n)
