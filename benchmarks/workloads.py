"""What is timed, as data. Every framework builds its models from these, and gets the same batches.

The models here are classifiers, trained on cross-entropy in float32. `families` has others.
"""

from dataclasses import dataclass

import families
import numpy as np

BATCHES = 4


@dataclass(frozen=True)
class Adam:
    lr: float = 1e-3


@dataclass(frozen=True)
class Sgd:
    lr: float
    momentum: float = 0.0


@dataclass(frozen=True)
class Mlp:
    """Linear layers with ReLU between them."""

    inputs: int
    hidden: tuple[int, ...]
    classes: int

    @property
    def item_shape(self):
        return (self.inputs,)

    @property
    def widths(self):
        return (self.inputs, *self.hidden, self.classes)


@dataclass(frozen=True)
class Convnet:
    """Blocks of unpadded 3x3 convolution, batch norm and GELU; two linear layers without bias."""

    side: int
    channels: tuple[int, ...]
    hidden: int
    dropout: float
    classes: int

    @property
    def item_shape(self):
        return (self.channels[0], self.side, self.side)

    @property
    def features(self):
        return self.channels[-1] * (self.side - 2 * (len(self.channels) - 1)) ** 2


@dataclass(frozen=True)
class Transformer:
    """Learned positions, pre-norm GELU layers, a last norm, and a linear layer on the mean token.

    Dropout acts on the attention weights, after the GELU, and at the end of both branches.
    """

    tokens: int
    length: int
    layers: int
    width: int
    heads: int
    feed_forward: int
    dropout: float
    classes: int

    @property
    def item_shape(self):
        return (self.length,)


@dataclass(frozen=True)
class ResNet:
    """A 7x7 stem and max-pooling, stages of basic blocks, and a linear layer on the mean pixel."""

    side: int
    stages: tuple[int, ...]
    depth: int
    classes: int

    @property
    def item_shape(self):
        return (3, self.side, self.side)

    @property
    def blocks(self):
        """Each block's input channels, output channels and stride."""
        outputs = [channels for channels in self.stages for _ in range(self.depth)]
        inputs = [outputs[0], *outputs[:-1]]
        return [(m, n, 1 if m == n else 2) for m, n in zip(inputs, outputs, strict=True)]


@dataclass(frozen=True)
class Lstm:
    """Stacked LSTM layers over vectors as wide as they are, and a linear layer on the last step."""

    length: int
    layers: int
    width: int
    classes: int

    @property
    def item_shape(self):
        return (self.length, self.width)


@dataclass(frozen=True)
class HubModel:
    """One of `hub_models`."""

    item_shape: tuple[int, ...]
    classes: int
    tokens: int | None = None


@dataclass(frozen=True)
class Workload:
    model: Mlp | Convnet | Transformer | ResNet | Lstm | HubModel | families.Family
    rule: Adam | Sgd
    batch: int


WORKLOADS = {
    "mlp-small": Workload(Mlp(784, (128, 128), classes=10), Adam(), batch=64),
    "mlp-wide": Workload(Mlp(784, (3024,) * 5, classes=10), Sgd(0.055), batch=128),
    "convnet": Workload(
        Convnet(side=28, channels=(1, 8, 16, 24), hidden=32, dropout=0.3, classes=10),
        Adam(),
        batch=64,
    ),
    "transformer": Workload(
        Transformer(
            8000, length=64, layers=4, width=256, heads=8, feed_forward=1024, dropout=0.1, classes=4
        ),
        Adam(1e-4),
        batch=16,
    ),
    # In these three, no size is a multiple of 16.
    "mlp-odd": Workload(Mlp(601, (300, 203, 150), classes=11), Adam(), batch=75),
    "convnet-odd": Workload(
        Convnet(side=31, channels=(3, 11, 21, 27), hidden=43, dropout=0.3, classes=7),
        Adam(),
        batch=45,
    ),
    "transformer-odd": Workload(
        Transformer(
            5003, length=53, layers=3, width=180, heads=6, feed_forward=700, dropout=0.1, classes=5
        ),
        Adam(1e-4),
        batch=13,
    ),
    "resnet18": Workload(
        ResNet(side=64, stages=(64, 128, 256, 512), depth=2, classes=10),
        Sgd(0.01, momentum=0.9),
        batch=16,
    ),
    "lstm": Workload(Lstm(length=64, layers=2, width=128, classes=10), Adam(), batch=32),
    # These two differ only in length, which must not add to the time of compiling.
    "lstm-short": Workload(Lstm(length=20, layers=2, width=128, classes=10), Adam(), batch=4),
    "lstm-long": Workload(Lstm(length=5000, layers=2, width=128, classes=10), Adam(), batch=4),
    "transformer-deep": Workload(
        Transformer(
            8000, 128, layers=24, width=128, heads=4, feed_forward=512, dropout=0.1, classes=4
        ),
        Adam(1e-4),
        batch=16,
    ),
    **{
        name: Workload(Transformer(100, length, 1, 128, 4, 256, 0.1, classes=4), Adam(), batch=1)
        for name, length in (("attention-short", 700), ("attention-long", 7000))
    },
    **{
        name: Workload(families.Recommender(4 * n, n, (64, 128, 64, 5), sparse=True), Adam(), 1024)
        for name, n in (("sparse-small", 50_000), ("sparse-large", 500_000))
    },
    "lstm-narrow": Workload(Lstm(length=300, layers=1, width=64, classes=10), Adam(), batch=32),
    "sine": Workload(families.SineMlp((2, 128, 128, 128, 4)), Adam(), batch=4096),
    "actor-critic": Workload(families.ActorCritic((8, 64, 64, 4)), Adam(), batch=64),
    "pinn": Workload(families.Pinn((2, 32, 32, 32, 32, 1)), Adam(), batch=2048),
    "gpt-long": Workload(families.Gpt(256, 2048, layers=2, width=128, heads=4), Adam(), batch=1),
    "gpt-wide": Workload(families.Gpt(2000, 64, layers=4, width=512, heads=8), Adam(), batch=8),
    "recommender": Workload(families.Recommender(200_000, 50_000, (64, 128, 64, 5)), Adam(), 1024),
    "unet": Workload(families.UNet(side=64, channels=(16, 32, 64), classes=4), Adam(), batch=8),
    "mobilenet": Workload(families.MobileNet(64, (16, 16, 32, 32, 64, 64), 6, 10), Adam(), 32),
    "hub-bert": Workload(HubModel((64,), classes=4, tokens=8000), Adam(1e-4), batch=16),
    "hub-vit": Workload(HubModel((3, 64, 64), classes=10), Adam(1e-4), batch=16),
    "hub-resnet": Workload(HubModel((3, 64, 64), classes=10), Sgd(0.01, momentum=0.9), batch=16),
}


def batches(name, count=BATCHES):
    """Random inputs and labels."""
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    model, shape = workload.model, (workload.batch, *workload.model.item_shape)
    if isinstance(model, families.Family):
        return [model.batch(rng, workload.batch) for _ in range(count)]

    def inputs():
        if getattr(model, "tokens", None):
            return rng.integers(model.tokens, size=shape)
        return rng.random(shape, np.float32)

    return [(inputs(), families.uneven(rng, model.classes, workload.batch)) for _ in range(count)]
