"""Comparing a function under `jit(free_axes=...)` with the same function uncompiled."""

import contextlib

import numpy as np

import singe
from singe.backends import devices
from singe.core import tree
from singe.graph.interpreter import Interpreter, prepared
from singe.graph.rewrite import resized
from singe.graph.sizes import value_at
from singe.graph.verify import verify


@contextlib.contextmanager
def interpreted(monkeypatch):
    """Programs are verified and run op by op, so a test of tracing waits for no compiler."""
    backend = devices.backend_of("cpu")

    def compile(_, graph, weights=()):
        verify(graph)
        return Interpreter(prepared(graph), backend)

    def compile_family(_, graph, weights=()):
        verify(graph)
        return lambda point: compile(_, resized(graph, lambda size: value_at(point, size)))

    with monkeypatch.context() as patch:
        patch.setattr(type(backend), "compile", compile)
        patch.setattr(type(backend), "compile_family", compile_family)
        yield


def with_gradients(function):
    """Also returns the gradient for each float argument, from weights that differ by position."""

    def run(*args):
        args = [x.require_grad() if x.dtype.is_float else x for x in args]
        result = function(*args)
        leaves = [y for _, y in tree.walk(result) if isinstance(y, singe.Tensor) and y.tracked]
        if not leaves:
            return result, []
        ramps = (singe.arange(y.size).reshape(y.shape) % 7 - 2.5 for y in leaves)
        grads = sum((y * ramp).sum() for y, ramp in zip(leaves, ramps, strict=True)).backward()
        return result, [grads.get(x) for x in args if x.tracked]

    return run


def assert_same(found, expected, rtol=1e-5, atol=1e-5):
    pairs = zip(tree.walk(found), tree.walk(expected), strict=True)
    for (path, x), (_, y) in pairs:
        if isinstance(y, singe.Tensor):
            assert (x.shape, x.dtype) == (y.shape, y.dtype), path
            assert all(type(size) is int for size in x.shape)
            np.testing.assert_allclose(x.numpy(), y.numpy(), rtol=rtol, atol=atol, err_msg=path)
        else:
            assert type(x) is type(y) and x == y, path


def programs_needed(function, shapes, points, make=None):
    """Check it at each point. A string in one of the `shapes` names a free axis."""
    axes = [[n if isinstance(n, str) else None for n in shape] for shape in shapes]
    compiled = singe.jit(
        lambda *args: function(*args), free_axes={f"args.{n}": x for n, x in enumerate(axes)}
    )
    rng = np.random.default_rng(0)
    for point in points:
        sizes = [[point.get(n, n) for n in shape] for shape in shapes]
        arrays = make(rng, sizes) if make else [rng.standard_normal(shape) for shape in sizes]
        args = [singe.tensor(array) for array in arrays]
        singe.seed(1)
        expected = function(*args)
        singe.seed(1)
        assert_same(compiled(*args), expected)
    return compiled
