"""Random programs, whose compiled and uncompiled results must agree.

For a long search: python tests/support/random_graphs.py FIRST_SEED LAST_SEED

It prints each seed that fails, and its progress on stderr.
"""

import math
import operator
import sys

import numpy as np

import singe
from singe import nn
from singe.backends import devices
from singe.compiler.cpu import target
from singe.core.ops import Op, Window
from singe.tensor.dispatch import apply
from singe.tensor.ops import along_axis, windows

SIZES = [1, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 17, 24, 33, 40, 70, 130, 600, 1100]
MOST_ELEMENTS = 60_000
SEEDS_PER_REPORT = 250


class Program:
    """Replays one sequence of random choices on whatever tensors it is given.

    Values are small whole numbers, so every sum is exact in any order, and a comparison never
    hangs on rounding. The results must therefore be equal, not close. That holds for a half type
    too, if each op rounds its exact result once. Unless the program is `finite`, some of its
    tensors hold a few infinities and NaNs.
    """

    def __init__(self, seed, finite=True, steps=None):
        self.seed, self.finite, self.steps = seed, finite, steps or STEPS
        self.rng = np.random.default_rng(seed)
        types = [singe.float32] * 5 + [singe.float16, singe.bfloat16] * 2
        types += [singe.float64, singe.int32, singe.int64]
        self.specs = [(self.shape(), self.pick(types)) for _ in range(self.rng.integers(1, 4))]

    def inputs(self, device):
        rng = np.random.default_rng(self.seed)
        inputs = [self.drawn(rng, 3, shape, dtype, device) for shape, dtype in self.specs]
        if rng.random() < 0.3:
            inputs.append(inputs[0] if rng.random() < 0.5 else inputs[0].reshape(-1)[::-1])
        return inputs

    def __call__(self, inputs):
        self.rng = np.random.default_rng([self.seed, 1])
        tracked = [x.require_grad() if x.dtype.is_float else x.detach() for x in inputs]
        self.values, self.watched = list(tracked), []
        for _ in range(self.rng.integers(3, 14)):
            recent = self.values[-3:] if self.rng.random() < 0.7 else self.values
            y = self.pick(self.steps)(self, self.pick(recent))
            if y.size <= MOST_ELEMENTS:
                self.values.append(y if self.finite or self.rng.random() < 0.5 else encoded(y))
        results = [self.values[-1], *(x for x in self.values if self.rng.random() < 0.25)]
        results += self.watched
        last = self.values[-1]
        if last.tracked and self.rng.random() < 0.7:
            grads = last.backward(self.fresh(last.shape, last))
            results += [x + grads[x] for x in tracked if x in grads]
        return [x.detach() for x in results]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self, rank=None):
        rank = self.rng.integers(0, 5) if rank is None else rank
        while True:
            shape = tuple(0 if self.rng.random() < 0.01 else self.pick(SIZES) for _ in range(rank))
            if math.prod(size or 1 for size in shape) <= MOST_ELEMENTS:
                return shape

    def drawn(self, rng, most, shape, dtype, device):
        values = np.array(rng.integers(-most, most + 1, shape))
        if dtype.is_float and not self.finite and rng.random() < 0.5:
            values = with_non_finite(rng, values)
        return singe.tensor(values, dtype, device)

    def fresh(self, shape, like, most=2):
        return self.drawn(self.rng, most, shape, like.dtype, like.device)

    def weight(self, shape, like):
        """In a half type, large enough for a few products to add up to a number that it rounds."""
        most = self.pick([2, 250]) if like.dtype.is_half and like.size < 5000 else 2
        return self.fresh(shape, like, most)

    def wrapped(self, total):
        """A sum made small again. It may be a result too, since later steps can hide its faults."""
        if self.rng.random() < 0.5 and total.size <= MOST_ELEMENTS:
            self.watched.append(total)
        if self.finite or not total.dtype.is_float:
            return total % 5
        return singe.where(singe.isinf(total), total, total % 5)

    def partner(self, x):
        """Another value that broadcasts against x."""
        alike = [y for y in self.values if y.size == x.size and y is not x]
        if alike and self.rng.random() < 0.6:
            return self.pick(alike).reshape(x.shape)
        shape = [size if self.rng.random() < 0.6 else 1 for size in x.shape]
        return self.fresh(shape[self.rng.integers(len(shape) + 1) :], x)

    def axes(self, x):
        return [axis for axis in range(x.ndim) if self.rng.random() < 0.5]


