"""Random programs of nested loops, branches and maps, which must agree with plain Python loops.

For a long search: python tests/support/random_loops.py FIRST_SEED LAST_SEED [DEVICE]

It prints each seed that fails, and its progress on stderr. The device `torch` needs no compiling.
"""

import contextlib
import copy
import functools
import operator
import os
import sys
from unittest import mock

import numpy as np

import singe
from singe import nn
from singe.compiler.cpu.runtime import thread_pool
from singe.graph import tracing

if __package__:
    from support import loops, random_graphs
else:
    import loops
    import random_graphs

small = random_graphs.small

FREE_AXES = {"x": ("rows", "columns")}
DEEPEST = 3


class Program(random_graphs.Program):
    """One function body. Its choices follow from its seed, so every call of it makes the same.

    Values are small whole numbers, as in `random_graphs`. `xp` is singe, or the Python loops.
    """

    def __init__(self, seed, draws=True):
        self.draws = draws
        self.seed, self.finite, self.rng = seed, True, np.random.default_rng(seed)
        self.is_free, self.is_large = seed % 5 == 1, seed % 20 == 2
        self.dtype = self.pick([singe.float32] * 3 + [singe.float64])
        self.order = self.pick([0, 1, 1, 1, 2])
        self.has_state = self.order == 1 and self.chance(0.3)
        self.width = self.pick([33, 70] if self.is_large else [1, 2, 3, 4, 5, 8, 17])
        rows = [self.pick([1, 2, 3, 3, 4] * 6 + [0]) for _ in "rc"]
        self.shapes = [(*rows, *[self.pick([60, 130])] * self.is_large, self.width)]
        if self.is_free:
            self.shapes = [(*sizes, self.width) for sizes in self.pick(_FREE_SIZES)]

    def inputs(self, shape, device, *, whole=True):
        rng, width = np.random.default_rng([self.seed, *shape]), self.width
        arrays = [rng.integers(-3, 4, own) for own in (shape, (width,), (5, width))]
        is_kept = rng.random((width, width)) < 2 / width  # or gradients would grow too fast
        arrays.append(rng.integers(-1, 2, (width, width)) * is_kept)
        noise = 0 if whole else 0.3
        return [singe.tensor(a + noise * rng.random(a.shape), self.dtype, device) for a in arrays]

    def __call__(self, xp, x, bias, table, weight):
        self.rng = np.random.default_rng([self.seed, 1])
        self.xp, self.depth, self.may_draw, self.watched = xp, 0, self.draws, []
        leaves = [y.require_grad() if self.order else y for y in (x, bias, table, weight)]
        x, self.bias, self.table, self.matrix = leaves
        self.values, self.state = [x], nn.State(singe.zeros_like(bias))
        self.extend(0, 1)
        self.apply(self.pick(TRANSFORMS), self.values[-1])
        self.extend(0, 1)
        results = [self.values[-1], *(y for y in self.values[1:-1] if self.chance(0.3))]
        found = list(results)
        if self.has_state:
            grads = sum(y.sum() for y in [*found, self.bias]).backward()
            results.append(self.state._after(list(grads._updates)))
        for order in range(self.order, 0, -1):
            factors = [pattern(y) + y if order > 1 else pattern(y) for y in found]
            loss = sum(map(singe.sum, map(operator.mul, found, factors))) + self.bias.sum()
            found = loops.gradients(loss, leaves, create_graph=order > 1)
            results += found
        return [y.detach() for y in results]

    def chance(self, probability):
        return self.rng.random() < probability

    def extend(self, least, most):
        for _ in range(self.rng.integers(least, most + 1)):
            x = self.pick(self.values[-2:] if self.chance(0.8) else self.values)
            is_nested = self.depth < DEEPEST and self.chance(0.4 - 0.1 * self.depth)
            is_other = not self.is_free and not self.is_large and self.chance(0.2)
            step = self.pick(TRANSFORMS if is_nested else [any_op] if is_other else STEPS)
            self.apply(step, x)

    def apply(self, step, x):
        y = step(self, x)
        if self.has_state:
            # Every value feeds the next, since a trace counts an update that only may be used.
            total = y.detach().sum(tuple(range(y.ndim - 1))) % 3
            y = self.state.update(y + 0 * self.values[-1].sum(), scale=-1, add=total)
        self.values.append(y)

    def output(self, outputs):
        """One of a transform's. The first carries every state update of its body."""
        return outputs[0] if self.has_state else self.pick(outputs)

    def function(self, body, *, may_draw=True):
        """`body(p, *args)` as a function of the args. It may use every value that exists now."""
        seed, values = self.rng.integers(2**32), list(self.values)

        def call(*args):
            inner = copy.copy(self)
            inner.rng, inner.values, inner.watched = np.random.default_rng(seed), list(values), []
            inner.depth, inner.may_draw = self.depth + 1, self.may_draw and may_draw
            return body(inner, *args)

        return call

    def results(self, given, likes):
        """Some steps from the given values, and then a value in the shape of each of `likes`."""
        first = len(self.values)
        self.values += given
        self.extend(1, 2)
        own = [self.values[-1], *(self.pick(self.values[first:]) for _ in likes[1:])]
        return [fitted(y, like.shape) for y, like in zip(own, likes, strict=True)]

    def has_items(self, x):
        """Whether to loop over its first axis. A long one would take too long in Python."""
        return x.ndim > 1 + self.is_large

    def other(self, x):
        return fitted(self.pick(self.values[-4:] if self.chance(0.7) else self.values), x.shape)

    def partner(self, x):
        return self.fresh(x.shape[-1:], x) if self.chance(0.3) else self.other(x)


