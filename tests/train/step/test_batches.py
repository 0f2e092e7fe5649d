import collections
import pathlib
import types

import numpy as np
import pytest
from support.optional import torch
from support.training import (
    LABELS,
    POINTS,
    at,
    callback,
    count_steps,
    counter,
    learner,
    loaders,
    network,
    numbers,
    times_x,
    values,
)

import singe
from singe import data, train


def fit_counting_traces(step, batches, **options):
    traces = []

    def counted(model, batch):
        output = step(model, batch)
        traces.append(None)
        return output

    return counter(step=counted, jit=True, **options).fit(batches).w.item(), len(traces)


def named_batches(count=10):
    return [
        {
            "x": singe.ones(2),
            "names": [f"a{n}", f"b{n}"],
            "words": [["word"] * n],
            "number": n,
            "source": (pathlib.Path(f"{n}.png"), np.array([f"{n}"]), object()),
            "task": "ab"[n % 2],
        }
        for n in range(count)
    ]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_values_that_the_step_only_passes_on_pick_no_program(accumulate):
    def step(model, batch):
        return train.Output(-model.w, extras=(batch["names"], batch["number"]))

    extras = []
    hooks = [callback(on_train_item=lambda event: extras.append(event.output.extras))]
    found = fit_counting_traces(step, named_batches(), callbacks=hooks, accumulate=accumulate)
    assert found == (10 / accumulate, accumulate)
    assert extras == [([f"a{n}", f"b{n}"], n) for n in range(10)]


@pytest.mark.parametrize(
    ("factor", "programs"),
    [
        (lambda b: len(b["names"]), 1),
        (lambda b: b["number"], 1),
        (lambda b: 2 * b["number"] + 1, 1),
        (lambda b: 3 if b["task"] == "a" else 1, 2),
        (lambda b: {"a": 3}.get(b["task"], 1), 2),
        (lambda b: 3 if isinstance(b["task"], str) else 1, 2),
        (lambda b: 3 if f"{b['task']}" == "a" else 1, 2),
        (lambda b: 3 if b["task"].startswith("a") else 1, 2),
        (lambda b: 3 if b["task"] in "cab"[:2] else 1, 2),
        (lambda b: int((b["source"][1] == "2").sum()), 4),
        (lambda b: int(b["names"][1][1:]), 4),
        (lambda b: b["x"][: b["number"]].sum(), 4),
        (lambda b: b["number"] + 1 + {2: 10}.get(b["number"], 0), 4),
        (lambda b: b["number"] + 1 + 10 * isinstance(b["number"], int), 4),
    ],
)
def test_values_that_the_step_uses_have_their_effect(factor, programs):
    batches = named_batches(4)
    found = fit_counting_traces(lambda m, b: train.Output(-m.w * factor(b)), batches)
    assert found == (sum(float(factor(batch)) for batch in batches), programs)


def test_a_changing_int_may_be_the_count():
    def step(model, batch):
        return train.Output(-model.w * batch[0].mean(), count=batch[1])

    batches = [(np.array([8.0]), 1), (np.array([2.0]), 3), (np.array([5.0]), 0)]
    assert fit_counting_traces(step, batches, accumulate=3) == (3.5, 2)


def test_a_batch_of_nothing_but_strings_has_a_length():
    """The first trace ends when the length is asked for."""
    assert fit_counting_traces(count_steps, data.DataLoader(list("abcdefghij"), 2)) == (5, 2)


def test_an_error_of_the_step_is_its_own():
    with pytest.raises(KeyError, match="label") as caught:
        fit_counting_traces(lambda model, batch: batch["label"], named_batches())
    assert caught.value.__context__ is None


def test_a_part_that_escapes_from_the_step_says_so():
    kept = []
    fit_counting_traces(lambda m, b: kept.append(b["names"]) or train.Output(m.w), named_batches())
    with pytest.raises(singe.SingeError, match=r"escaped.*extras"):
        len(kept[0])


def test_tensors_hidden_in_an_object_are_refused():
    with pytest.raises(singe.SingeError, match="tensors in a SimpleNamespace"):
        batches = [types.SimpleNamespace(x=singe.ones(1))]
        fit_counting_traces(lambda m, b: train.Output(m.w * b.x.sum(), count=1), batches)


