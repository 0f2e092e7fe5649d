"""The workloads in PyTorch, with its fused optimizers."""

import dataclasses
import itertools

import families
import torch
import workloads
from torch import nn


def mlp(spec):
    pairs = itertools.pairwise(spec.widths)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))]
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
        super().__init__()
        self.tokens = nn.Embedding(spec.tokens, spec.width)
        self.positions = nn.Embedding(spec.length, spec.width)
        settings = spec.width, spec.heads, spec.feed_forward, spec.dropout, "gelu"
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(*settings, batch_first=True, norm_first=True)
                for _ in range(spec.layers)
            )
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
        super().__init__()
        self.first = normed_conv(inputs, outputs, 3, stride)
        self.second = normed_conv(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else normed_conv(inputs, outputs, 1, stride)

    def forward(self, x):
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = normed_conv(inputs, outputs // 4, 1, 1)
        self.second = normed_conv(outputs // 4, outputs // 4, 3, stride)
        self.third = normed_conv(outputs // 4, outputs, 1, 1)
        is_same = inputs == outputs
        self.shortcut = nn.Identity() if is_same else normed_conv(inputs, outputs, 1, stride)

    def forward(self, x):
        y = self.third(self.second(self.first(x).relu_()).relu_())
        return y.add_(self.shortcut(x)).relu_()


def around_blocks(stem, blocks, features, classes):
    return nn.Sequential(
        normed_conv(3, stem, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, padding=1),
        *blocks,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(features, classes),
    )


def resnet(spec):
    blocks = (BasicBlock(*block) for block in spec.blocks)
    return around_blocks(spec.stages[0], blocks, spec.stages[-1], spec.classes)


def resnet50():
    widths = [64, *[256] * 3, *[512] * 4, *[1024] * 6, *[2048] * 3]
    blocks = (Bottleneck(a, b, 2 if b == 2 * a else 1) for a, b in itertools.pairwise(widths))
    return around_blocks(widths[0], blocks, widths[-1], 1000)


class Lstm(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.lstm = nn.LSTM(spec.width, spec.width, spec.layers, batch_first=True)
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
    nn.functional,
    lambda tensors: torch.cat(tensors, 1),
    lambda y, x: torch.autograd.grad(y, x, create_graph=True)[0],
    lambda x: x.detach().requires_grad_(),
)
RULES = {workloads.Adam: torch.optim.Adam, workloads.Sgd: torch.optim.SGD}


def build(name):
    spec = workloads.WORKLOADS[name].model
    return spec.build(LIBRARY) if isinstance(spec, families.Family) else MODELS[type(spec)](spec)


def prepare(name, **options):
    """A step from a batch to its loss, what turns an array into its input, and the model's size."""
    return training(name, build, lambda model, x: model(x), **options)


def training(name, build, logits, channels_last=False, backend=None, bfloat16=False):
    # singe and JAX flush denormals too. Threads inherit the mode, so it is set before they start.
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    spec = workloads.WORKLOADS[name].model
    if isinstance(spec, families.Pinn):
        torch.set_default_dtype(torch.float64)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model, rule = build(name).to(memory_format=layout), workloads.WORKLOADS[name].rule
    optimizer = RULES[type(rule)](model.parameters(), **dataclasses.asdict(rule), fused=True)

    def loss_of(x, y):
        if isinstance(spec, families.Family):
            return spec.loss(LIBRARY, model, x, y)
        return nn.functional.cross_entropy(logits(model, x), y)

    if backend:
        # Left to itself, Inductor makes every convolution channels last, which may be slower.
        options = {"layout_optimization": channels_last} if backend == "inductor" else None
        loss_of = torch.compile(loss_of, backend=backend, options=options)

    if bfloat16:
        loss_of = torch.autocast("cpu", torch.bfloat16)(loss_of)

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss.item()

    def to_tensor(array):
        tensor = torch.from_numpy(array)
        return tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor

    return step, to_tensor, sum(param.numel() for param in model.parameters())
