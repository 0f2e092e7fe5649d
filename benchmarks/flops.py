"""The arithmetic that a training step needs: its matrix products and direct convolutions.

It is counted from the workload's sizes, so no framework has a say. Each function yields the
multiply-adds of one item's forward pass through a layer, times the passes that the layer needs.
"""

import itertools

import workloads
from families import FIRST, INNER, Family, dense


def mlp(spec):
    yield dense(spec.widths)


def convnet(spec):
    for index, (inputs, outputs) in enumerate(itertools.pairwise(spec.channels)):
        side = spec.side - 2 * (index + 1)
        yield side**2 * 9 * inputs * outputs * (INNER if index else FIRST)
    yield spec.hidden * (spec.features + spec.classes) * INNER


def transformer(spec):
    projections, attention, feed_forward = 4 * spec.width, 2 * spec.length, 2 * spec.feed_forward
    yield spec.layers * spec.length * spec.width * (projections + attention + feed_forward) * INNER
    yield spec.width * spec.classes * INNER


def resnet(spec):
    side = -(-spec.side // 2)
    yield side**2 * 49 * 3 * spec.stages[0] * FIRST
    side = -(-side // 2)
    for inputs, outputs, stride in spec.blocks:
        side, shortcut = -(-side // stride), 0 if stride == 1 else inputs
        yield side**2 * outputs * (9 * inputs + 9 * outputs + shortcut) * INNER
    yield spec.stages[-1] * spec.classes * INNER


def lstm(spec):
    gates = 4 * spec.width**2
    for layer in range(spec.layers):
        yield spec.length * gates * (INNER if layer else FIRST)
        yield (spec.length - 1) * gates * INNER  # the first hidden state is zero
    yield spec.width * spec.classes * INNER


MULTIPLY_ADDS = {
    workloads.Mlp: mlp,
    workloads.Convnet: convnet,
    workloads.Transformer: transformer,
    workloads.ResNet: resnet,
    workloads.Lstm: lstm,
}


def of_step(name):
    workload = workloads.WORKLOADS[name]
    if isinstance(workload.model, Family):
        return 2 * workload.batch * workload.model.multiply_adds()
    return 2 * workload.batch * sum(MULTIPLY_ADDS[type(workload.model)](workload.model))
