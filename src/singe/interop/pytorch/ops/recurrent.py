"""Recurrent layers, which become singe's own and so compile to loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from singe.interop.pytorch.ops.table import aten, op, rewrite
from singe.module.modes import Mode
from singe.nn.recurrent.layers import GRU, LSTM, RNN
from singe.tensor.base import Tensor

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
    _batch_first: bool,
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
    y, last = layer.forward(x.swapaxes(0, 1), state)
    return y.swapaxes(0, 1), *(last if name == "lstm" else [last])


for _name in _KINDS:
    rewrite(f"{_name}.input")(functools.partial(_time_first, _name))
    # The meta device would go through every time step.
    op(f"{_name}.input", infers=None)(functools.partial(_recur, _name))