_FREE_SIZES = [
    [(3, 2), (1, 3), (2, 4)],
    [(2, 3), (4, 1), (3, 2)],
    [(1, 1), (2, 5)],
    [(2, 3), (1, 18)],
]


def fitted(x, shape):
    """The elements of x, cut short or repeated as `np.resize` does."""
    if x.shape == shape[len(shape) - x.ndim :]:
        return singe.broadcast_to(x, shape)
    zeros = singe.zeros(shape, dtype=x.dtype)
    if not x.size:
        return zeros
    if x.shape[x.ndim - len(shape) :] == shape:
        return x[(0,) * (x.ndim - len(shape))]
    return x.reshape(-1)[singe.arange(zeros.size) % x.size].reshape(shape)


def pattern(x):
    return (singe.arange(x.size) % 3 - 1).astype(x.dtype).reshape(x.shape) + (x.ndim == 0) * 2


def whole_number(x, limit):
    return abs(x.detach()).sum().astype(singe.int64) % limit


# Steps. They keep the shape, and make no choice by the sizes of the leading axes.


def elementwise(p, x):
    return small(p.pick([operator.add, operator.sub, operator.mul])(x, p.partner(x)))


def select(p, x):
    return singe.where(x < p.partner(x), -x, p.partner(x))


def linear(p, x):
    y = p.pick([lambda: x @ p.matrix, lambda: nn.linear(x, p.matrix, p.bias)])()
    return y % 5 - 2


def attend(p, x):
    y = p.other(x)
    return (x @ y.mT % 3 - 1) @ x % 3 if x.ndim > 1 else x * (x @ y % 2)


def look_up(p, x):
    ids = abs(x.detach()).sum(-1).astype(singe.int64) % 5
    return small(x + p.table[ids])


def read_and_write(p, x):
    if not x.size:
        return x
    source, target = (whole_number(y, x.shape[0]) for y in (x, p.other(x) + 1))
    return p.pick([lambda: small(x - x[source]), lambda: x.at[target].set(-x[source])])()


def along_an_axis(p, x):
    axis = int(p.rng.integers(x.ndim))
    options = [
        lambda: singe.flip(x, axis=axis),
        lambda: singe.concat([x[1:], x[:1]]),
        lambda: x + x.sum(axis, keepdims=True),
        lambda: singe.cumulative_sum(x, axis=axis),
        lambda: x + pattern(x) + x.shape[axis],
    ]
    return p.pick(options)() % 7 - 3


def draw(p, x):
    return singe.where(singe.random.bernoulli(x.shape, 0.6), x, 1) if p.may_draw else x


def any_op(p, x):
    """One of the steps of `random_graphs`, on a shape of its choice."""
    step = p.pick([step for step in random_graphs.STEPS if step is not random_graphs.random])
    return fitted(small(step(p, x)), x.shape)


STEPS = [elementwise, elementwise, select, linear, linear, attend, look_up, read_and_write]
STEPS += [along_an_axis, draw]


# Transforms.


def scan(p, x):
    is_over_x = p.has_items(x) and p.chance(0.7)
    like = x.sum(0) % 3 if is_over_x else x
    init = [like, *(p.other(like) for _ in range(p.rng.integers(3)))]
    init = [y.detach() if p.chance(0.2) else y for y in init]
    xs = [x, p.other(x)][: p.rng.integers(1, 3)] if is_over_x else []
    length = None if is_over_x else p.pick([1, 2, 2, 3] * 5 + [0])
    order = p.rng.permutation(len(init))
    kept = [n for n in range(1, len(init)) if p.chance(0.4)]

    def step(p, carry, rows):
        y, *new = p.results([*carry[::-1], *rows], [like] * (1 + len(init)))
        new = [small(y + carry[0]), *(carry[n] if n in kept else new[n] for n in order if n)]
        return [new[n] for n in order], y

    ends, ys = p.xp.scan(p.function(step), init, xs, length=length, reverse=p.chance(0.4))
    ys = ys if is_over_x else ys.sum(0)
    return singe.broadcast_to(p.output([ys, p.pick(ends), ys + ends[0]]) % 7 - 3, x.shape)


def poison(p, x, is_chosen):
    """Harmless in a body that is meant to run. Otherwise, NaN and a bad index."""
    if p.chance(0.3):
        x = x * singe.where(is_chosen, 1, singe.nan).astype(x.dtype)
    return small(x + p.table[singe.where(is_chosen, 1, 99)]) if p.chance(0.2) else x


