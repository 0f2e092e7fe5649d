"""One time step of each kind of recurrent network, in PyTorch's formulas and order of gates.

A step takes its input already multiplied by `weight_ih`, the state, and the affine map of the
hidden state. It returns the next state, whose first part is the output.
"""

from collections.abc import Callable

from singe.core.errors import ArgumentError
from singe.nn.activations.functions import relu
from singe.tensor.base import Tensor
from singe.tensor.ops.functions import sigmoid
from singe.tensor.ops.stacking import split

Hidden = tuple[Tensor, ...]
Step = Callable[[Tensor, Hidden, Callable[[Tensor], Tensor]], Hidden]


def tanh_step(input: Tensor, state: Hidden, recur: Callable[[Tensor], Tensor]) -> Hidden:
    return ((input + recur(state[0])).tanh(),)


def relu_step(input: Tensor, state: Hidden, recur: Callable[[Tensor], Tensor]) -> Hidden:
    return (relu(input + recur(state[0])),)


def gru_step(input: Tensor, state: Hidden, recur: Callable[[Tensor], Tensor]) -> Hidden:
    (h,) = state
    x_reset, x_update, x_new = split(input, 3, axis=-1)
    h_reset, h_update, h_new = split(recur(h), 3, axis=-1)
    new = (x_new + sigmoid(x_reset + h_reset) * h_new).tanh()
    return (new + sigmoid(x_update + h_update) * (h - new),)


def lstm_step(input: Tensor, state: Hidden, recur: Callable[[Tensor], Tensor]) -> Hidden:
    h, c = state
    input_gate, forget_gate, new, output_gate = split(input + recur(h), 4, axis=-1)
    c = sigmoid(forget_gate) * c + sigmoid(input_gate) * new.tanh()
    return sigmoid(output_gate) * c.tanh(), c


def elman_step(name: str, nonlinearity: str) -> Step:
    if nonlinearity not in ("tanh", "relu"):
        raise ArgumentError(f"{name}: nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}.")
    return tanh_step if nonlinearity == "tanh" else relu_step
