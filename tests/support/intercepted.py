"""Comparing a PyTorch function, run on singe's tensors, with PyTorch itself."""

import torch
from torch.utils import _pytree

import singe
from singe.interop.pytorch import calls, values


def run(function, *tensors):
    """The result as singe's tensors, given singe's or PyTorch's."""
    return calls.run(function, tensors, {})


def with_gradients(function):
    """A function of singe's tensors that returns the results, then a gradient for each float."""

    def both(*args):
        args = [x.require_grad() if x.dtype.is_float else x for x in args]
        results = calls.run(lambda *args: _pytree.tree_leaves(function(*args)), tuple(args), {})
        roots = [y for y in results if isinstance(y, singe.Tensor) and y.tracked]
        terms = [(y * _weights(singe.arange(y.size), y.shape)).sum() for y in roots]
        found = sum(terms).backward() if terms else {}
        grads = [(found.get(x), x) for x in args if x.tracked]
        return results, [singe.zeros_like(x) if grad is None else grad for grad, x in grads]

    return both


def _weights(places, shape):
    return (places * 5 % 7 - 2.5).reshape(shape)


def assert_matches(function, tensors, ours=None, *, gradients=True):
    """`ours` is `with_gradients(function)`, or that compiled."""
    results, grads = (ours or with_gradients(function))(*map(values.copy_from_torch, tensors))
    args = [x.clone().requires_grad_(gradients and x.is_floating_point()) for x in tensors]
    expected = _pytree.tree_leaves(function(*args))
    found = [values.copy_to_torch(y) if isinstance(y, singe.Tensor) else y for y in results]
    torch.testing.assert_close(found, expected, equal_nan=True)
    if roots := [y for y in expected if torch.is_tensor(y) and y.requires_grad]:
        total = sum((y * _weights(torch.arange(y.numel()), y.shape)).sum() for y in roots)
        sources = [x for x in args if x.requires_grad]
        wanted = torch.autograd.grad(total, sources, materialize_grads=True)
        torch.testing.assert_close([*map(values.copy_to_torch, grads)], wanted, equal_nan=True)


def normal(*shape):
    """Other values for each shape, without touching PyTorch's own generator."""
    generator = torch.Generator().manual_seed(hash(shape) % 2**31)
    return torch.randn(shape, generator=generator, dtype=torch.float64)