def with_non_finite(rng, values):
    """Only a few, since each spreads through every sum that it enters."""
    values = values.astype(np.float64)
    count = min(rng.integers(1, 4), values.size)
    special = rng.choice([np.inf, -np.inf, np.nan], count, p=[0.4, 0.4, 0.2])
    values.flat[rng.choice(values.size, count, replace=False)] = special
    return values


def encoded(x):
    """Numbers in place of NaN and the infinities, so that results don't end up all NaN."""
    return singe.where(singe.isnan(x), 4, small(x)) if x.dtype.is_float else x


def small(x):
    """Keep values, and the gradients through them, far from where float32 has to round."""
    return singe.clip(x, -5, 5)


def elementwise(p, x):
    op = p.pick([operator.add, operator.sub, operator.mul, operator.mod, operator.floordiv])
    y = p.partner(x)
    return small(op(x, y if op in (operator.add, operator.sub, operator.mul) else abs(y) + 1))


def select(p, x):
    return singe.where(
        p.pick([operator.lt, operator.eq, operator.ge])(x, p.partner(x)), -x, p.partner(x)
    )


def cast(p, x):
    narrow = p.pick(
        [singe.int8, singe.int16, singe.bool, singe.float16, singe.bfloat16, singe.float64]
    )
    # Untracked, since a gradient would be rounded to the narrow type.
    return x.detach().astype(narrow).astype(x.dtype) + x


def reshape(p, x):
    shape, rest = [], x.size
    for _ in range(p.rng.integers(0, 4)):
        shape.append(p.pick([n for n in range(1, min(rest, 200) + 1) if rest % n == 0] or [2]))
        rest //= shape[-1]
    return x.reshape([int(n) for n in p.rng.permutation([*shape, rest])])


def permute(p, x):
    return singe.permute_dims(x, p.rng.permutation(x.ndim))


def slice_(p, x):
    def part(size):
        start, stop = (p.pick([None, None, int(p.rng.integers(-size - 1, size + 1))]) for _ in "ab")
        piece = slice(start, stop, p.pick([1, 1, 1, 2, 3, -1, -2]))
        return piece if range(size)[piece] or p.rng.random() < 0.05 else slice(None)

    return x[tuple(map(part, x.shape))]


def broadcast(p, x):
    return singe.broadcast_to(
        x, (p.pick([1, 2, 3]), *(p.pick([1, 5]) if n == 1 else n for n in x.shape))
    )


def concat(p, x):
    if not x.ndim:
        return x
    other = singe.broadcast_to(p.partner(x), x.shape)
    return singe.concat([x, other, x][: p.rng.integers(2, 4)], axis=p.rng.integers(x.ndim))


def reduce(p, x):
    axes, keep = p.axes(x), p.rng.random() < 0.5
    if not x.size or p.rng.random() < 0.6:
        return x.sum(axes, keepdims=keep, dtype=x.dtype) % 7
    # Untracked, since ties share a gradient in fractions.
    return p.pick([singe.max, singe.min])(x.detach(), axis=axes, keepdims=keep)


def normalize(p, x):
    """Two rounds of sums that each feed back into the rows, as in softmax or layer norm."""
    axes = p.axes(x)
    centred = x - x.detach().sum(axes, keepdims=True, dtype=x.dtype) % 3
    return small(centred + abs(centred).detach().sum(axes, keepdims=True, dtype=x.dtype) % 2)


def argmax(p, x):
    return x.argmax(p.rng.integers(x.ndim)).astype(x.dtype) % 5 if x.ndim and x.size else x


