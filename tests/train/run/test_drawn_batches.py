"""Weighted draws, batches by length and augmentation, in runs."""

import numpy as np
import pytest
from support.drawn import LENGTHS, WEIGHTS, batches_seen, drawn_loader, predicted_indices
from support.training import Scalar, at, checkpoints, contents, counter, learner, times_x

import singe
from singe import data, train
from singe.data.loader import processes

FORKED = {"workers": 2, "processes": True}


@pytest.mark.parametrize("only", [{}, {"lengths": None}, {"weights": None, "shuffle": True}])
def test_a_run_resumed_within_epochs_with_other_workers_equals_the_unbroken_one(only):
    expected = batches_seen(drawn_loader(**only), directory="unbroken")
    seen = batches_seen(drawn_loader(workers=3, **only), at(1, 1))
    seen += batches_seen(drawn_loader(**FORKED, **only), at(2, 3))
    seen += batches_seen(drawn_loader(**only))
    assert seen == expected
    assert expected[:4] != expected[4:]
    assert contents("run")["tensors"][0] == contents("unbroken")["tensors"][0]


def test_a_spawned_worker_gives_the_same_batches(monkeypatch):
    monkeypatch.setattr(processes, "_forks", lambda: False)
    loaders = drawn_loader(), drawn_loader(workers=1, processes=True)
    here, there = ([x.tolist() for x, _ in loader.epoch(2, start=1)] for loader in loaders)
    assert here == there


def test_shards_add_up_to_the_same_batches():
    whole = batches_seen(drawn_loader(), directory="one")
    assert batches_seen(drawn_loader(), devices=["cpu", "numpy", "cpu"]) == whole


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"weights": WEIGHTS[::-1]}, r"weights was checksum \w+ and is now checksum"),
        ({}, {"lengths": LENGTHS + 1}, r"lengths was checksum \w+ and is now checksum"),
        ({}, {"weights": None}, r"weights was checksum \w+ and is now absent"),
        ({"lengths": None}, {}, "lengths was absent and is now checksum"),
    ],
)
def test_other_weights_or_lengths_are_noticed(before, after, message):
    batches_seen(drawn_loader(**before), at(1, 2))
    with pytest.raises(singe.SingeError, match=rf"train_loader\.{message}"):
        batches_seen(drawn_loader(**after))
    with pytest.raises(singe.SingeError, match=f"middle of an epoch.*{message}"):
        counter(directory="branch").fit(drawn_loader(**after), resume_from=checkpoints()[-1])


def test_the_same_numbers_in_another_form_resume():
    batches_seen(drawn_loader(), at(1, 2))
    weights = (WEIGHTS / 7 * (1 + 1e-15 * np.arange(14))).tolist()
    assert len(batches_seen(drawn_loader(weights=weights, lengths=LENGTHS * 1.0))) == 6


@pytest.mark.parametrize("shuffle", [False, True])
def test_validation_by_length_counts_each_item_once_with_one_program(shuffle):
    def step(model, batch):
        traced.append(1)
        return train.Output(model.w + batch.sum(1).mean())

    traced, rows = [], [[1.0] * length for length in (9, 2, 7, 30, 4, 12, 3, 21, 5, 16)]
    options = {"lengths": list(map(len, rows)), "batcher": lambda items: data.pad(items, 0)}
    trainer = learner(Scalar(), step=step, jit=True, free_axes={0: ("batch", "length")})
    loader = data.DataLoader(rows, 4, shuffle=shuffle, **options)
    assert trainer.evaluate(loader)["valid/loss"] == pytest.approx(10.9)
    assert len(traced) == 1


def test_weighted_validation_uses_one_draw_in_every_epoch():
    valid = data.DataLoader(data.ArrayDataset(np.arange(20.0)), 20, weights=np.ones(20))
    ((drawn,),) = valid.epoch(1)
    trainer = counter(valid_step=times_x, epochs=3)
    trainer.fit([np.zeros(1)], valid)
    expected = [epoch * drawn.mean().item() for epoch in (1, 2, 3)]
    assert [entry["valid/loss"] for entry in trainer.history] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shuffle", "options"), [(False, {"jit": True}), (True, {"devices": ["cpu", "numpy"]})]
)
def test_predictions_by_length_are_in_the_datasets_order(shuffle, options):
    def batcher(items):
        return {"ids": data.pad(items, 0), "names": list(map(str, items))}

    def step(model, batch):
        ids = batch["ids"]
        parts = {"names": batch["names"], "rest": [ids[:, :1], (ids.sum(1), None)]}
        return train.Output(model.w, parts)

    rows = [[index] * (length + 1) for index, length in enumerate(LENGTHS.tolist())]
    loader = data.DataLoader(rows, 4, shuffle=shuffle, lengths=LENGTHS, batcher=batcher)
    found = counter(step=step, free_axes={"ids": ("batch", "length")}, **options).predict(loader)
    firsts, (sums, nothing) = found["rest"]
    assert firsts.tolist() == [row[:1] for row in rows]
    assert (sums.tolist(), nothing) == (list(map(sum, rows)), None)
    assert found["names"] == list(map(str, rows))


def test_predictions_by_length_drop_the_datasets_last_items():
    assert predicted_indices(drawn_loader(weights=None, drop_last=True)) == list(range(12))


def test_predictions_that_cannot_follow_the_dataset_are_refused():
    with pytest.raises(singe.SingeError, match="the loader has weights"):
        predicted_indices(drawn_loader())
    flattening = counter(step=lambda model, batch: train.Output(model.w, [batch[0].reshape(-1)]))
    with pytest.raises(singe.SingeError, match=r"predictions\.0 has 1512 rows for 14 items"):
        flattening.predict(drawn_loader(weights=None))
