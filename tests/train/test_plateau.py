import math

import numpy as np
import pytest
from support.training import at, callback, checkpoints, counter, learner, numbers, rows

import singe
from singe import nn, optim, train
from singe.compiler import pipeline


class Scripted(train.Metric):
    """Takes its values from a list, by the number of epochs that the learner has finished."""

    name = "scripted"

    def __init__(self, script, higher_is_better):
        self.script, self.higher_is_better, self.learner = script, higher_is_better, None

    def measure(self, output):
        return {"nothing": 0}

    def compute(self, sums):
        return self.script[len(self.learner.history)]


def scripted(script, higher=False, make=counter, **options):
    metric = Scripted(script, higher)
    options = {"epochs": len(script), "directory": False, "monitor": "train/scripted"} | options
    metric.learner = make(metrics=[metric], **options)
    return metric.learner


@pytest.mark.parametrize("higher", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"factor": 0.5, "patience": 2},
        {"factor": 0.8, "patience": 0, "cooldown": 2, "threshold": 0.1},
        {"factor": 0.3, "patience": 1, "threshold": 0.05, "threshold_mode": "abs", "min_lr": 0.02},
    ],
    ids=str,
)
def test_every_group_has_the_rates_of_pytorch(settings, higher):
    import torch

    script = np.random.default_rng(0).uniform(1, 1.5, 30) * np.linspace(1, 2 if higher else 0.5, 30)
    script[[0, 7]] = math.nan
    rates = {"weight": 1.0, "bias": 0.1, "scaled": 0.01}
    theirs = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in rates.values()])
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(
        theirs, ("min", "max")[higher], **settings
    )
    expected = []
    for value in script:
        expected.append([group["lr"] for group in theirs.param_groups])
        schedule.step(value)

    class Three(nn.Module):
        def __init__(self):
            for name in rates:
                setattr(self, name, nn.Param(singe.zeros((), dtype=singe.float64)))

    events = []
    scripted(
        script,
        higher,
        learner,
        model=Three(),
        rule=optim.SGD(lr=1.0, groups={"bias": {"lr": 0.1}, "scaled": {"lr_scale": 0.01}}),
        step=lambda model, _: train.Output(-sum(model.parameters().values())),
        plateau=train.Plateau(**settings),
        callbacks=[callback(on_train_item=events.append)],
        jit=higher,
    ).fit([(np.zeros(1),)])
    found = [[x.item() for x in event.model.parameters().values()] for event in events]
    np.testing.assert_allclose(np.diff(found, axis=0, prepend=0), expected, rtol=1e-9)
    assert [event.readings["lr"] for event in events] == pytest.approx([x[0] for x in expected])
    assert expected[-1][0] < 0.3


def test_it_scales_a_schedule_says_so_and_compiles_nothing(monkeypatch, capsys):
    passes, counts = [], []
    monkeypatch.setattr(pipeline, "observers", [lambda *_: passes.append(1)])
    traces = []

    def step(model, batch):
        traces.append(1)
        return train.Output(-model.w)

    rule = optim.SGD(lr=optim.StepDecay(initial=8, every=2, factor=0.5))
    hooks = [callback(on_train_item=lambda _: counts.append((len(traces), len(passes))))]
    options = {"step": step, "callbacks": hooks, "display": "plain", "directory": "run"}
    trainer = scripted([-1] * 5, rule=rule, plateau=train.Plateau(0.25, 1), jit=True, **options)
    assert trainer.fit(numbers([0])).w.item() == 8 + 8 + 4 + 1 + 0.5
    assert [row["lr"] for row in rows()] == [8, 8, 4, 1, 0.5]
    assert counts[1:] == [(1, counts[1][1])] * 4
    assert "train/scripted has stalled, so the learning rate is now 1." in capsys.readouterr().out


def test_the_count_and_the_rate_survive_restarts():
    def fit(epochs, plateau=None, resume_from=None, directory="run", **options):
        plateau = train.Plateau(0.5, 1, cooldown=1) if plateau is None else plateau or None
        trainer = scripted([1] * epochs, plateau=plateau, directory=directory, **options)
        return trainer.fit(numbers([0, 0]), resume_from=resume_from).w.item()

    for epochs in range(1, 9):
        fit(epochs, callbacks=[at(epochs, 1)])
        total = fit(epochs)
    assert total == fit(8, directory=False) == 2 * (3 + 3 / 2 + 2 / 4)
    with pytest.raises(singe.SingeError, match=r"plateau.factor was 0.5 and is now 0.1"):
        fit(9, train.Plateau())
    assert fit(9, train.Plateau(), checkpoints()[-1], False) == total + 2 / 4
    assert fit(9, False, checkpoints()[-1], False) == total + 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train.Plateau(factor=1), "above 0 and below 1"),
        (lambda: train.Plateau(factor=10), "factor must be from 0 to 1"),
        (lambda: train.Plateau(patience=-1), "patience must be at least 0"),
        (lambda: train.Plateau(min_lr=[0.1]), "min_lr must be a number"),
        (lambda: train.Plateau(threshold_mode="relative"), "'rel' or 'abs'"),
        (lambda: counter(plateau=train.Plateau), "got the class Plateau"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(singe.SingeError, match=message):
        call()
