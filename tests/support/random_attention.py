"""Random calls of attention's kernels, against the plain ops of an uncompiled call in float64."""

from unittest import mock

import numpy as np

import singe
from singe import nn
from singe.compiler.lowering import attention as lowering
from singe.core.ops import Rounding
from singe.tensor import autocast


def with_gradients(f):
    def run(query, key, value, *others):
        xs = [x.require_grad() for x in (query, key, value)]
        y = f(*xs, *others)
        upstream = (singe.arange(y.size) % 7 - 3).reshape(y.shape)
        grads = y.backward(upstream.astype(y.dtype))
        return y, *(grads[x] for x in xs)

    return run


def compare(run, compiled, arrays, tolerance):
    tensors = [singe.tensor(x, getattr(singe, x.dtype.name)) for x in arrays]
    singe.seed(1)
    found = compiled(*tensors)
    singe.seed(1)
    wanted = run(*(x.astype(singe.float64) if x.dtype.is_float else x for x in tensors))
    for x, y in zip(found, wanted, strict=True):
        size = max(1, np.nanmax(np.abs(y.numpy())))
        np.testing.assert_allclose(x.numpy(), y.numpy(), rtol=0, atol=tolerance * size)
    return compiled.explain(*tensors)


def check(seed):
    rng = np.random.default_rng(seed)

    def size(low, high):
        return int(rng.integers(low, high + 1))

    dtype, groups = (np.float32, np.float32, np.float64)[seed % 3], size(1, 3)
    heads, width, out = groups * size(1, 2), size(1, rng.choice([20, 90])), size(1, 70)
    is_causal, rate = rng.choice([False, True]) and "lower_right", rng.choice([0, 0, 0.3]).item()
    masking, is_free, is_transposed = size(0, 4), seed % 4 == 1, size(0, 3) == 0

    def attend(query, key, value, mask):
        query = query.swapaxes(1, 2)
        key, value = (x.mT if is_transposed else x for x in (key, value))
        if masking == 4:
            gap = singe.arange(query.shape[2])[:, None] - singe.arange(key.shape[2])
            mask = abs(gap) < 20
        mask = mask if masking else None
        return nn.scaled_dot_product_attention(
            query, key, value, mask, rate, is_causal or False, enable_gqa=True
        )

    def arrays(batch, queries, keys):
        shapes = [(batch, queries, heads, width)]
        for n, items in ((width, batch), (out, 1 if seed % 5 == 0 else batch)):
            shapes += [(items, groups, n, keys) if is_transposed else (items, groups, keys, n)]
        mask = np.arange(keys) < rng.integers(0, keys + 1, (batch, 1, 1, 1))
        if masking in (2, 3):
            mask = mask & (rng.random((batch, 1, queries, keys)) < 0.7)
        if masking == 3:
            mask = np.where(mask, rng.normal(size=mask.shape), -np.inf).astype(dtype)
        return [*(rng.normal(size=shape).astype(dtype) for shape in shapes), mask]

    along = ["keys", None][:: -1 if is_transposed else 1]
    axes = {
        "query": ["batch", "queries"],
        "key": ["batch", None, *along],
        "value": [None if seed % 5 == 0 else "batch", None, *along],
        "others.0": ["batch", None, "queries" if masking in (2, 3) else None, "keys"],
    }
    run = with_gradients(attend)
    compiled = singe.jit(run, free_axes=axes if is_free else None)
    rounds = dtype is np.float32 and seed % 7 < 2
    tolerance = 4e-2 if rounds else 1e-5 if dtype is np.float32 else 1e-13
    with (
        mock.patch.multiple(lowering, _FEWEST_KEYS=1, _FEWEST_MASKED_KEYS=1),
        autocast.using(Rounding.ALWAYS if rounds else None),
    ):
        for most in (700, 60, 8)[: 3 if is_free else 1]:
            sizes = size(2, 3), size(6, most), size(2, rng.choice([most, most, 8]))
            text = compare(run, compiled, arrays(*sizes), tolerance)
            assert text.count(" attention ") == 2
            assert ("bfloat16" in text) == rounds
