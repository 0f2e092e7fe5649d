"""A compiled step gives what it would uncompiled, whatever it reads or tests."""

import argparse
import contextlib
import enum
import gc

import numpy as np
import pytest
from support.training import callback, counter, learner, loaders, numbers

import singe
from singe import nn, train

SENTINEL = object()
scale = 1


def losses(trainer, *given):
    trainer.fit(*given)
    return [entry["train/loss"] for entry in trainer.history]


def test_a_setting_that_a_callback_changes():
    cfg = argparse.Namespace(beta=0)

    def raise_beta(event):
        cfg.beta += 1

    trainer = counter(
        step=lambda model, batch: train.Output(0 * model.w + cfg.beta),
        callbacks=[callback(on_train_epoch_end=raise_beta)],
        epochs=3,
        jit=True,
    )
    assert losses(trainer, numbers([0, 0])) == [0, 1, 2]


def test_a_setting_that_a_context_manager_reads():
    beta = 0

    @contextlib.contextmanager
    def setting():
        yield beta

    def step(model, batch):
        with setting() as value:
            return train.Output(0 * model.w + value)

    def raise_beta(event):
        nonlocal beta
        beta += 1

    callbacks = [callback(on_train_epoch_end=raise_beta)]
    trainer = counter(step=step, callbacks=callbacks, epochs=3, jit=True)
    assert losses(trainer, numbers([0, 0])) == [0, 1, 2]


def test_tracing_a_step_does_not_search_the_heap(monkeypatch):
    """A search takes a tenth of a second once PyTorch and transformers are imported."""
    searched = []
    monkeypatch.setattr(gc, "get_referrers", lambda code: searched.append(code) or [])
    counter(jit=True).fit(numbers([0, 0]), numbers([0]))
    assert searched == []


def test_a_step_that_reads_the_learners_history():
    def step(model, batch):
        return train.Output(0 * model.w + len(trainer.history))

    trainer = counter(step=step, epochs=3, jit=True)
    assert losses(trainer, numbers([0, 0])) == [0, 1, 2]


@pytest.mark.parametrize("devices", [None, ["cpu", "cpu"]])
def test_a_teacher_that_a_callback_replaces_compiles_nothing(devices):
    class Distiller:
        def __init__(self):
            self.teacher, self.traces = nn.Linear(4, 2).valid(), 0

        def step(self, model, batch):
            self.traces += 1
            return train.Output(nn.mse_loss(model(batch[0]), self.teacher(batch[0].reshape(-1, 4))))

        def on_train_item(self, event):
            self.teacher = self.teacher.map(lambda _, p: p * 1.5)

    found = []
    for jit in (False, True):
        singe.seed(1)
        distiller = Distiller()
        options = {"jit": jit, "directory": str(jit), "devices": devices, "epochs": 2}
        trainer = learner(step=distiller.step, callbacks=[distiller], **options)
        found.append(losses(trainer, loaders()[0]))
    np.testing.assert_allclose(*found, rtol=1e-4)
    assert distiller.traces == len(devices or "1")


def test_a_metric_whose_setting_changes():
    class Scaled(train.Metric):
        name, higher_is_better, factor = "scaled", True, 1

        def measure(self, output):
            return {"value": self.factor * scale}

        def compute(self, sums):
            return sums["value"]

    def change(event):
        metric.factor += 1

    metric = Scaled()
    trainer = counter(
        metrics=[metric], callbacks=[callback(on_train_epoch_end=change)], epochs=3, jit=True
    )
    trainer.fit(numbers([0]))
    assert [entry["train/scaled"] for entry in trainer.history] == [1, 2, 3]


class Split(enum.Enum):
    TRAIN = 1


def matching(value):
    match value:
        case [_, _]:
            return 2
        case str():
            return 3
    return 5


def joined(names):
    with contextlib.suppress(TypeError):
        return len("".join(names))
    return 7


def catching(names):
    try:
        return len(",".join([names[0]]))
    except Exception:
        return 7


@pytest.mark.parametrize(
    "factor",
    [
        lambda b: 2 + (type(b["tag"]) is str),
        lambda b: 2 + (type(b["tag"]) == str),  # noqa: E721
        lambda b: len(type(b["names"]).__name__),
        lambda b: 2 + (b["mark"] is SENTINEL),
        lambda b: 2 + (id(b["mark"]) == id(SENTINEL)),
        lambda b: 2 + callable(b["tag"]),
        lambda b: 2 + sum(type(value) is str for value in b.values()),
        lambda b: 2 + list(map(type, b.values())).count(str),
        lambda b: 2 + (type(next(iter(b.values()))) is str),
        lambda b: 2 + (type(b["names"][0]) is str),
        lambda b: 2 + (type(b["n"]) is int),
        lambda b: b["n"] + (type(b["n"]) is int),
        lambda b: 2 + isinstance(b["n"] + 1, int),
        lambda b: 2 + (type(b["w"]) is float),
        lambda b: 2 + isinstance(b["w"], float),
        lambda b: 2 + isinstance(b["w"] * 2, float),
        lambda b: 2 + isinstance(b["w"], singe.Tensor),
        lambda b: 2 + np.isscalar(b["w"]),
        lambda b: 2 if b["w"] > 0.6 else 3,
        lambda b: len(f"{b['w']}"),
        lambda b: len(str(b["w"])),
        lambda b: len(str(b["n"] + 9)),
        lambda b: 2 ** -b["n"],
        lambda b: 10 ** (20 + b["n"]) / 1e20,
        lambda b: (1 << 62 + b["n"]) / 2**62,
        lambda b: (singe.tensor(250, singe.uint8) + 10 * b["n"]).astype(singe.float32),
        lambda b: matching(b["names"]) + matching(b["tag"]),
        lambda b: joined(b["names"]),
        lambda b: catching(b["names"]),
    ],
)
def test_a_step_that_tests_a_part_of_its_batch(factor):
    batches = [
        {"tag": "a", "x": singe.ones(1), "names": ["b", "c" * n], "n": n, "w": n / 2, "mark": mark}
        for n, mark in [(1, SENTINEL), (2, object())]
    ]
    trainer = counter(step=lambda m, b: train.Output(-m.w * factor(b)), jit=True)
    assert trainer.fit(batches).w.item() == pytest.approx(sum(float(factor(b)) for b in batches))


@pytest.mark.parametrize(
    "factor",
    [
        lambda b: b["w"],
        lambda b: singe.tensor(b["ws"]).sum(),
        lambda b: b["w"] * b["n"] + (b["tag"] is None),
        lambda b: b["n"] ** 2 * 0.5 ** b["n"],
        lambda b: b["w"] + isinstance(b, dict) + isinstance(b["x"] * 2, singe.Tensor),
        lambda b: len({k: v for k, v in b.items() if k != "tag"}) * b["w"],
    ],
)
def test_numbers_and_unread_parts_still_compile_once(factor):
    batches = [
        {"tag": str(n), "x": singe.ones(1), "n": n, "w": n / 2, "ws": [n / 4, 1.0]}
        for n in range(1, 5)
    ]
    traces = []

    def step(model, batch):
        output = train.Output(-model.w * factor(batch), extras=batch["w"])
        traces.append(None)
        return output

    extras = []
    hooks = [callback(on_train_item=lambda event: extras.append(event.output.extras))]
    found = counter(step=step, jit=True, callbacks=hooks).fit(batches).w.item()
    assert found == pytest.approx(sum(float(factor(batch)) for batch in batches))
    assert (len(traces), extras) == (1, [0.5, 1, 1.5, 2])
