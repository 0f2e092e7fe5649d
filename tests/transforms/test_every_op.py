"""The table of ops under `vmap` and `jvp`."""

import itertools
import zlib

import numpy as np
import pytest
from support import loops
from support.loops import assert_same, gradients
from support.modes import MODES
from tensor.ops.op_table import CASES

import singe
from singe.core.errors import TraceError

ITEMS = 3


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def subsets(count):
    """Each choice of the operands to map, as `in_axes`."""
    return [axes for axes in itertools.product([0, None], repeat=count) if 0 in axes]


def operands(case, axes, rng, shapes=None):
    items = [case.arrays(rng, shapes=shapes) for _ in range(ITEMS)]
    columns = zip(axes, zip(*items, strict=True), strict=True)
    return [singe.tensor(own[0] if axis is None else np.stack(own)) for axis, own in columns]


def mapped(xp, case, axes, xs):
    """The results, and the gradients of a sum that weighs each element differently."""
    xs = [x.require_grad() if case.smooth and x.dtype.is_float else x for x in xs]
    ys = xp.vmap(lambda *items: listed(case.op(*items)), axes)(*xs)
    terms = [(y * singe.arange(y.size).reshape(y.shape).cos()).sum() for y in ys if y.tracked]
    return ys, gradients(sum(terms), xs) if terms else []


def turn_of(case, options):
    """The rows take turns at what is too slow for all of them."""
    return options[zlib.crc32(case.name.encode()) % len(options)]


@pytest.mark.parametrize("case", [case for case in CASES if case.shapes], ids=str)
def test_vmap_equals_the_python_loop_with_any_operands_mapped(case):
    rng, choices = np.random.default_rng(0), subsets(len(case.shapes))
    for shapes, axes in itertools.product([case.shapes, *case.edges], choices):
        xs = operands(case, axes, rng, shapes)
        assert_same(mapped(singe, case, axes, xs), mapped(loops, case, axes, xs))

    mode, axes = turn_of(case, [m for m in MODES if m.compiled]), turn_of(case, choices[::-1])
    singe.set_default_device(mode.device)
    xs = operands(case, axes, rng)
    found = mode.run(lambda xs: mapped(singe, case, axes, xs), xs)
    assert_same(found, mapped(loops, case, axes, xs))


@pytest.mark.parametrize("case", [case for case in CASES if not case.shapes], ids=str)
def test_tensors_are_made_under_vmap(case):
    def run(xp):
        return xp.vmap(lambda _: listed(case.op()))(singe.ones(ITEMS))

    assert_same(run(singe), run(loops))


@pytest.mark.parametrize("case", [case for case in CASES if case.smooth], ids=str)
def test_jvp_matches_finite_differences(case):
    rng, step = np.random.default_rng(1), 1e-6
    xs = [singe.tensor(array, singe.float64) for array in case.arrays(rng, singe.float64)]
    vs = [singe.tensor(rng.standard_normal(x.shape), x.dtype) for x in xs]
    ys, found = singe.jvp(lambda *xs: listed(case.op(*xs)), xs, vs)
    above, below = (
        listed(case.op(*(x + distance * v for x, v in zip(xs, vs, strict=True))))
        for distance in (step, -step)
    )
    pairs = zip(above, below, strict=True)
    assert_same(found, [(a - b) / (2 * step) if a.dtype.is_float else None for a, b in pairs])
    assert_same(ys, listed(case.op(*xs)))


@pytest.mark.parametrize(
    "op",
    [
        *(singe.nonzero, singe.unique_all, singe.unique_counts, singe.unique_inverse),
        *(singe.unique_values, lambda x: x[x > 0], lambda x: singe.repeat(x, x)),
    ],
)
def test_an_op_whose_shape_depends_on_the_data_is_refused(op):
    with pytest.raises(TraceError, match="depends on"):
        singe.vmap(op)(singe.ones((2, 3), dtype=singe.int64))


@pytest.mark.parametrize("name", sorted(set(singe.random.__all__) - {"state", "set_state"}))
def test_each_item_draws_from_a_stream_of_its_own(mode, name):
    function = getattr(singe.random, name)
    draw = {
        "bernoulli": lambda x: function(x.shape, x),
        "categorical": lambda x: function(logits=x),
        "permutation": lambda x: function(7),
        "randint": lambda x: function(x.shape, 0, 100),
    }.get(name, lambda x: function(x.shape, x))

    def run(xp, xs):
        return xp.vmap(draw, **({"draws": True} if xp is loops else {}))(xs)

    loops.assert_as_in_python(mode, run, singe.random.uniform((ITEMS, 4, 5)))
