"""Comparing a layer with its PyTorch twin."""

import numpy as np
import torch

import singe
from singe import optim


def assert_close(x, expected, tolerance=1e-4):
    expected = expected.detach().numpy()
    scale = max(1.0, float(np.abs(expected[np.isfinite(expected)]).max(initial=0)))
    np.testing.assert_allclose(x.numpy(), expected, rtol=0, atol=tolerance * scale, strict=True)


def loaded(layer, twin):
    """The layer with the twin's `state_dict`, after giving the twin uneven parameters."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for param in twin.parameters():
            param.copy_(torch.rand(param.shape, generator=generator) - 0.4)
    return singe.from_record({k: v.numpy() for k, v in twin.state_dict().items()}, like=layer)


def assert_twins(layer, twin, shape, mode):
    """Outputs, gradients and running statistics over two batches, then the output in inference."""
    layer, rng = loaded(layer, twin), np.random.default_rng(0)

    @mode.wrap
    def step(layer, x, upstream):
        x = x.require_grad()
        y = layer(x)
        grads = y.backward(upstream)
        if layer.parameters():
            layer, _ = optim.SGD(lr=0).init(layer).step(layer, grads)
        elif layer.tensors():
            layer = layer.update_statistics(x)
        return layer, y, grads[x], grads

    for _ in range(2):
        x = torch.tensor(rng.normal(0.5, 2, shape), dtype=torch.float32, requires_grad=True)
        twin.zero_grad()
        expected = twin(x)
        upstream = torch.tensor(rng.normal(size=expected.shape), dtype=torch.float32)
        expected.backward(upstream)
        layer, y, x_grad, grads = step(layer, singe.tensor(x.detach()), singe.tensor(upstream))
        assert_close(y, expected)
        assert_close(x_grad, x.grad)
        for path, param in twin.named_parameters():
            assert_close(grads[layer.parameters()[path]], param.grad)
        for path, values in twin.state_dict().items():
            assert_close(layer.tensors()[path], values)
    assert_close(mode.run(layer.valid(), singe.tensor(x.detach())), twin.eval()(x))


def assert_same_function(function, reference, arrays, mode):
    """The result, and the gradient of each float array, against a PyTorch function."""
    theirs = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]
    expected = reference(*theirs)
    upstream = np.random.default_rng(0).normal(size=expected.shape).astype(arrays[0].dtype)
    expected.backward(torch.tensor(upstream))

    @mode.wrap
    def run(inputs, upstream):
        inputs = [x.require_grad() if x.dtype.is_float else x for x in inputs]
        y = function(*inputs)
        grads = y.backward(upstream)
        return y, [grads[x] for x in inputs if x.dtype.is_float]

    y, grads = run([singe.tensor(a) for a in arrays], singe.tensor(upstream))
    assert_close(y, expected, 1e-5)
    for grad, x in zip(grads, (x for x in theirs if x.requires_grad), strict=True):
        assert_close(grad, x.grad, 1e-5)
