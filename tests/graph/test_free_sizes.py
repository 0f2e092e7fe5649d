"""Whatever code does with a free size, its result is right wherever its guards hold."""

import itertools
import math
import operator
import pickle
import random

import pytest

from singe.graph import free_sizes
from singe.graph.free_sizes import Assumptions, is_free, same, within_limit
from singe.graph.sizes import variable

POINTS = [{"a": a, "b": b} for a, b in itertools.product((1, 2, 3, 4, 6, 9), repeat=2)]
OPERATORS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv),
    *(operator.lt, operator.le, operator.eq, operator.ne, min, max),
    lambda x, y: abs(x) ** 0.5 - y,
    lambda x, y: x**-1 * y,
    lambda x, y: math.floor(x * 1.5) + math.ceil(y / 4),
    lambda x, y: math.ceil((x - 0.5) / -0.75) + math.floor(0.25 - x * 0.5 * y),
    lambda x, y: x if y else -x,
    lambda x, y: int(x) + y,
]


@pytest.fixture(autouse=True)
def _nothing_stays_open(monkeypatch):
    monkeypatch.setattr(free_sizes, "_open", set())


def sizes_at(point):
    known = Assumptions(point)
    return known, [known.size(variable(name)) for name in point]


def outcome(seed, sizes):
    rng, values = random.Random(seed), [*sizes, *sizes, 1, 2, 4, -3]
    try:
        for _ in range(5):
            values.append(
                rng.choice(OPERATORS)(rng.choice(values[-3:] + sizes), rng.choice(values))
            )
    except ZeroDivisionError:
        return [None]
    return values


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_arithmetic_is_right_wherever_its_guards_hold(first):
    for seed in range(first, first + 100):
        traced = POINTS[seed % len(POINTS)]
        known, sizes = sizes_at(traced)
        formulas = [x.formula() if is_free(x) else lambda _, x=x: x for x in outcome(seed, sizes)]
        served = [p for p in POINTS if all(guard.holds_at(p) for guard in known.guards)]
        assert traced in served
        for point in served:
            assert [f(point) for f in formulas] == outcome(seed, list(point.values())), seed


def test_what_holds_at_every_size_leaves_no_guard():
    known, (a, b) = sizes_at({"a": 1, "b": 1})
    assert a > 0 and a * b >= b and (a + 1) // 2 <= a and a * 6 % 3 == 0 and bool(a)
    assert isinstance(a, int) and isinstance(a / 2, float)
    assert not same(a, 1) and not same((a, 2), (b, 2)) and same((a + b - b,), (a,))
    assert not known.guards


def test_a_limit_implies_later_guards():
    known, (a, b) = sizes_at({"a": 8, "b": 2})
    assert within_limit(1, (a - 3) // 2) and within_limit(b, 10)
    assert (a - 4) * b != 0 and b < 12
    assert [guard.is_limit for guard in known.guards] == [True, True]


def test_sizes_that_were_found_equal_become_the_same():
    _, (a, b) = sizes_at({"a": 6, "b": 6})
    assert b == a and a % 2 == 0
    assert same(a, b) and same(b // 2 * 2, a) and not same(a, 6)


@pytest.mark.parametrize("use", [range, hash, str, repr, float, pickle.dumps, "{:d}".format])
def test_a_use_as_a_plain_int_pins(use):
    known, (a, _) = sizes_at({"a": 3, "b": 2})
    use(a)
    assert same(a, 3)
    assert [guard.line.rpartition(":")[0] for guard in known.guards] == [__file__]


def test_after_the_trace_a_size_is_a_plain_int():
    known, (a, b) = sizes_at({"a": 3, "b": 2})
    known.is_open = False
    assert type(a + b) is int and list(range(a)) == [0, 1, 2] and f"{(a, a / b)}" == "(3, 1.5)"
    assert not known.guards
