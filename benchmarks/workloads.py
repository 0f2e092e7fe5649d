"""What is timed. Every framework builds these models, from the same data."""

import numpy as np

BATCH = 64
CLASSES = 10
RATE = 1e-3
MLP_WIDTHS = (784, 128, 128, CLASSES)
CONV_CHANNELS = (1, 8, 16, 24)
CONV_FEATURES = CONV_CHANNELS[-1] * 22 * 22
CONV_HIDDEN = 32
DROPOUT = 0.3
INPUT_SHAPES = {"mlp-small": (784,), "convnet": (1, 28, 28)}


def batches(workload, count=16):
    rng = np.random.default_rng(0)
    shape = (BATCH, *INPUT_SHAPES[workload])
    return [
        (rng.random(shape, np.float32), rng.integers(CLASSES, size=BATCH)) for _ in range(count)
    ]
