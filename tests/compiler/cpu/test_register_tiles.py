"""Reductions that keep several results in registers, or that prefetch."""

import numpy as np
import pytest
from support.passes import AVX2, results

import singe
from singe import nn
from singe.compiler.cpu.codegen.register_tiles import tiled
from singe.compiler.cpu.codegen.streams import Stream, streams_of
from singe.compiler.ir.stage import Opcode


def depthwise(x, weight, stride=1):
    """The result and both gradients, for an image with its channels last."""
    x, weight = x.require_grad(), weight.require_grad()
    image, padding = singe.permute_dims(x, (0, 3, 1, 2)), weight.shape[-1] // 2
    y = nn.conv2d(image, weight, stride=stride, padding=padding, groups=x.shape[-1])
    grads = y.backward(y.detach().clip(-2, 2))
    return y, grads[x], grads[weight]


def kernels(function, *shapes):
    return [call.kernel for call in results(function, *shapes)["build kernels"]]


@pytest.mark.parametrize(("taps", "most"), [(3, 0.75), (7, 0.5)])
def test_a_depthwise_convolution_loads_less_than_once_for_each_term(taps, most):
    found = kernels(depthwise, (8, 16, 16, 64), (64, 1, taps, taps))
    tiles = list(filter(None, (tiled(kernel, AVX2) for kernel in found)))
    assert len(tiles) == 3
    for kernel, *_, totals in tiles:
        assert sum(x.op is Opcode.LOAD for x in kernel.instructions) <= most * len(totals)


def test_a_length_that_nothing_divides_is_tiled_too():
    def filtered(x, weight):
        return nn.conv1d(x.mT, weight, padding=5, groups=32).mT

    (tile,) = filter(None, (tiled(x, AVX2) for x in kernels(filtered, (4, 401, 32), (32, 1, 11))))
    assert tile.copies[tile.uneven] >= 6


def test_windows_over_rows_run_their_vectors_along_the_rows():
    (kernel,) = kernels(lambda x: nn.avg_pool2d(x, 3, 1), (4, 8, 37, 37))
    assert (kernel.sizes[-1], kernel.reduced[-1]) == (35, False)


def test_sums_that_share_no_loads_stay_as_they_are():
    (kernel,) = kernels(lambda x, y: (x * y).sum(1), (64, 64, 64), (64, 64, 64))
    assert tiled(kernel, AVX2) is None


@pytest.mark.parametrize(
    ("shape", "taps", "stride"),
    [((4, 12, 12, 37), 3, 1), ((3, 13, 20, 24), 5, 2), ((2, 5, 43, 24), 3, 1)],
    ids=str,
)
def test_a_tiled_convolution_is_exact(shape, taps, stride, lanes):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, own) for own in (shape, (shape[-1], 1, taps, taps))]
    arrays[1] = np.where(
        np.arange(taps) + np.arange(shape[-1])[:, None, None, None], arrays[1], np.inf
    )
    function = singe.jit(lambda x, weight: depthwise(x, weight, stride))
    found, expected = (
        function(*(singe.tensor(x, singe.float32, device) for x in arrays))
        for device in ("cpu", "numpy")
    )
    for result, reference in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), reference.numpy())


def test_equal_terms_of_a_tile_all_count():
    x = np.arange(64 * 64, dtype=np.float32).reshape(64, 1, 1, 64) % 7
    total = singe.jit(lambda x: singe.broadcast_to(x, (64, 4, 8, 64)).sum(2))(x)
    np.testing.assert_array_equal(total.numpy(), np.broadcast_to(8 * x[:, 0], (64, 4, 64)))


def test_a_sum_down_columns_takes_whole_rows_and_prefetches_the_next_chunk():
    kernel, _ = kernels(lambda x: x.sum(0), (8192, 128))
    assert kernel.blocks == (128, 128)
    assert streams_of(kernel) == [Stream(0, (512, 4), lead=2**16, length=2**16)]


@pytest.mark.parametrize(("shape", "leads"), [((512, 8192), [2**15] * 2), ((8192, 512), [])])
def test_a_softmax_prefetches_the_next_row_if_that_is_long(shape, leads):
    (kernel,) = kernels(nn.softmax, shape)
    assert [stream.lead for stream in streams_of(kernel)] == leads
