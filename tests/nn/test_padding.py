import itertools

import numpy as np
import pytest
import torch
from support.modes import Mode
from support.twins import assert_same_function
from torch.nn import functional

import singe
from singe import nn


@pytest.mark.parametrize(
    "arguments",
    [
        ((1, 2),),
        ((1, -2, -1, 3), "constant", 0.5),
        ((2, 1, 0, 2), "reflect"),
        ((2, 1, 0, 2), "replicate"),
        ((2, 1), "circular"),
        ((-3, 4, 2, -2), "reflect"),
        ((-6, 3, 1, -3), "replicate"),
        ((-2, 3, 1, -1), "circular"),
    ],
    ids=str,
)
def test_pad_is_pytorchs(arguments, mode):
    x = np.random.default_rng(0).standard_normal((2, 3, 5), np.float32)
    assert_same_function(
        lambda x: nn.pad(x, *arguments), lambda x: functional.pad(x, *arguments), [x], mode
    )


@pytest.mark.parametrize("kind", ["constant", "reflect", "replicate", "circular"])
def test_volumes_are_padded_along_three_axes(kind, mode):
    ours, theirs = (lambda x, f=f: f.pad(x, (2, 1, 0, 2, 1, 3), kind) for f in (nn, functional))
    x = np.random.default_rng(0).standard_normal((2, 2, 4, 3, 5), np.float32)
    assert_same_function(ours, theirs, [x], mode)


def assert_pads_alike(shape, widths, kind):
    """Returns whether PyTorch has an answer to compare with."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    for size, pair in zip(shape[::-1], zip(widths[::2], widths[1::2], strict=True), strict=False):
        if kind == "circular" and max(pair) > size + min(*pair, 0):
            return False  # PyTorch copies memory that it hasn't written yet
    try:
        if not functional.pad(torch.tensor(x), widths, kind).numel():
            return False  # PyTorch may leave the gradient unwritten
    except RuntimeError:
        return False
    ours, theirs = (lambda x, f=f: f.pad(x, widths, kind) for f in (nn, functional))
    assert_same_function(ours, theirs, [x], Mode("cpu", False))
    return True


@pytest.mark.parametrize("kind", ["constant", "reflect", "replicate", "circular"])
def test_every_small_width_of_either_sign(kind):
    cases = [((1, 2, n), w) for n in (1, 4) for w in itertools.product(range(-5, 6), repeat=2)]
    rng = np.random.default_rng(0)
    for rank in (2, 3) * 30:
        cases.append(((2, 5, 4, 3)[: 1 + rank], rng.integers(-3, 3, 2 * rank).tolist()))
    assert sum(assert_pads_alike(*case, kind) for case in cases) > 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((1,),), "two widths an axis"),
        (((1, 1, 1, 1),), "two widths an axis"),
        (((-2, -2),), "cuts more"),
        (((-5, 1), "replicate"), r"cuts more than there is of shape \(3,\)"),
        (((1, 1), "edge"), "mode must be"),
        (((1, 1), "reflect", 2), "needs mode='constant'"),
    ],
)
def test_pad_refuses(arguments, message):
    with pytest.raises(singe.SingeError, match=message):
        nn.pad(singe.ones(3), *arguments)
