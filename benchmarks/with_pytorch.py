"""The workloads in PyTorch, with its fused Adam."""

import itertools

import torch
import workloads
from torch import nn


def build(workload):
    if workload == "mlp-small":
        pairs = itertools.pairwise(workloads.MLP_WIDTHS)
        layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.GELU())
        for inputs, outputs in itertools.pairwise(workloads.CONV_CHANNELS)
    ]
    return nn.Sequential(
        *blocks,
        nn.Flatten(),
        nn.Linear(workloads.CONV_FEATURES, workloads.CONV_HIDDEN, bias=False),
        nn.GELU(),
        nn.Dropout(workloads.DROPOUT),
        nn.Linear(workloads.CONV_HIDDEN, workloads.CLASSES, bias=False),
    )


def prepare(workload, memory_format=torch.contiguous_format):
    model = build(workload).to(memory_format=memory_format)
    optimizer = torch.optim.Adam(model.parameters(), lr=workloads.RATE, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, torch.from_numpy, sum(param.numel() for param in model.parameters())


def prepare_channels_last(workload):
    return prepare(workload, torch.channels_last)
