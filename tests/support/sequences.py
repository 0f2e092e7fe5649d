"""Comparing calls that have several inputs and results, as those of sequence layers do."""

import numpy as np
import torch

import singe
from singe.core import tree
from support.twins import assert_close


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def flags(*shape, seed=0):
    """A mask that is True at random, but never in its first column."""
    mask = np.random.default_rng([seed, *shape]).random(shape) < 0.4
    mask[..., 0] = False
    return mask


def leaves(value):
    return [leaf for _, leaf in tree.walk(value) if leaf is not None]


def loaded(layer, twin):
    """The layer with the twin's `state_dict`, moved off its zeros and ones but not saturated."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for param in twin.parameters():
            param.copy_(torch.rand(param.shape, generator=generator) * 0.8 - 0.4 + (param == 1))
    return singe.from_record({k: v.numpy() for k, v in twin.state_dict().items()}, like=layer)


def assert_same_call(mode, layer, twin, call, arrays, twin_call=None):
    """Results of `call(layer, **arrays)`, and the gradients of all float inputs and parameters."""
    params = {}
    if isinstance(twin, torch.nn.Module):
        layer, params = loaded(layer, twin), dict(twin.named_parameters())
        assert list(layer.parameters()) == list(params)
    theirs = {k: torch.tensor(a, requires_grad=a.dtype.kind == "f") for k, a in arrays.items()}
    expected = leaves((twin_call or call)(twin, **theirs))
    upstream = [floats(*y.shape, seed=1 + n) for n, y in enumerate(expected)]
    torch.autograd.backward(expected, [torch.tensor(u) for u in upstream])

    def function(layer, inputs, upstream):
        inputs = {k: x.require_grad() if x.dtype.is_float else x for k, x in inputs.items()}
        results = leaves(call(layer, **inputs))
        grads = sum((y * u).sum() for y, u in zip(results, upstream, strict=True)).backward()
        return results, {k: grads[x] for k, x in inputs.items() if x.tracked}, grads

    ours = {k: singe.tensor(a) for k, a in arrays.items()}
    results, input_grads, grads = mode.run(function, layer, ours, [*map(singe.tensor, upstream)])
    for y, wanted in zip(results, expected, strict=True):
        assert_close(y, wanted)
    for name, grad in input_grads.items():
        assert_close(grad, theirs[name].grad)
    for path, param in params.items():
        assert_close(grads[layer.parameters()[path]], param.grad)


def assert_same_second_derivatives(mode, layer, twin, call, x):
    """The gradients of a penalty on all first derivatives."""
    layer, params = loaded(layer, twin), dict(twin.named_parameters())
    theirs = [torch.tensor(x, requires_grad=True), *params.values()]
    first = torch.autograd.grad(call(twin, theirs[0]).sin().sum(), theirs, create_graph=True)
    expected = torch.autograd.grad(sum((g * g).sum() for g in first), theirs)

    def function(layer, x):
        ours = [x.require_grad(), *(layer.parameters()[path] for path in params)]
        first = singe.sin(call(layer, ours[0])).sum().backward(create_graph=True)
        second = sum((first[p] * first[p]).sum() for p in ours).backward()
        return [second[p] for p in ours]

    for grad, wanted in zip(mode.run(function, layer, singe.tensor(x)), expected, strict=True):
        assert_close(grad, wanted)


def assert_same_initial_spread(layer, twin):
    for path, param in twin.named_parameters():
        ours, theirs = layer.parameters()[path].numpy(), param.detach().numpy()
        np.testing.assert_allclose(ours.std(), theirs.std(), rtol=0.2, err_msg=path)
        np.testing.assert_allclose(ours.mean(), theirs.mean(), atol=0.4 * theirs.std(), rtol=0)