def while_loop(p, x):
    limit = whole_number(p.other(x), 4)

    def step(p, carry):
        count, y, z = carry
        y, z = p.results([z, poison(p, y, count < limit)], [y, z])
        return count + 1 + whole_number(y, 2), y, z

    init = singe.tensor(0), x, p.other(x)
    most = p.pick([3, 5]) if p.order or p.depth or p.chance(0.5) else None
    count, *ends = p.xp.while_loop(lambda c: c[0] < limit, p.function(step), init, max_steps=most)
    return small(p.output(ends) + count)


def cond(p, x):
    pred = whole_number(p.other(x), 2) == 0

    def branch(is_chosen):
        if p.chance(0.15):
            return lambda y: (y, singe.zeros_like(y))
        return p.function(lambda p, y: tuple(p.results([poison(p, y, is_chosen)], [y, y])))

    first, second = p.xp.cond(pred, branch(pred), branch(~pred), x)
    return small(first + second) if p.chance(0.3) else first


def vmap(p, x):
    if not p.has_items(x):
        return cond(p, x)
    axis = 0 if p.is_large else int(p.rng.integers(x.ndim - 1))
    out_axis, draws = int(p.rng.integers(x.ndim)), p.may_draw and p.chance(0.4)
    shared = p.other(x).sum(axis) % 3

    def item(p, y, z, shared):
        first, second = p.results([shared, z, draw(p, y)], [y, y])
        return first, second, -shared

    f = p.function(item, may_draw=draws)
    options = {"draws": draws} if p.xp is loops else {}
    mapped = p.xp.vmap(f, (axis - x.ndim, 0, None), (out_axis, axis, None), **options)
    first, second, same = mapped(x, singe.moveaxis(p.other(x), axis, 0), shared)
    first = singe.moveaxis(first, out_axis, axis)
    return small(first + second + singe.expand_dims(same, axis=axis)) if p.chance(0.4) else first


def checkpoint(p, x):
    return p.output(p.xp.checkpoint(p.function(lambda p, y: p.results([y], [y, y])))(x))


def jvp(p, x):
    f = p.function(lambda p, y: p.results([y], [y])[0])
    y, tangent = singe.jvp(f, (x,), (p.other(x),))
    return small(y + tangent)


def jacobian(p, x):
    def two_sums(p, y):
        (y,) = p.results([y], [y])
        return singe.stack([y.sum(), (y * pattern(y)).sum()]), y

    rows, y = singe.jacobian(p.function(two_sums), has_aux=True)(x)
    return small(y + rows[0] - rows[1])


def gradient(p, x):
    x = (x + 1).require_grad()
    y = p.function(lambda p, y: p.results([y], [y])[0])(x)
    return small(y + singe.grad((x * y).sum(), x, create_graph=True))


TRANSFORMS = [*[scan, scan, scan, vmap, vmap, while_loop, cond, checkpoint] * 2, jvp, jvp]
TRANSFORMS += [jacobian, gradient]


def outcome(function, seed, inputs):
    singe.seed(seed)
    return function(*inputs), singe.random.state()


@functools.cache
def _pool(threads):
    return thread_pool.ThreadPool()


@contextlib.contextmanager
def on_threads(threads):
    with (
        mock.patch.dict(os.environ, SINGE_THREADS=str(threads)),
        mock.patch.object(thread_pool, "current", _pool(threads)),
    ):
        yield
        assert thread_pool.current.threads == threads


def bits_with(threads, program, function):
    """Values that are not whole make the order of every sum show."""
    with on_threads(threads):
        inputs = program.inputs(program.shapes[0], "cpu", whole=False)
        results, _ = outcome(singe.jit(function), program.seed, inputs)
    return [y.numpy().tobytes() for y in results]


def check(seed, device="cpu"):
    program = Program(seed)

    def function(x, bias, table, weight):
        call = functools.partial(program, singe, x, bias, table, weight)
        return tracing.unwatched(call, ())  # following its bytecode would double the time

    options = {"free_axes": FREE_AXES} if program.is_free else {}
    compiled = singe.jit(function, **options)
    for shape in program.shapes:
        singe.set_default_device("numpy")
        inputs = program.inputs(shape, "numpy")
        expected, state = outcome(functools.partial(program, loops), seed, inputs)
        singe.set_default_device(device)
        for own in (compiled, function)[: 2 if shape is program.shapes[0] else 1]:
            results, found = outcome(own, seed, program.inputs(shape, device))
            random_graphs.assert_same(results, expected)
            assert found == state
    if program.is_large and device == "cpu":
        assert bits_with(1, program, function) == bits_with(3, program, function)


if __name__ == "__main__":
    on_device = functools.partial(check, device=(sys.argv[3:] or ["cpu"])[0])
    sys.exit(random_graphs.search(*map(int, sys.argv[1:3]), on_device) > 0)
