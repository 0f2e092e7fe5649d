"""A learner with `free_axes` trains as one without, and traces its step once."""

import numpy as np
import pytest
from support.free_axes import assert_same, interpreted
from support.training import at, learner, values

import singe
from singe import data, nn, optim, train

RNG = np.random.default_rng(0)
TEXTS = [(RNG.integers(1, 6, n), n % 2) for n in RNG.integers(1, 9, 11)]
FREE = {"ids": ("batch", "length"), "labels": ("batch",)}


def batcher(items):
    ids, labels = zip(*items, strict=True)
    return {"ids": data.pad(ids, 0), "labels": singe.tensor(labels), "name": f"of {len(ids)}"}


def step(model, batch):
    logits = model(batch["ids"]).mean(1)
    return train.Output(nn.cross_entropy(logits, batch["labels"]), logits, batch["labels"])


def trainer(**options):
    singe.seed(0)
    model = nn.Sequential(nn.Embedding(6, 4), nn.Dropout(0.2), nn.Linear(4, 2))
    defaults = {"step": step, "jit": True, "epochs": 2, "metrics": [train.Accuracy()]}
    return learner(model, optim.SGD(lr=0.5), **(defaults | options))


def loaders():
    return (
        data.DataLoader(TEXTS, 5, shuffle=True, batcher=batcher),
        data.DataLoader(TEXTS, 4, batcher=batcher),
    )


@pytest.mark.parametrize(
    ("options", "traces"),
    [({}, 2), ({"accumulate": 2}, 3), ({"devices": ["cpu", "cpu"]}, 4)],
    ids=str,
)
def test_it_trains_and_weighs_as_uncompiled(options, traces, monkeypatch):
    seen, counts = [], {}

    def noted(model, batch):
        seen.append(None)
        return step(model, batch)

    def run(name, **own):
        counts[name] = []
        watch = at(1, 3, lambda event: counts[name].append(event.output.count))
        run = trainer(directory=name, callbacks=[watch], **options, **own)
        return run.fit(*loaders()).tensors(), run.history

    with interpreted(monkeypatch):
        model, history = run("free", step=noted, free_axes=FREE)
    expected, expected_history = run("plain", jit=False)
    assert len(seen) == traces
    assert_same(model, expected)
    assert history == [pytest.approx(entry, rel=1e-5) for entry in expected_history]
    assert_same(counts["free"], [1])


def test_a_resumed_run_has_the_same_bits():
    whole = trainer(directory="whole", free_axes=FREE)
    expected = values(whole.fit(*loaders()))
    trainer(free_axes=FREE, callbacks=[at(1, 2)]).fit(*loaders())
    resumed = trainer(free_axes=FREE)
    assert values(resumed.fit(*loaders())) == expected and resumed.history == whole.history


@pytest.mark.parametrize("nested", [True, False])
def test_by_position_with_a_count_of_tokens(nested, monkeypatch):
    seen = []

    def tokens(model, batch):
        seen.append(None)
        ids = batch[1] if nested else batch
        return train.Output(ids.mean() + 0 * model(ids).sum(), count=ids.size)

    arrays = [np.full((1, 1), 5), np.ones((3, 2), np.int64), np.zeros((1, 4), np.int64)]
    with interpreted(monkeypatch):
        run = trainer(step=tokens, metrics=[], free_axes={int(nested): ("batch", "length")})
        run.fit([(None, x) if nested else x for x in arrays])
    assert run.history[0]["train/loss"] == pytest.approx(1) and len(seen) == 1


@pytest.mark.parametrize(
    ("free_axes", "message"),
    [
        ({"tokens": ("n",)}, "Learner: free_axes names 'tokens', but the inputs are ids, labels"),
        ({"labels": ("a", "b")}, "Learner: free_axes gives labels 2 axes"),
        (("batch",), "Learner: free_axes gives an input a name or None for each axis"),
    ],
)
def test_bad_specs(free_axes, message):
    with pytest.raises(singe.SingeError, match=message):
        trainer(free_axes=free_axes).fit(*loaders())
