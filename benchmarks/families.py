"""Further kinds of model, each written once for singe and PyTorch, whose layers have one spelling.

A spec builds its model from a `Library`, and gives its batches, its loss and its arithmetic.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

INNER = 3  # the passes through a layer: forward, and a gradient for each operand
FIRST = 2  # the data needs no gradient


class Library(NamedTuple):
    nn: Any
    functions: Any
    concat: Callable
    """Along axis 1."""
    derivative: Callable
    """Of a sum, in a form that can be differentiated again."""
    tracked: Callable

    def module(self, function, **parts):
        class Composed(self.nn.Module):
            def __init__(self):
                super().__init__()
                for name, part in parts.items():
                    setattr(self, name, part)

            forward = function

        return Composed()

    def mlp(self, widths, activation, **options):
        layers = [self.nn.Linear(*pair, **options) for pair in itertools.pairwise(widths)]
        between = (self.module(lambda _, x: activation(x)) for _ in layers)
        return self.nn.Sequential(*[*itertools.chain(*zip(layers, between, strict=True))][:-1])

    def residual(self, *layers):
        return self.module(lambda own, x: x + own.body(x), body=self.nn.Sequential(*layers))


def dense(widths):
    pairs = enumerate(itertools.pairwise(widths))
    return sum(m * n * (INNER if index else FIRST) for index, (m, n) in pairs)


def uneven(rng, classes, shape):
    """Labels so uneven that a few updates must lower the loss."""
    odds = 0.5 ** np.arange(classes)
    return rng.choice(classes, shape, p=odds / odds.sum())


class Family:
    """By default a classifier of float32 items."""

    peers = ("PyTorch", "torch.compile")
    peak_share = 1
    """Of the float32 peak, that its type can reach."""

    def batch(self, rng, size):
        return rng.random((size, *self.item_shape), np.float32), uneven(rng, self.classes, size)

    def loss(self, library, model, x, y):
        return library.functions.cross_entropy(model(x), y)


@dataclass(frozen=True)
class SineMlp(Family):
    widths: tuple[int, ...]
    peers = (*Family.peers, "JAX")

    item_shape = property(lambda self: self.widths[:1])
    classes = property(lambda self: self.widths[-1])

    def build(self, library):
        return library.mlp(self.widths, lambda x: x.sin())

    def multiply_adds(self):
        return dense(self.widths)


@dataclass(frozen=True)
class ActorCritic(Family):
    """Two MLPs with tanh. The actions taken are the labels, and give the returns."""

    widths: tuple[int, ...]
    peers = (*Family.peers, "JAX")

    item_shape = property(lambda self: self.widths[:1])
    classes = property(lambda self: self.widths[-1])

    def build(self, library):
        widths = self.widths, (*self.widths[:-1], 1)
        actor, critic = (library.mlp(own, lambda x: x.tanh()) for own in widths)
        return library.module(lambda own, x: (own.pi(x), own.v(x)), pi=actor, v=critic)

    def loss(self, library, model, x, y):
        logits, values = model(x)
        return library.functions.cross_entropy(logits, y) + ((values[:, 0] - y) ** 2).mean()

    def multiply_adds(self):
        return dense(self.widths) + dense((*self.widths[:-1], 1))


@dataclass(frozen=True)
class Pinn(Family):
    """The residual of Burgers' equation at points (x, t), and a fit to data, in float64."""

    widths: tuple[int, ...]
    viscosity = 0.01
    peers = ("PyTorch", "JAX")  # torch.compile has no second derivatives
    peak_share = 0.5
    item_shape = (2,)

    def build(self, library):
        return library.mlp(self.widths, lambda x: x.tanh())

    def batch(self, rng, size):
        points = rng.uniform(-1, 1, (size, 2))
        return points, 1 - np.sin(np.pi * points[:, 0])

    def loss(self, library, model, x, y):
        x = library.tracked(x)
        u = model(x)[:, 0]
        slopes = library.derivative(u.sum(), x)
        curvature = library.derivative(slopes[:, 0].sum(), x)[:, 0]
        residual = slopes[:, 1] + u * slopes[:, 0] - self.viscosity * curvature
        return (residual**2).mean() + ((u - y) ** 2).mean()

    def multiply_adds(self):
        return 4 * dense(self.widths)  # u, its slopes, and the two passes of its curvature


@dataclass(frozen=True)
class Gpt(Family):
    """Pre-norm blocks with causal attention, no dropout, and a prediction at every position."""

    tokens: int
    length: int
    layers: int
    width: int
    heads: int

    item_shape = property(lambda self: (self.length,))

    def build(self, library):
        nn, width = library.nn, self.width

        def attend(_, x):
            parts = x.reshape(len(x), self.length, 3, self.heads, -1).swapaxes(1, 3)
            query, key, value = (parts[:, :, n] for n in range(3))
            y = library.functions.scaled_dot_product_attention(query, key, value, is_causal=True)
            return y.swapaxes(1, 2).reshape(len(x), self.length, width)

        def branch(hidden, middle, narrowed):
            ends = nn.Linear(width, hidden), nn.Linear(narrowed, width)
            return library.residual(nn.LayerNorm(width), ends[0], middle, ends[1])

        blocks = []
        for _ in range(self.layers):
            blocks += [branch(3 * width, library.module(attend), width)]
            blocks += [branch(4 * width, nn.GELU(), 4 * width)]
        return library.module(
            lambda own, ids: own.body(own.tokens(ids) + own.positions.weight),
            tokens=nn.Embedding(self.tokens, width),
            positions=nn.Embedding(self.length, width),
            body=nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, self.tokens)),
        )

    def batch(self, rng, size):
        ids = uneven(rng, self.tokens, (size, self.length + 1))
        return ids[:, :-1].copy(), ids[:, 1:].flatten()

    def loss(self, library, model, x, y):
        return library.functions.cross_entropy(model(x).reshape(-1, self.tokens), y)

    def multiply_adds(self):
        """Only the half of the scores that the mask shows counts."""
        each = self.layers * (12 * self.width + self.length) + self.tokens
        return self.length * self.width * each * INNER


