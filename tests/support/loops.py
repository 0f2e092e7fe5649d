"""The transforms as plain Python loops, for tests to compare with."""

import sys

import numpy as np

import singe
from singe.core import tree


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


def scan(f, carry, xs=None, *, length=None, reverse=False):
    ys = {}
    for time in range(length or count(xs))[:: -1 if reverse else 1]:
        carry, ys[time] = f(carry, item(xs, time))
    return carry, stacked([ys[time] for time in sorted(ys)])


def while_loop(cond, body, carry, *, max_steps=None):
    while cond(carry):
        carry = body(carry)
    return carry


def cond(pred, if_true, if_false, *operands):
    return (if_true if pred else if_false)(*operands)


def vmap(f):
    return lambda *args: stacked([f(*item(args, number)) for number in range(count(args))])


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
