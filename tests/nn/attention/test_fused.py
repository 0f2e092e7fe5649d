"""Attention's kernels, against the plain ops that an uncompiled call runs in float64."""

import re

import numpy as np
import pytest
from support import random_attention
from support.random_attention import compare, with_gradients
from support.random_loops import on_threads

import singe
from singe import nn

attention = nn.scaled_dot_product_attention
SHAPE = (2, 130, 8)


def causal(query, key, value, **settings):
    return attention(query, key, value, is_causal=True, **settings)


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes or [SHAPE] * 3]


def kernels_in(f, given):
    run = with_gradients(f)
    return compare(run, singe.jit(run), given, 1e-5).count(" attention ")


def arena_of(text):
    amount, unit = re.search(r"arena ([\d.]+) (.iB)", text).groups()
    return float(amount) * {"KiB": 2**10, "MiB": 2**20}[unit]


@pytest.mark.parametrize("seed", [0, 5])
def test_random_calls(seed, lanes):
    random_attention.check(seed + lanes)


def test_the_bits_do_not_depend_on_the_threads():
    def bits_with(threads):
        with on_threads(threads):
            results = singe.jit(with_gradients(causal))(*arrays(*[(1, 1000, 8)] * 3))
        return [y.numpy().tobytes() for y in results]

    assert bits_with(1) == bits_with(3)


def test_keys_that_are_hidden_in_whole_tiles_are_skipped():
    query, key, value = arrays((1, 64, 8), (1, 400, 8), (1, 400, 8))
    visible = np.arange(400) < 128
    clean = attention(*map(singe.tensor, (query, key, value, visible))).numpy()
    value[:, 128:] = np.nan
    np.testing.assert_allclose(singe.jit(attention)(query, key, value, visible), clean, atol=1e-5)


def test_special_scores_give_what_the_plain_ops_give():
    query, key, value, bias = arrays(SHAPE, SHAPE, SHAPE, (130, 130))
    bias[0], bias[1], bias[2, 5], bias[3, 100] = -np.inf, np.finfo(np.float32).min, np.nan, np.inf
    bias[4, :70], bias[5] = -np.inf, bias[5] * 1000
    key[1, 129], bias[:, 129] = np.nan, -np.inf
    given = [singe.tensor(x) for x in (query, key, value, bias)]
    found = singe.jit(attention)(*given).numpy()
    np.testing.assert_allclose(found, attention(*given).numpy(), atol=1e-5)
    assert np.isnan(found).any(-1).sum() == 4
    assert not found[:, 0].any()


def test_a_row_that_a_finite_mask_hides_has_the_gradient_of_equal_weights():
    *matrices, bias = map(singe.tensor, arrays(SHAPE, SHAPE, SHAPE, (130, 1)))
    run = with_gradients(lambda *xs: attention(*xs, singe.where(bias > 0, -1e30, 0.0)))
    for found, wanted in zip(singe.jit(run)(*matrices), run(*matrices), strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-4)


def in_a_loop(query, key, value):
    return singe.scan(lambda x, _: (causal(x, key, value, dropout_p=0.2), None), query, length=2)[0]


def with_a_window(query, key, value):
    gap = singe.arange(query.shape[-2])[:, None] - singe.arange(key.shape[-2])
    return attention(query, key, value, singe.where(abs(gap) < 9, -0.1 * abs(gap), -np.inf))


CALLERS = {
    "dropout": lambda *xs: causal(*xs, dropout_p=0.2),
    "window": with_a_window,
    "scan": in_a_loop,
    "checkpoint": singe.checkpoint(lambda *xs: causal(*xs, dropout_p=0.2)),
    "vmap": lambda q, k, v: singe.vmap(lambda k: causal(q, k, v[0], dropout_p=0.2))(k),
    "cond": lambda q, k, v: singe.cond(q.sum() < 1e9, causal, lambda q, *_: q, q, k, v),
}


@pytest.mark.parametrize("name", CALLERS)
def test_memory_is_linear_in_the_length(name):
    assert kernels_in(CALLERS[name], arrays()) >= 2
    step = singe.jit(with_gradients(CALLERS[name]))
    arena = arena_of(step.explain(*arrays(*[(2, 4096, 8)] * 3)))
    assert arena < 4096 * 4096 / 2


def test_a_layer_needs_no_scores_for_weights_that_nobody_reads():
    layer, x = nn.MultiheadAttention(16, 2, dropout=0.1), singe.random.normal((1, 4096, 16))
    step = singe.jit(lambda layer, x: layer(x, x, x, is_causal=True)[0].sum().backward())
    assert arena_of(step.explain(layer, x)) < 4096 * 4096 / 2


def test_float64_arrays_reach_the_kernel_and_keep_their_precision():
    given = [x.astype(np.float64) * (1 + 2**-30) for x in arrays()]
    assert " attention " in singe.jit(causal).explain(*given)
    found = singe.jit(lambda *xs: causal(*xs).astype(singe.float64))(*given)
    wanted = causal(*(singe.tensor(x, singe.float64) for x in given))
    np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-13)


def test_a_scale_may_add_axes_to_the_batch():
    def scaled(query, key, value, scale):
        return causal(query, key, value, scale=scale)

    assert kernels_in(scaled, arrays(*[SHAPE[1:]] * 3, (2, 1, 1))) == 2


def test_a_learned_bias_gets_its_gradient_from_the_plain_ops():
    assert kernels_in(lambda q, k, v: causal(q, k, v, attn_mask=q @ v.mT), arrays()) == 0


def test_second_derivatives_fall_back_on_the_plain_ops():
    def slope(query, key, value):
        return singe.grad((causal(query, key, value) ** 2).sum(), key, create_graph=True)

    def tangent(*xs):
        return sum(singe.jvp(causal, xs, xs[::-1]))

    assert kernels_in(slope, arrays())
    assert kernels_in(tangent, arrays())


def test_matrices_that_no_loops_can_read_in_place_are_copied():
    def scrambled(query, key, value):
        visible = singe.repeat(singe.arange(65) % 3 > 0, 2)
        return attention(query.mT.reshape(SHAPE), key, value, visible)

    assert kernels_in(scrambled, arrays()) == 2
