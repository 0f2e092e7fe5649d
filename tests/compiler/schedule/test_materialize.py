"""What a training step keeps in memory between its two passes."""

import functools

import pytest
from support.passes import results

import singe
from singe import nn
from singe.compiler.ir.stage import Opcode

ROWS, WIDTH = 512, 96


def stored(function, *operands):
    """For each kernel that writes an activation: the bytes for each of its elements."""
    calls = results(function, *operands)["build kernels"]
    sizes = (
        [x.dtype.itemsize for x in call.buffers(Opcode.STORE) if x.size == ROWS * WIDTH]
        for call in calls
    )
    return [sum(own) for own in sizes if own]


def two_layers(activation):
    def gradients(x, first, bias, second):
        first, second = first.require_grad(), second.require_grad()
        grads = (activation(x @ first + bias) @ second).exp().sum().backward()
        return grads[first], grads[second]

    return gradients, (ROWS, 32), (32, WIDTH), (WIDTH,), (WIDTH, 32)


ACTIVATIONS = {
    "gelu": (nn.gelu, 8),
    "gelu-tanh": (functools.partial(nn.gelu, approximate="tanh"), 8),
    "silu": (nn.silu, 8),
    "mish": (nn.mish, 8),
    "hardswish": (nn.hardswish, 8),
    "relu6": (nn.relu6, 5),
    "relu": (nn.relu, 4),
    "tanh": (nn.tanh, 4),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_keeps_at_most_its_result_and_its_derivative(name):
    activation, forward = ACTIVATIONS[name]
    assert stored(*two_layers(activation)) == [forward, 4]


def test_a_cosine_is_computed_beside_its_sine():
    function, *shapes = two_layers(singe.sin)
    calls = results(function, *shapes)["build kernels"]
    found = [{x.op for x in call.kernel.instructions} & {"sin", "cos"} for call in calls]
    assert list(filter(None, found)) == [{"sin", "cos"}]
