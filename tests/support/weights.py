"""Weights for tests of whole models."""

import numpy as np

import singe


def as_if_trained(model):
    """With statistics, scales and biases that a forgotten or misplaced one would show."""
    rng = np.random.default_rng(0)
    changes = {}
    for path, x in model.tensors().items():
        if x.ndim == 1:
            is_scale = path.endswith(("running_var", "weight"))
            values = rng.uniform(0.5, 1.5, x.shape) if is_scale else rng.normal(0, 0.3, x.shape)
            changes[path] = singe.tensor(values, x.dtype, x.device)
    return model.replace(changes)
