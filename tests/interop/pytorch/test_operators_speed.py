"""The operators in which models spend their time compile to the kernels of singe's own layers."""

import pytest
from support.intercepted import normal, run
from torch.nn import functional as F

import singe
from singe import nn
from singe.interop.pytorch import values


def encoder(ops, x, weight, bias, ids):
    x = ops.layer_norm(x + ops.embedding(ids, weight), (8,), bias, bias)
    x = ops.scaled_dot_product_attention(x, x, x)
    return ops.cross_entropy(ops.gelu(ops.linear(x, weight, bias))[0], ids[0])


def decoder(ops, x, weight, bias, ids):
    x = ops.linear(ops.rms_norm(x, (8,), bias, 1e-6), weight)
    return ops.softmax(ops.silu(x) * ops.scaled_dot_product_attention(x, x, x, is_causal=True), -1)


def convolutional(ops, x, weight, bias, ids):
    x = ops.conv2d(x.reshape(1, 2, 4, 8), weight.reshape(8, 2, 2, 2), None, 1, 1)
    x = ops.relu(ops.batch_norm(x, None, None, bias, bias, True))
    return ops.adaptive_avg_pool2d(ops.max_pool2d(x, 3, 2, 1), 1)


@pytest.mark.parametrize("block", [encoder, decoder, convolutional])
def test_the_kernels_are_those_of_the_native_layers(block):
    floats = [values.copy_from_torch(normal(*x).float()) for x in [(2, 4, 8), (8, 8), (8,)]]
    ids = singe.arange(8).reshape(2, 4)

    def kernels(forward):
        def step(floats, ids):
            floats = [x.require_grad() for x in floats]
            grads = (forward(*floats, ids) ** 2).sum().backward()
            return [grads[x] for x in floats]

        return singe.jit(step).explain(floats, ids)

    imported = kernels(lambda *args: run(lambda *args: block(F, *args), *args))
    assert imported == kernels(lambda *args: block(nn, *args))
