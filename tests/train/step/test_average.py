import math

import numpy as np
import pytest
from support.sharing import assert_same_training, with_everything
from support.training import (
    at,
    callback,
    checkpoints,
    contents,
    counter,
    learner,
    loaders,
    network,
    numbers,
    values,
)

import singe
from singe import nn, optim, train


def averaged(models, decay):
    """In float64, with the last model's values for what is not a float."""
    average = {}
    for model in models:
        for path, x in model.tensors().items():
            new = np.array(x.tolist())
            is_averaged = path in average and x.dtype.is_float
            average[path] = decay * average[path] + (1 - decay) * new if is_averaged else new
    return average


def watched(model, **options):
    """A learner, and a list that gets its first model and the one after each update."""
    models = [model]

    def keep(event):
        if event.step == len(models):
            models.append(event.model)

    return learner(model, callbacks=[callback(on_train_item=keep)], **options), models


def assert_close(model, expected, tolerance=1e-6):
    for path, x in values(model).items():
        np.testing.assert_allclose(x, expected[path], rtol=0, atol=tolerance, err_msg=path)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_average_follows_every_update_and_is_what_is_validated(mode, accumulate):
    options = {"epochs": 2, "accumulate": accumulate, "jit": mode.compiled}
    trainer, models = watched(network().freeze("3.bias"), ema=0.8, **options)
    last = trainer.fit(*loaders())
    assert values(last) == values(models[-1])
    assert_close(trainer.ema(), averaged(models, 0.8))
    assert values(trainer.ema())["3.bias"] == values(models[0])["3.bias"]
    assert not trainer.ema().training

    plain = learner(trainer.ema(), jit=mode.compiled).evaluate(loaders()[1])
    assert trainer.evaluate(loaders()[1]) == plain
    assert plain.items() < trainer.history[-1].items()
    best = min(trainer.history, key=lambda entry: entry["valid/loss"])["epoch"]
    assert_close(trainer.best(), averaged(models[: 1 + best * math.ceil(3 / accumulate)], 0.8))
    for name, model in {"ema": trainer.ema(), "model": last}.items():
        assert values(singe.load(f"run/{name}.safetensors", like=network())) == values(model)
    assert values(learner(ema=0.8).ema()) == values(trainer.ema())


class Awkward(nn.Module):
    def __init__(self):
        self.small = nn.Param(singe.ones(2, dtype=singe.bfloat16))
        self.tied = self.small
        self.peak = nn.State(singe.tensor(-math.inf))

    def forward(self, x):
        return self.peak.update(self.small.sum() + self.tied.sum(), scale=0, add=x.max())


@pytest.mark.parametrize("jit", [False, True])
def test_half_precision_ties_and_infinite_state(jit):
    """Each step of the average is far less than bfloat16 can resolve at 1."""

    def step(model, batch):
        return train.Output(model(batch[0]).astype(singe.float32) * batch[0].sum())

    trainer = learner(Awkward(), optim.SGD(lr=0.25), step=step, ema=0.999, jit=jit)
    assert trainer.fit(numbers([1] + [0] * 199)).small.tolist() == [0.5, 0.5]
    average = trainer.ema()
    assert average.small is average.tied and average.small.dtype is singe.bfloat16
    assert average.small[0].item() == pytest.approx(0.5 + 0.5 * 0.999**200, abs=2**-9)
    assert average.peak.item() == pytest.approx(0.999**199, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"jit": True}, {}, {"jit": True, "accumulate": 2}, {"devices": ["cpu", "numpy"]}, {"ema": 0}],
    ids=str,
)
def test_rows_of_a_sparse_table_are_averaged_while_they_are_not_used(options):
    def step(model, batch):
        return train.Output((model(batch[0]) ** 2).mean())

    options = {"ema": 0.9, "step": step, "epochs": 2} | options
    batches = [(np.array(ids),) for ids in ([0, 1, 1], [2, 3, 4], [5, 0, 0], [2, 6, 7], [8, 9, 9])]
    table = nn.Embedding(200, 3, sparse=True)
    trainer, models = watched(table, **options)
    trainer.fit(batches, batches)
    assert_close(trainer.ema(), averaged(models, options["ema"]))
    for callbacks in ([at(2, 1)], []):
        learner(table, directory="broken", callbacks=callbacks, **options).fit(batches, batches)
    assert contents("broken")["tensors"][:3] == contents()["tensors"][:3]


def test_devices_average_rank_and_predict_as_one_does():
    (found, exactly), (expected, exact) = (
        with_everything(devices=devices) for devices in (["cpu", "numpy"], None)
    )
    assert_same_training(found, expected)
    assert exactly == exact
    assert exact[-1] == [f"item {n}" for n in range(9)]


def test_only_a_new_run_may_change_the_average():
    counter(ema=0.5, epochs=2).fit(numbers([0]))
    for ema, change in ((0.75, "0.75"), (None, "absent")):
        with pytest.raises(singe.SingeError, match=f"ema was 0.5 and is now {change}"):
            counter(ema=ema, epochs=3).fit(numbers([0]))

    def branch(source, **options):
        trainer = counter(**{"epochs": 3, "directory": False} | options)
        trainer.fit(numbers([0]), resume_from=checkpoints(source)[-1])
        return trainer

    assert branch("run", ema=0.75).ema().w.item() == 0.75 * 1.25 + 0.25 * 3
    assert branch("run", directory="plain").best().w.item() == 3
    assert branch("plain", ema=0.5, epochs=4).ema().w.item() == 3.5


def test_a_finished_run_still_has_its_average():
    assert counter(ema=0.5).ema().w.item() == 0
    counter(ema=0.5).fit(numbers([0, 0]))
    trainer = counter(ema=0.5)
    with pytest.warns(singe.SingeWarning, match="already finished"):
        assert trainer.fit(numbers([0, 0])).w.item() == 2
    assert trainer.ema().w.item() == -trainer.evaluate(numbers([0]))["valid/loss"] == 1.25


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: counter(ema=1), "ema must be below 1"),
        (lambda: counter(ema=999), "ema must be from 0 to 1"),
        (lambda: counter(ema=math.nan), "ema must be from 0 to 1"),
        (lambda: counter(ema=True), "a decay such as 0.999"),
        (lambda: counter().ema(), "there is no average"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(singe.SingeError, match=message):
        call()