@dataclass(frozen=True)
class Recommender(Family):
    """An MLP on the embeddings of a user and an item."""

    users: int
    items: int
    widths: tuple[int, ...]
    sparse: bool = False
    item_shape = (2,)

    def build(self, library):
        def forward(own, ids):
            return own.mlp(library.concat([own.users(ids[:, 0]), own.items(ids[:, 1])]))

        width = self.widths[0] // 2
        users, items = (library.nn.Embedding(n, width, sparse=self.sparse) for n in self.tables)
        mlp = library.mlp(self.widths, library.functions.relu)
        return library.module(forward, users=users, items=items, mlp=mlp)

    tables = property(lambda self: (self.users, self.items))

    def batch(self, rng, size):
        return rng.integers(self.tables, size=(size, 2)), uneven(rng, self.widths[-1], size)

    def multiply_adds(self):
        return INNER * sum(map(math.prod, itertools.pairwise(self.widths)))


@dataclass(frozen=True)
class UNet(Family):
    """Two 3x3 convolutions with group norm and SiLU at each level, and a class for each pixel."""

    side: int
    channels: tuple[int, ...]
    classes: int

    item_shape = property(lambda self: (3, self.side, self.side))

    def build(self, library):
        nn = library.nn

        def convolutions(inputs, outputs):
            layers = [
                (nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())
                for n in (inputs, outputs)
            ]
            return nn.Sequential(*itertools.chain(*layers))

        def level(inputs, own, *deeper):
            if not deeper:
                return convolutions(inputs, own)
            below = nn.MaxPool2d(2), level(own, *deeper), nn.Upsample(scale_factor=2)
            skip = library.module(
                lambda own, x: library.concat([x, own.below(x)]), below=nn.Sequential(*below)
            )
            return nn.Sequential(
                convolutions(inputs, own), skip, convolutions(own + deeper[0], own)
            )

        return nn.Sequential(level(3, *self.channels), nn.Conv2d(self.channels[0], self.classes, 1))

    def batch(self, rng, size):
        images = rng.random((size, *self.item_shape), np.float32)
        return images, uneven(rng, self.classes, (size, self.side, self.side))

    def loss(self, library, model, x, y):
        return library.functions.cross_entropy(model(x), y, **self.class_axis(library))

    @staticmethod
    def class_axis(library):
        return {"axis": 1} if library.functions is library.nn else {}  # singe wants it named

    def multiply_adds(self):
        total = self.side**2 * self.channels[0] * self.classes * INNER
        for depth, (above, own, below) in enumerate(
            zip((3, *self.channels), self.channels, (*self.channels[1:], 0), strict=False)
        ):
            inputs = above * (INNER if depth else FIRST) + own * INNER
            inputs += (2 * own + below) * INNER if below else 0
            total += (self.side >> depth) ** 2 * 9 * own * inputs
        return total


@dataclass(frozen=True)
class MobileNet(Family):
    """Inverted residual blocks: 1x1 up, a depthwise 3x3 and 1x1 down, with batch norm and ReLU6."""

    side: int
    channels: tuple[int, ...]
    expansion: int
    classes: int

    item_shape = property(lambda self: (3, self.side, self.side))

    def build(self, library):
        nn = library.nn

        def normed(inputs, outputs, size=1, stride=1, groups=1):
            conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
            return conv, nn.BatchNorm2d(outputs)

        layers = [*normed(3, self.channels[0], 3, 2), nn.ReLU6()]
        for inputs, outputs in itertools.pairwise(self.channels):
            wide, stride = inputs * self.expansion, 1 if inputs == outputs else 2
            block = *normed(inputs, wide), nn.ReLU6(), *normed(wide, wide, 3, stride, wide)
            block += nn.ReLU6(), *normed(wide, outputs)
            layers.append((library.residual if stride == 1 else nn.Sequential)(*block))
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(self.channels[-1], self.classes)
        return nn.Sequential(*layers, *head)

    def multiply_adds(self):
        side = self.side // 2
        total = side**2 * 27 * self.channels[0] * FIRST + self.channels[-1] * self.classes * INNER
        for inputs, outputs in itertools.pairwise(self.channels):
            wide, after = inputs * self.expansion, side if inputs == outputs else side // 2
            total += wide * (side**2 * inputs + after**2 * (9 + outputs)) * INNER
            side = after
        return total
