"""The workloads in singe."""

import dataclasses
import functools
import itertools

import families
import workloads

import singe
from singe import nn, optim
from singe.models import digits


def mlp(spec):
    pairs = itertools.pairwise(spec.widths)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def convnet(spec):
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.GELU())
        for inputs, outputs in itertools.pairwise(spec.channels)
    ]
    return nn.Sequential(
        *blocks,
        nn.Flatten(),
        nn.Linear(spec.features, spec.hidden, bias=False),
        nn.GELU(),
        nn.Dropout(spec.dropout),
        nn.Linear(spec.hidden, spec.classes, bias=False),
    )


class Transformer(nn.Module):
    def __init__(self, spec):
        self.tokens = nn.Embedding(spec.tokens, spec.width)
        self.positions = nn.Embedding(spec.length, spec.width)
        settings = spec.width, spec.heads, spec.feed_forward, spec.dropout, "gelu"
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(*settings, norm_first=True) for _ in range(spec.layers))
        )
        self.norm = nn.LayerNorm(spec.width)
        self.head = nn.Linear(spec.width, spec.classes)

    def forward(self, ids):
        x = self.layers(self.tokens(ids) + self.positions.weight)
        return self.head(self.norm(x).mean(1))


def normed_conv(inputs, outputs, size, stride):
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.first = normed_conv(inputs, outputs, 3, stride)
        self.second = normed_conv(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else normed_conv(inputs, outputs, 1, stride)

    def forward(self, x):
        return nn.relu(self.second(nn.relu(self.first(x))) + self.shortcut(x))


def resnet(spec):
    return nn.Sequential(
        normed_conv(3, spec.stages[0], 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, padding=1),
        *(BasicBlock(*block) for block in spec.blocks),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(spec.stages[-1], spec.classes),
    )


class Lstm(nn.Module):
    def __init__(self, spec):
        self.lstm = nn.LSTM(spec.width, spec.width, spec.layers)
        self.head = nn.Linear(spec.width, spec.classes)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


MODELS = {
    workloads.Mlp: mlp,
    workloads.Convnet: convnet,
    workloads.Transformer: Transformer,
    workloads.ResNet: resnet,
    workloads.Lstm: Lstm,
}
LIBRARY = families.Library(
    nn,
    nn,
    functools.partial(singe.concat, axis=1),
    functools.partial(singe.grad, create_graph=True),
    singe.Tensor.require_grad,
)
RULES = {workloads.Adam: optim.Adam, workloads.Sgd: optim.SGD}


def build(name):
    if name == "convnet":  # should it ever depart from its spec, the peers' sizes will differ
        return digits.convnet()
    spec = workloads.WORKLOADS[name].model
    return spec.build(LIBRARY) if isinstance(spec, families.Family) else MODELS[type(spec)](spec)


def with_checkpoints(transformer):
    return transformer.replace(
        {"layers": nn.Sequential(*map(singe.checkpoint, transformer.layers))}
    )


def rule(name):
    spec = workloads.WORKLOADS[name].rule
    return RULES[type(spec)](**dataclasses.asdict(spec))


def classification_loss(model, x, y):
    return nn.cross_entropy(model(x), y)


def uncompiled_update(model, optimizer, x, y, loss_of=classification_loss):
    loss = loss_of(model, x, y)
    model, optimizer = optimizer.step(model, loss.backward())
    return model, optimizer, loss


update = singe.jit(uncompiled_update, donate=("model", "optimizer"))


def prepare(name, compiled=True, checkpointed=False, bfloat16=False):
    """A step from a batch to its loss, what turns an array into its input, and the model's size."""
    singe.seed(0)
    spec = workloads.WORKLOADS[name].model
    if isinstance(spec, families.Pinn):
        singe.set_default_dtype(singe.float64)
    model = with_checkpoints(build(name)) if checkpointed else build(name)
    optimizer = rule(name).init(model)
    run = uncompiled_update
    if isinstance(spec, families.Family):
        run = functools.partial(run, loss_of=functools.partial(spec.loss, LIBRARY))
    if bfloat16:
        run = singe.autocast(singe.bfloat16)(run)
    run = singe.jit(run, donate=("model", "optimizer")) if compiled else run

    def step(x, y):
        nonlocal model, optimizer
        model, optimizer, loss = run(model, optimizer, x, y)
        return loss.item()

    return step, singe.tensor, model.num_params()
