"""Training a model beside its PyTorch twin."""

import numpy as np
import torch
from support.twins import assert_close, loaded

import singe


def assert_trains_alike(model, rule, twin, references, mode, *, clip_norm=None, tolerance=1e-5):
    """`references` are PyTorch's optimizers and then its schedulers, each stepped in turn."""
    model = loaded(model, twin)
    optimizer = rule.init(model)
    step = mode.wrap(lambda m, o, x: o.step(m, (m(x) ** 2).mean().backward()))
    width = next(twin.parameters()).shape[1]
    for x in np.random.default_rng(0).normal(size=(60, 8, width)).astype(np.float32):
        model, optimizer = step(model, optimizer, singe.tensor(x))
        twin.zero_grad()
        (twin(torch.from_numpy(x)) ** 2).mean().backward()
        if clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(twin.parameters(), clip_norm)
        for reference in references:
            reference.step()
    for path, param in twin.named_parameters():
        assert_close(model.parameters()[path], param, tolerance)
    assert optimizer.updates.item() == 60
    assert not mode.compiled or step.compilations == 1
