"""The transforms as plain Python loops, for tests to compare with."""

import sys

import numpy as np

import singe
from singe.core import tree
from singe.tensor.random import stream


def stacked(items):
    columns = iter(zip(*([x for _, x in tree.walk(item)] for item in items), strict=True))

    def stack(_, leaf):
        column = next(columns)
        return singe.stack(column) if isinstance(leaf, singe.Tensor) else leaf

    return tree.map_leaves(items[0], stack)


def item(value, number):
    return tree.map_leaves(value, lambda _, x: x[number] if isinstance(x, singe.Tensor) else x)


def count(value):
    return next(len(x) for _, x in tree.walk(value) if isinstance(x, singe.Tensor))


def no_items(f, xs):
    """Empty stacks of what `f` gives for an item."""
    state = singe.random.state()
    like = f(tree.map_leaves(xs, lambda _, x: x.sum(0) if isinstance(x, singe.Tensor) else x))
    singe.random.set_state(state)
    return tree.map_leaves(like, lambda _, y: y.detach()[None][:0])


def scan(f, carry, xs=None, *, length=None, reverse=False):
    ys, length = {}, count(xs) if length is None else length
    if not length:
        return carry, no_items(lambda x: f(carry, x)[1], xs)
    for time in range(length)[:: -1 if reverse else 1]:
        carry, ys[time] = f(carry, item(xs, time))
    return carry, stacked([ys[time] for time in sorted(ys)])


def while_loop(cond, body, carry, *, max_steps=None):
    while cond(carry):
        carry = body(carry)
    return carry


def cond(pred, if_true, if_false, *operands):
    return (if_true if pred else if_false)(*operands)


def vmap(f, in_axes=0, out_axes=0, *, draws=False):
    """The axes are ints or None, or tuples of those. If `f` `draws`, each item gets a seed."""

    def mapped(*args):
        axes = in_axes if isinstance(in_axes, tuple) else [in_axes] * len(args)
        own = {n: moved(args[n], axis, 0) for n, axis in enumerate(axes) if axis is not None}
        words = stream.draw_bits((count(own), 2), None).tolist() if draws else []
        state, results = singe.random.state(), []

        def call(items):
            return f(*(items.get(n, x) for n, x in enumerate(args)))

        for number in range(count(own)):
            if draws:
                singe.random.set_state((words[number][0] << 32 ^ words[number][1], 0))
            results.append(call(item(own, number)))
        if draws:
            singe.random.set_state(state)
        stacks = stacked(results) if results else no_items(call, own)
        if not isinstance(out_axes, tuple):
            return moved(stacks, 0, out_axes)
        first = results[0] if results else call(tree.map_leaves(own, lambda _, x: x.sum(0)))
        singe.random.set_state(state if draws or not results else singe.random.state())
        return tuple(
            first[n] if axis is None else moved(stacks[n], 0, axis)
            for n, axis in enumerate(out_axes)
        )

    return mapped


def moved(value, source, target):
    if source == target:
        return value
    return tree.map_leaves(value, lambda _, x: singe.moveaxis(x, source, target))


def checkpoint(f):
    return f


def assert_same(found, expected, tolerance=1e-5):
    """Nested values agree in structure, shapes, types and values."""
    ours, theirs = (dict(tree.walk(value)) for value in (found, expected))
    assert ours.keys() == theirs.keys()
    for path, x in ours.items():
        if isinstance(x, singe.Tensor):
            wanted = np.asarray(theirs[path])
            np.testing.assert_allclose(
                x.numpy(), wanted, tolerance, tolerance, err_msg=path, strict=True
            )
        elif not isinstance(x, singe.ParamId):
            assert x == theirs[path], path


def assert_as_in_python(mode, function, *args, tolerance=1e-5):
    """`function(transforms, *args)` gives the same, and leaves the same random state."""
    singe.seed(7)
    expected = function(sys.modules[__name__], *args), singe.random.state()
    singe.seed(7)
    found = mode.run(lambda *args: function(singe, *args), *args), singe.random.state()
    assert_same(found, expected, tolerance)
    return found[0]


def gradients(loss, *wanted, create_graph=False):
    grads = loss.backward(create_graph=create_graph)
    leaves = (x for _, x in tree.walk(wanted) if isinstance(x, singe.Tensor) and x.tracked)
    return [grads.get(x, singe.zeros_like(x)) for x in leaves]
