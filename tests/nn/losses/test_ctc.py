import math

import numpy as np
import pytest
import torch
from support.gradients import assert_gradients, derivative_of
from support.modes import Mode
from support.twins import assert_close, assert_same_function
from torch.nn import functional

import singe
from singe import nn

LOGITS = np.random.default_rng(0).standard_normal((7, 4, 5), np.float32)
PADDED = np.array([[1, 1, 4], [2, 3, -100], [9, 9, 9], [3, 3, 3]])
JOINED = np.array([1, 1, 4, 2, 3, 3, 3, 3])
FRAMES, LENGTHS = np.array([7, 4, 3, 4]), np.array([3, 2, 0, 3])  # the last cannot be aligned


def assert_agrees(arrays, mode, *fixed, **options):
    """After log_softmax, which PyTorch's gradient assumes."""

    def call(f):
        return lambda x, *rest: f.ctc_loss(f.log_softmax(x, -1), *rest, *fixed, **options)

    assert_same_function(call(nn), call(functional), arrays, mode)


@pytest.mark.parametrize("targets", [PADDED, JOINED], ids=["padded", "joined"])
def test_lengths_as_tensors(targets, mode):
    assert_agrees([LOGITS, targets, FRAMES, LENGTHS], mode, reduction="none", zero_infinity=True)


def test_lengths_as_ints(mode):
    assert_agrees([LOGITS, JOINED.astype(np.int32)], mode, (7, 4, 3, 5), (3, 2, 0, 3))


def test_random_sizes_blanks_and_reductions():
    rng = np.random.default_rng(0)
    for reduction in ("none", "sum", "mean") * 10:
        steps, batch, classes, room = rng.integers((1, 1, 2, 1), (7, 4, 5, 6))
        blank = int(rng.integers(classes))
        targets = (rng.integers(1, classes, (batch, room)) + blank) % classes
        frames, lengths = rng.integers(0, steps + 1, batch), rng.integers(0, room + 1, batch)
        if rng.integers(2):
            targets = targets[np.arange(room) < lengths[:, None]]
        x = rng.standard_normal((steps, batch, classes), np.float32)
        assert_agrees([x, targets, frames, lengths], Mode("cpu", False), blank, reduction, True)


def test_one_item_without_a_batch_axis(mode):
    assert_agrees([LOGITS[:, 0], PADDED[0], np.array(6), np.array(3)], mode, reduction="none")


def test_no_targets_at_all(mode):
    assert_agrees([LOGITS, JOINED[:0], FRAMES, 0 * LENGTHS], mode)


def test_the_layer_passes_its_settings_on():
    arrays, settings = (LOGITS, JOINED - 1, FRAMES, LENGTHS), (4, "sum", True)
    expected = torch.nn.CTCLoss(*settings)(*map(torch.tensor, arrays))
    assert_close(nn.CTCLoss(*settings)(*map(singe.tensor, arrays)), expected, 1e-6)


def test_impossible_paths_and_padding_give_no_nan(mode):
    @mode.wrap
    def run(x, *rest):
        x = x.require_grad()
        losses = nn.ctc_loss(x, *rest, reduction="none")
        return losses, singe.grad(losses.sum(), x)

    # The first item has one path, and the second a target that is longer than all frames.
    x = singe.tensor([[-math.inf, -1], [-2, -math.inf], [math.nan, math.nan]])[:, None]
    integers = map(singe.tensor, ([1] * 5, [2, 2], [1, 4]))
    losses, grad = run(singe.concat([x, x], axis=1), *integers)
    assert losses.tolist() == [3, math.inf]
    assert grad[:, 0].tolist() == [[0, -1], [-1, 0], [0, 0]]
    assert not grad[:, 1].numpy().any()


def test_derivatives_are_the_true_ones_without_log_softmax():
    def loss(x):
        return nn.ctc_loss(x, singe.tensor([[1, 1], [2, 0]]), (4, 3), (2, 1))

    rng, x = np.random.default_rng(0), LOGITS[:4, :2, :3]
    assert_gradients(loss, [x], rng)
    assert_gradients(derivative_of(loss, rng), [x], rng)


@pytest.mark.parametrize(
    ("targets", "frames", "lengths", "message"),
    [
        ([[1, 2]], 4, 2, "input_lengths must be from 0 to 3, got 4"),
        ([[1, 2]], -1, 2, "input_lengths must be from 0 to 3, got -1"),
        ([[1, 2]], 3, 3, "target_lengths must be from 0 to 2, got 3"),
        ([[1, 5]], 3, 2, "label 5 is out of range for 5 classes"),
        ([[-1, 2]], 3, 1, "label -1 is out of range"),
        ([1, 2], 3, 1, "target_lengths add up to 1, but there are 2 targets"),
    ],
)
def test_values_out_of_range(targets, frames, lengths, message, mode):
    arrays = LOGITS[:3, :1], targets, [frames], [lengths]
    with pytest.raises(singe.SingeError, match=f"ctc_loss: {message}"):
        mode.run(nn.ctc_loss, *map(singe.tensor, arrays))
