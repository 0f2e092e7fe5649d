"""One time step of each kind of recurrent network, in PyTorch's formulas and order of gates.

A step takes its input already multiplied by `weight_ih`, the state, and the affine map of the
hidden state. It returns the next state, whose first part is the output.
"""

from collections.abc import Callable
from typing import Any

from singe.core.errors import ArgumentError
from singe.nn.activations.functions import relu
from singe.tensor.base import Tensor
from singe.tensor.ops.functions import sigmoid
from singe.tensor.ops.stacking import split, stack
from singe.tensor.tape import Edge, JointNode, PartialGradients, taped, wrt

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


class RepeatedLinear:
    """An affine map that is applied at every time step: [batch, in] -> [batch, out].

    Plain autodiff would compute a whole weight gradient at each step and sum them. Here each step
    passes its input and its gradient to one tape node, which stacks them for a single matmul.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        self._collector: JointNode | None = None
        parents = [weight._node, None if bias is None else bias._node]
        if any(parents):
            self._collector = JointNode(weight, parents, _weight_and_bias_gradients)

    def __call__(self, time: int, x: Tensor) -> Tensor:
        y = x.detach() @ self._weight.detach().mT
        if self._bias is not None:
            y = y + self._bias.detach()

        def hand_over(grad: Tensor, x: Tensor) -> Any:
            return PartialGradients({2 * time: grad, 2 * time + 1: x})

        return taped(
            y,
            wrt(x, lambda grad, weight: grad @ weight, self._weight),
            None if self._collector is None else Edge(self._collector, hand_over, [x]),
        )


def _weight_and_bias_gradients(handed: PartialGradients, _: bool) -> tuple[Tensor, Tensor]:
    # In time order, this stack equals the projected inputs' gradient, so the compiler shares it.
    ordered = [handed[position] for position in sorted(handed)]
    grads, inputs = _rows(ordered[0::2]), _rows(ordered[1::2])
    return grads.mT @ inputs, grads.sum(0)


def _rows(matrices: list[Tensor]) -> Tensor:
    batch, width = matrices[0].shape
    return stack(matrices).reshape(len(matrices) * batch, width)
