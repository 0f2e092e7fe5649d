"""Recurrent layers, which become singe's own and so compile to loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ShapeError
from singe.graph.free_sizes import pinned
from singe.interop.pytorch import guessing
from singe.interop.pytorch.ops.arguments import operand
from singe.interop.pytorch.ops.table import aten, op, rewrite
from singe.module.modes import Mode
from singe.nn.recurrent.layers import GRU, LSTM, RNN
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic, selection

_KINDS: dict[str, Any] = {"lstm": LSTM, "gru": GRU, "rnn_tanh": RNN, "rnn_relu": RNN}


def _time_first(name: str, x: Any, *args: Any) -> Any:
    """PyTorch's result is then a transposed view."""
    *rest, batch_first = args
    if not batch_first:
        return NotImplemented
    y, *state = getattr(aten, name).input(x.transpose(0, 1), *rest, False)
    return y.transpose(0, 1), *state


def _recur(
    name: str,
    x: Tensor,
    state: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    _batch_first: bool = False,
    *,
    lengths: list[int] | None = None,
) -> tuple[Tensor, ...]:
    hidden = state[-1].shape[-1] if name == "lstm" else state.shape[-1]
    projected = params[1].shape[1] if params[1].shape[1] != hidden else 0
    kinds = [
        "weight_ih",
        "weight_hh",
        *["bias_ih", "bias_hh"] * has_biases,
        *["weight_hr"] * bool(projected),
    ]
    names = [
        f"{kind}_l{layer}{direction}"
        for layer in range(layers)
        for direction in ("", "_reverse")[: 1 + bidirectional]
        for kind in kinds
    ]
    settings = {
        "input_size": params[0].shape[1],
        "hidden_size": hidden,
        "num_layers": layers,
        "bias": has_biases,
        "dropout": dropout,
        "bidirectional": bidirectional,
        "proj_size": projected,
        "nonlinearity": name.removeprefix("rnn_"),
    }
    layer = _KINDS[name]._join(Mode(forced=train), settings | dict(zip(names, params, strict=True)))
    y, last = layer.forward(x.swapaxes(0, 1), state, lengths=lengths)
    return y.swapaxes(0, 1), *(last if name == "lstm" else [last])


def _is_real(batch_sizes: Tensor) -> Array:
    """[time, batch]: where a packed sequence has an element."""
    counts = guessing.known(batch_sizes).numpy()
    is_real: Array = np.arange(counts[0]) < counts[:, None]
    return is_real


def _packed(padded: Tensor, is_real: Array) -> Tensor:
    steps, batch = is_real.shape
    rows = padded[:steps].reshape(steps * batch, *padded.shape[2:])
    return selection.take_valid(rows, creation.tensor(np.flatnonzero(is_real)), 0)


def _padded(data: Tensor, is_real: Array, fill: Any) -> Tensor:
    if data.shape[0] != is_real.sum():
        raise ShapeError(f"the batch sizes add up to {is_real.sum()}, not to {data.shape[0]}.")
    places = creation.tensor(is_real.cumsum().reshape(is_real.shape) - 1)
    mask = creation.tensor(is_real).reshape(*is_real.shape, *[1] * (data.ndim - 1))
    return logic.where(mask, selection.take_valid(data, places, 0), operand(fill, data.dtype))


@op("_pack_padded_sequence", infers=None)
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x, counts = x.swapaxes(0, 1) if batch_first else x, guessing.known(lengths).numpy()
    is_sorted = counts.shape == (x.shape[1],) and (np.diff(counts) <= 0).all()
    if not (is_sorted and counts.size and counts[-1] >= 1 and int(counts[0]) <= x.shape[0]):
        raise ArgumentError(
            f"pack_padded_sequence: expected {x.shape[1]} lengths from {x.shape[0]} down to 1, in "
            f"that order unless enforce_sorted=False, got {counts.tolist()}."
        )
    is_real = np.arange(counts[0])[:, None] < counts
    return _packed(x, is_real), creation.tensor(is_real.sum(1), dtypes.int64)


@op("_pad_packed_sequence", infers=None)
def unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Any, total_length: int
) -> tuple[Tensor, Tensor]:
    is_real = _is_real(batch_sizes)
    extra = pinned(total_length) - len(is_real) if total_length > 0 else 0
    y = _padded(data, np.pad(is_real, ((0, extra), (0, 0))), fill)
    return y.swapaxes(0, 1) if batch_first else y, creation.tensor(is_real.sum(0), dtypes.int64)


def _recur_packed(name: str, data: Tensor, batch_sizes: Tensor, *args: Any) -> tuple[Tensor, ...]:
    is_real = _is_real(batch_sizes)
    y, *state = _recur(name, _padded(data, is_real, 0), *args, lengths=is_real.sum(0).tolist())
    return _packed(y, is_real), *state


for _name in _KINDS:
    op(f"{_name}.data", infers=None)(functools.partial(_recur_packed, _name))
    rewrite(f"{_name}.input")(functools.partial(_time_first, _name))
    # The meta device would go through every time step.
    op(f"{_name}.input", infers=None)(functools.partial(_recur, _name))