def test_any_sized_iterable_trains_like_singes_loader(mode):
    dataset = data.ArrayDataset(POINTS, LABELS)
    pairs = [(POINTS[n : n + 8], LABELS[n : n + 8]) for n in range(0, 24, 8)]
    results = []
    for loader in (data.DataLoader(dataset, 8), pairs, torch.utils.data.DataLoader(dataset, 8)):
        options = {"epochs": 2, "jit": mode.compiled, "directory": None}
        trainer = learner(callbacks=[at(1, 2)], **options)
        trainer.fit(loader, loader)
        results.append((values(trainer.fit(loader, loader)), trainer.history))
    assert results[0] == results[1] == results[2]
    assert len(results[0][1]) == 2


def test_a_mapping_that_is_no_dict_is_a_batch():
    batches = [collections.UserDict(x=np.array([n], np.float32)) for n in range(4)]
    found = fit_counting_traces(lambda m, b: train.Output(-m.w * b["x"].sum()), batches)
    assert found == (6, 1)


@pytest.mark.parametrize("jit", [False, True])
def test_one_named_device_gets_the_model_and_the_batches(jit):
    model = counter(step=times_x, devices=["torch"], jit=jit).fit(numbers([1, 2]))
    assert (model.w.device, model.w.item()) == ("torch", -3)


class Claims:
    def __init__(self, length, batches):
        self.length, self.batches = length, batches

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter([(singe.ones(1),)] * self.batches)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (iter([1]), "only once"),
        (data.ArrayDataset(POINTS, LABELS), "holds no batches"),
        (data.subset(data.ArrayDataset(POINTS, LABELS), [0, 1]), "holds no batches"),
        (POINTS, "holds no batches"),
        ("data.csv", "holds no batches"),
        ([], "gives no batch"),
        (Claims(3, 2), "length 3, but gave fewer"),
        (Claims(2, 3), "length 2, but gave more"),
    ],
)
def test_what_is_no_loader_is_refused(loader, message):
    with pytest.raises(singe.SingeError, match=message):
        counter().fit(loader)


def test_what_is_no_loader_of_pytorchs_is_refused():
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(())

    with pytest.raises(singe.SingeError, match="holds no batches"):
        counter().fit(torch.ones(2))
    with pytest.raises(singe.SingeError, match="has no length"):
        counter().fit(torch.utils.data.DataLoader(Endless()))


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    ("batcher", "means"),
    [
        (list, lambda batch: singe.stack([x.mean() for x in batch])),
        (
            lambda items: (np.concatenate(items), np.array([x[0] for x in items])),
            lambda batch: batch[1],
        ),
    ],
    ids=["a list of items", "tokens before labels"],
)
def test_a_ragged_batch_is_weighed_by_its_items(batcher, means, jit):
    def step(model, batch):
        return train.Output((model.w * means(batch)).mean())

    items = [np.full(n, n, np.float32) for n in (3, 4, 11)]
    loader = data.DataLoader(items, 2, batcher=batcher)
    fitted = counter(step=step, accumulate=2, jit=jit)
    assert fitted.fit(loader).w.item() == -6
    assert fitted.evaluate(loader) == {"valid/loss": -36}


@pytest.mark.parametrize("batch_size", [1, 2])
def test_items_that_are_batches_already_are_weighed_by_their_rows(batch_size):
    items = [np.full(n, n, np.float32) for n in (3, 4, 13)]
    loader = data.DataLoader(items, batch_size, batcher=lambda some: (np.concatenate(some),))
    assert counter(step=times_x, accumulate=3).fit(loader).w.item() == pytest.approx(-194 / 20)


def test_batches_follow_a_model_that_is_not_on_the_default_device():
    model = learner(network().to("numpy")).fit(*loaders())
    assert list(model.devices()) == ["numpy"]
    assert values(model) == values(learner(devices=["numpy"], directory="b").fit(*loaders()))


def test_classify_says_what_to_do_for_sequences():
    with pytest.raises(singe.SingeError, match=r"classify: .*\(2, 3, 5\).*write a step"):
        train.classify(
            lambda x: x, (singe.zeros((2, 3, 5)), singe.zeros((2, 3), dtype=singe.int64))
        )
