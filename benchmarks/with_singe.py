"""The workloads in singe."""

import itertools

import workloads

import singe
from singe import nn, optim
from singe.models.digits import convnet


def build(workload):
    if workload == "convnet":
        return convnet((28, 28), workloads.CLASSES)
    pairs = itertools.pairwise(workloads.MLP_WIDTHS)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


@singe.jit(donate=("model", "optimizer"))
def update(model, optimizer, x, y):
    loss = nn.cross_entropy(model(x), y)
    model, optimizer = optimizer.step(model, loss.backward())
    return model, optimizer, loss


def prepare(workload):
    model = build(workload)
    optimizer = optim.Adam(lr=workloads.RATE).init(model)

    def step(x, y):
        nonlocal model, optimizer
        model, optimizer, loss = update(model, optimizer, x, y)
        return loss.item()

    return step, singe.tensor, model.num_params()
