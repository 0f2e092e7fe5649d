"""Images keep their channels last, and their loops run along all of them."""

import math

import numpy as np
import pytest
from support.passes import results

import singe
from singe import nn
from singe.compiler.cpu.kernels import LoopKernel, ScanKernel
from singe.compiler.ir.stage import Opcode

BATCH, SIDE, CHANNELS = 4, 24, 32
IMAGE = BATCH * SIDE * SIDE * CHANNELS
SHAPES = (BATCH, SIDE, SIDE, CHANNELS), (CHANNELS,)


def upsampled(x, **options):
    return nn.interpolate(nn.avg_pool2d(x, 2), scale_factor=2, **options)


def padded(x):
    return nn.avg_pool2d(singe.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect"), 3, 1)


LAYERS = {
    "group-norm": lambda x, w: nn.group_norm(x, 8, w, w),
    "batch-norm": lambda x, w: nn.batch_norm(x, None, None, w, w, training=True),
    "concat": lambda x, w: singe.concat([x * x, upsampled(x)], axis=1) * w[0],
    "bilinear": lambda x, w: upsampled(x, mode="bilinear") * w[0],
    "reflect": lambda x, w: padded(x) * w[0],
    "average": lambda x, w: nn.avg_pool2d(x, 3, 1, 1) * w[0],
    "maximum": lambda x, w: nn.max_pool2d(x, 3, 2, 1) * w[0],
    "depthwise": lambda x, w: nn.conv2d(
        x, singe.stack([w] * 9, axis=1).reshape(-1, 1, 3, 3), padding=1, groups=CHANNELS
    ),
}


def step(layer):
    def with_gradients(x, w):
        x, w = x.require_grad(), w.require_grad()
        y = singe.permute_dims(layer(singe.permute_dims(x, (0, 3, 1, 2)), w), (0, 2, 3, 1))
        grads = y.backward(y.detach().sin())
        return y, grads[x], grads[w]

    return with_gradients


def large_calls(function, *shapes):
    calls = results(function, *shapes)["build kernels"]
    return [x for x in calls if any(y.buffer.size >= IMAGE for y in x.operands)]


@pytest.mark.parametrize("name", LAYERS)
def test_vectors_run_along_the_channels(name):
    calls = large_calls(step(LAYERS[name]), *SHAPES)
    assert calls
    for kernel, *_ in calls:
        assert kernel.sizes[-1] >= CHANNELS
        if not isinstance(kernel, ScanKernel):
            accesses = (x.attr for x in kernel.instructions if x.op in (Opcode.LOAD, Opcode.STORE))
            assert {address.strides[-1] for address in accesses} <= {0, 1}


@pytest.mark.parametrize("name", LAYERS)
def test_the_results_are_those_of_numpy(name):
    assert_as_on_numpy(LAYERS[name], SHAPES)


def assert_as_on_numpy(layer, shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in shapes]
    found, expected = (
        singe.jit(step(layer))(*(singe.tensor(x, dtype, device) for x in arrays))
        for dtype, device in ((singe.float32, "cpu"), (singe.float64, "numpy"))
    )
    for result, reference in zip(found, expected, strict=True):
        values = reference.numpy()
        np.testing.assert_allclose(result.numpy(), values, rtol=0, atol=2e-5 * abs(values).max())


@pytest.mark.parametrize("name", ["group-norm", "batch-norm"])
def test_a_norm_takes_one_pass_for_its_statistics_and_one_for_its_sums_of_gradients(name):
    calls = large_calls(step(LAYERS[name]), *SHAPES)
    counts = [sum(x.op is Opcode.REDUCE for x in call.kernel.instructions) for call in calls]
    assert counts == [3, 2, 0]  # the second also gives the result, from which its gradient comes


def test_a_padded_concatenation_is_written_once():
    def convolved(x, weight):
        x = singe.permute_dims(x, (0, 3, 1, 2))
        return nn.conv2d(singe.concat([x, -x], axis=1), weight, padding=1)

    calls = results(convolved, SHAPES[0], (16, 2 * CHANNELS, 3, 3))["build kernels"]
    loops = (call for call in calls if isinstance(call.kernel, LoopKernel))
    written = {buffer for call in loops for buffer in call.buffers(Opcode.STORE)}
    assert [x.size for x in written if x.size > IMAGE] == [BATCH * (SIDE + 2) ** 2 * 2 * CHANNELS]


@pytest.mark.parametrize("name", ["average", "maximum"])
def test_the_gradient_of_a_pool_stores_no_windows(name):
    calls = large_calls(step(LAYERS[name]), *SHAPES)
    assert max(x.buffer.size for call in calls for x in call.operands) < 1.2 * IMAGE


@pytest.mark.parametrize("padding", [0, 1])
def test_a_few_filters_for_each_channel_make_a_depthwise_convolution(padding):
    def layer(x, w):
        return nn.conv2d(x, w, padding=padding, groups=CHANNELS)

    shapes = SHAPES[0], (2 * CHANNELS, 1, 3, 3)
    assert all(isinstance(x.kernel, LoopKernel) for x in large_calls(step(layer), *shapes))
    assert_as_on_numpy(layer, shapes)


def test_both_gradients_of_a_depthwise_convolution_read_one_copy():
    calls = large_calls(step(LAYERS["depthwise"]), *SHAPES)
    written = {buffer for call in calls for buffer in call.buffers(Opcode.STORE)}
    padded, plain = (
        sum(buffer.size == size for buffer in written)
        for size in (BATCH * (SIDE + 2) ** 2 * CHANNELS, IMAGE)
    )
    assert (padded, plain) == (2, 2)  # the input and the gradient; the two results


@pytest.mark.parametrize("mean", [0, 1e3, 1e6, -1e18])
def test_a_variance_in_one_pass_loses_nothing_to_a_large_mean(mean):
    def spread(x):
        centre = x.mean(0)
        centred = x - centre
        return centre, (centred * centred).sum(0)

    noise = np.random.default_rng(0).normal(size=(3000, 20)) * max(1, abs(mean) * 1e-6)
    x = (mean + noise).astype(np.float32)
    x[:, 0], x[5, 1], x[5, 2], x[0, 3] = mean, math.inf, math.nan, mean + 1e4
    assert (
        sum(
            len(call.kernel.sizes) == 2 and call.kernel.sizes[0] == 3000
            for call in results(spread, x.shape)["build kernels"]
        )
        == 1
    )
    centre, found = (y.numpy() for y in singe.jit(spread)(x))
    with np.errstate(invalid="ignore"):
        expected = ((x.astype(np.float64) - centre) ** 2).sum(0)
    # No more than if the mean had been rounded once more.
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=len(x) * (mean * 2.0**-24) ** 2)
    assert np.isnan(found[1:3]).all()