def matmul(p, x):
    if not x.ndim or x.size * max(x.shape) > 100 * MOST_ELEMENTS:
        return x
    columns = p.pick([n for n in SIZES if n * x.size <= 100 * MOST_ELEMENTS])
    batch = x.shape[-3:-2] if p.rng.random() < 0.3 else ()
    options = [
        lambda: x @ p.weight((*batch, x.shape[-1], columns), x),
        lambda: x @ p.weight((*batch, columns, x.shape[-1]), x).mT,
        lambda: x @ x.mT if x.ndim > 1 else x @ x,
        lambda: x.mT @ x if x.ndim > 1 else x @ x,
    ]
    return p.wrapped(p.pick(options)())


def is_image(x):
    return x.dtype.is_float and x.ndim >= 2 and 0 < x.size <= 20_000


def convolve(p, x):
    if not is_image(x):
        return x
    x = x.reshape(-1, *(1, *x.shape)[-3:])
    groups = p.pick([n for n in (1, 1, 2, 3, x.shape[1]) if x.shape[1] % n == 0])
    stride, dilation = ([p.pick([1, 1, 2, 3]) for _ in "hw"] for _ in "sd")
    padding = [p.pick([0, 0, 1, 2, 4]) for _ in "hw"]
    kernel = [
        min(p.pick([1, 2, 3, 5]), (size + 2 * pad - 1) // gap + 1)
        for size, pad, gap in zip(x.shape[2:], padding, dilation, strict=True)
    ]
    if p.rng.random() < 0.4:
        window = Window(tuple(stride), tuple((pad, pad) for pad in padding), tuple(dilation))
        unfolded = windows.unfold(x, tuple(kernel), window)
        return p.pick([lambda y: y, lambda y: p.wrapped(windows.fold(-y, x.shape, window))])(
            unfolded
        )
    weight = p.weight(
        (groups * p.pick([1, 3, 8, 19]), x.shape[1] // groups, *kernel), x
    ).require_grad()
    y = nn.conv2d(x, weight, None, stride, padding, dilation, groups)
    if p.rng.random() < 0.3:
        return p.wrapped(singe.grad((y * p.fresh(y.shape, y)).sum(), weight))
    return p.wrapped(y)


def convolve_transposed(p, x):
    if not is_image(x):
        return x
    rank = p.pick([1, 2])
    x = x.reshape(-1, *(1, *x.shape)[-1 - rank :])
    groups = p.pick([n for n in (1, 1, 1, 2, 3, x.shape[1]) if x.shape[1] % n == 0])
    kernel, stride, dilation, padding, extra = zip(
        *(transposed_axis(p, size) for size in x.shape[2:]), strict=True
    )
    results = x.size // x.shape[1] * groups * math.prod(stride)
    channels = p.pick([n for n in (1, 3, 8, 19) if n * results <= MOST_ELEMENTS] or [1])
    weight = p.weight((x.shape[1], channels, *kernel), x).require_grad()
    function = nn.conv_transpose1d if rank == 1 else nn.conv_transpose2d
    y = function(x, weight, None, stride, padding, extra, groups, dilation)
    if p.rng.random() < 0.2:
        return p.wrapped(singe.grad((y * p.fresh(y.shape, y)).sum(), weight))
    return p.wrapped(y)


def transposed_axis(p, size):
    """The taps, stride, dilation, padding and output padding, which leave a size of 1 or more."""
    taps, stride, gap = p.pick([1, 2, 3, 3, 5]), p.pick([1, 2, 2, 3]), p.pick([1, 1, 2, 3])
    extra = int(p.rng.integers(max(stride, gap)))
    most = ((size - 1) * stride + gap * (taps - 1) + extra) // 2
    return taps, stride, gap, min(p.pick([0, 0, 1, 2, 4]), most), extra


def resample(p, x):
    if not is_image(x):
        return x
    x, taps, stride = x.reshape(-1, *(1, *x.shape)[-3:]), p.pick([2, 3]), p.pick([1, 2, 3])
    options = [
        lambda: nn.max_pool2d(x, taps, stride, 1),
        lambda: p.wrapped(nn.avg_pool2d(x, taps, stride, 1, divisor_override=1)),
        lambda: nn.interpolate(x, scale_factor=p.pick([1.5, 2.0])),
        lambda: nn.pad(x, (1, 0, 1, 1), p.pick(["constant", "replicate", "circular"])),
    ]
    return p.pick(options)()


def index_for(p, x, axis, count):
    shape = [size if p.rng.random() < 0.4 else 1 for size in x.shape]
    shape[axis] = count
    return singe.tensor(p.rng.integers(x.shape[axis], size=shape), device=x.device)


def gather(p, x):
    if not x.ndim or not x.size:
        return x
    axis = p.rng.integers(x.ndim)
    count = p.pick([n for n in SIZES if n * x.size <= MOST_ELEMENTS * x.shape[axis]] or [1])
    return along_axis.gather(x, index_for(p, x, axis, count), int(axis))


def scatter(p, x):
    if not x.ndim or not x.size:
        return x
    axis = int(p.rng.integers(x.ndim))
    write = p.pick([along_axis.scatter, along_axis.scatter_add])
    base = singe.broadcast_to(p.partner(x).astype(x.dtype), x.shape)
    return p.wrapped(write(base, index_for(p, x, axis, x.shape[axis]), x, axis))


def walk(p, x):
    if not x.ndim:
        return x
    op, dtype = p.pick([(Op.ARGSORT, singe.int64), (Op.CUMULATIVE_SUM, x.dtype)])
    walked = apply(op, (x,), x.shape, dtype, int(p.rng.integers(x.ndim)))
    return (walked % 5).astype(x.dtype)


def random(p, x):
    return singe.where(singe.random.bernoulli(x.shape, 0.4, device=x.device), x, 1)


def count(p, x):
    return x + (singe.arange(x.size, device=x.device) % 3).reshape(x.shape[::-1]).astype(
        x.dtype
    ).reshape(x.shape)


STEPS = [
    *[elementwise, reshape, permute, slice_, reduce, matmul] * 2,
    *[select, cast, broadcast, concat, normalize, argmax, convolve, random, count],
    *[gather, scatter, walk, convolve, convolve_transposed, convolve_transposed, resample],
]


def assert_same(results, expected):
    """Equal, with the same NaNs and infinities, unless values are too large to add exactly."""
    for result, reference in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (reference.shape, reference.dtype)
        found, wanted = (x.numpy().astype(np.float64) for x in (result, reference))
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(found, wanted, 0, 0 if largest < 2**17 else 1e-5 * largest)


def check(seed):
    program = Program(seed, finite=seed % 5 < 3)
    singe.seed(seed)
    expected = program(program.inputs("numpy"))
    kept = program.inputs("cpu")
    singe.seed(seed)
    assert_same(program(kept), expected)  # large ops have kernels of their own
    # Results of a program, whose memory can be reused, beside views that must be spared.
    donated = singe.jit(lambda inputs: [singe.maximum(x, x - 1) for x in inputs])(kept)
    spared = donated[-1].reshape(-1) if seed % 3 == 0 else kept[-1].reshape(-1)
    for inputs, donate in ((kept, ()), (donated, "inputs")):
        singe.seed(seed)
        assert_same(singe.jit(program, donate=donate)(inputs), expected)
    for x, original in zip(
        [*kept, spared], [*(originals := program.inputs("numpy")), originals[-1]], strict=True
    ):
        assert_same([x.reshape(-1)], [original.reshape(-1)])


def search(first, last, check=check):
    """Returns how many seeds failed."""
    failures = 0
    for seed in range(first, last):
        lanes = (4, 8, 16)[seed // 3 % 3]
        chosen = target.host()._replace(lanes=lanes, registers=16 if lanes == 8 else 32)
        devices.backend_of("cpu").target = chosen
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}, {lanes} lanes: {error!r:.300}", flush=True)
        if (done := seed + 1 - first) % SEEDS_PER_REPORT == 0:
            print(f"{done} of {last - first} seeds, {failures} failed", file=sys.stderr, flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(search(*map(int, sys.argv[1:])) > 0)
