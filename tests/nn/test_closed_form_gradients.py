"""Layers whose gradient rules are written out, against finite differences of both orders."""

import numpy as np
import pytest
from support.gradients import assert_gradients, derivative_of

import singe
from singe import nn

LABELS = [[0, 3], [-100, 1], [2, 2]]

FUNCTIONS = {
    "group_norm": lambda x, w: nn.group_norm(x, 2, w, w * w),
    "batch_norm": lambda x, w: nn.batch_norm(x, None, None, w, w * w, training=True),
    "instance_norm": lambda x, w: nn.instance_norm(x, weight=w, eps=0.5),
    "silu": lambda x, w: nn.silu(x),
    "mish": lambda x, w: nn.mish(x),
    "hardswish": lambda x, w: nn.hardswish(3 * x),
    "gelu_tanh": lambda x, w: nn.gelu(x, "tanh"),
    "cross_entropy": lambda x, w: nn.cross_entropy(
        x, singe.tensor(LABELS), w * w, axis=1, label_smoothing=0.1
    ),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(name, order):
    rng = np.random.default_rng(0)
    function = FUNCTIONS[name] if order == 1 else derivative_of(FUNCTIONS[name], rng)
    assert_gradients(function, [rng.normal(size=(3, 4, 2)), rng.normal(size=4)], rng)
