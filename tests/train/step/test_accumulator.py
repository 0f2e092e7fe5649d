import math

import numpy as np
import pytest
from support.training import (
    LABELS,
    POINTS,
    Scalar,
    callback,
    contents,
    counter,
    learner,
    network,
    numbers,
    times_x,
    values,
)

import singe
from singe import data, nn, optim, train


def masked_mean(model, batch):
    """0 / 0 where every token is ignored."""
    x, mask = batch
    return train.Output((model.w * x * mask).sum() / mask.sum(), count=mask.sum())


def shares(*counts_and_values):
    return [
        (np.full(3, value, np.float32), (np.arange(3) < count).astype(np.float32))
        for count, value in counts_and_values
    ]


def test_the_last_short_window_makes_an_update(mode):
    seen = []
    trainer = counter(
        optim.SGD(lr=optim.StepDecay(initial=1, every=1, factor=0.5)),
        step=times_x,
        accumulate=2,
        jit=mode.compiled,
        callbacks=[callback(on_train_item=lambda e: seen.append((e.step, e.model.w.item())))],
    )
    assert trainer.fit(numbers([1, 2, 3, 4, 5])).w.item() == -4.5
    assert seen == [(0, 0), (1, -1.5), (1, -1.5), (2, -1.5 - 3.5 / 2), (3, -4.5)]


@pytest.mark.parametrize("first", range(3))
def test_batches_are_weighed_by_their_counts(mode, first):
    batches = shares((1, 8), (3, 2), (0, 5))
    trainer = counter(step=masked_mean, accumulate=3, jit=mode.compiled)
    assert trainer.fit(batches[first:] + batches[:first]).w.item() == -3.5


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_update_that_counts_nothing_has_zero_gradients(mode, accumulate):
    trainer = counter(step=masked_mean, accumulate=accumulate, jit=mode.compiled)
    batches = shares((0, 5), (0, 5), (2, 3))
    assert trainer.fit(batches, batches).w.item() == -3
    assert trainer.history == [{"epoch": 1, "train/loss": 0, "valid/loss": -9}]


def test_a_count_may_be_the_number_zero():
    trainer = counter(step=lambda model, _: train.Output(model.w * math.nan, count=0), jit=True)
    assert trainer.fit(numbers([0])).w.item() == 0
    assert math.isnan(trainer.history[0]["train/loss"])
    assert contents()["history"] == [{"epoch": 1, "train/loss": None}]


@pytest.mark.parametrize("count", [-1, math.nan, math.inf])
def test_an_impossible_count_is_refused(count):
    trainer = counter(step=lambda model, batch: train.Output(model.w, count=batch[0]), jit=True)
    with pytest.raises(singe.SingeError, match=f"count is {count}.* at step 2"):
        trainer.fit(numbers([1, count]))


class Precision(train.Metric):
    name = "precision"
    higher_is_better = True

    def measure(self, output):
        predicted = output.predictions.sum()
        return {"right": (output.predictions * output.targets).sum(), "predicted": predicted}

    def compute(self, sums):
        return sums["right"] / sums["predicted"]


def test_sums_are_carried_and_divided_once(mode):
    def step(model, batch):
        losses, predicted, right = batch
        return train.Output(losses.mean() + 0 * model.w, predicted, right)

    batches = [([1.0] * 4, [1, 0, 0, 0], [1, 1, 0, 0]), ([6.0], [1, 1, 1, 1], [1, 0, 0, 0])]
    trainer = counter(step=step, metrics=[Precision(), train.Loss()], jit=mode.compiled)
    trainer.fit([tuple(map(np.array, batch)) for batch in batches])
    assert trainer.history == [{"epoch": 1, "train/loss": 2, "train/precision": 0.4}]


def test_sums_that_change_shape_are_refused():
    class PerItem(Precision):
        def measure(self, output):
            return {"right": output.extras, "predicted": 1}

    trainer = counter(step=lambda m, batch: train.Output(m.w, extras=batch[0]), metrics=[PerItem()])
    with pytest.raises(singe.SingeError, match=r"'right' has shape \(2,\) for one .* \(1,\)"):
        trainer.fit(numbers([1, 2, 3], 2))


@pytest.mark.parametrize("jit", [False, True])
def test_accumulating_equals_one_large_batch(jit):
    class Net(nn.Module):
        def __init__(self):
            self.first, self.unused = nn.Linear(4, 4), nn.Linear(1, 1)
            self.again = self.first

        def forward(self, x):
            return self.again(self.first(x.reshape(-1, 4)))

    model, dataset = Net().freeze("first.bias"), data.ArrayDataset(POINTS, LABELS)
    rule = optim.AdamW(lr=0.1, weight_decay=0.5, clip_norm=0.1)
    whole = learner(model, rule, directory="whole", epochs=2).fit(data.DataLoader(dataset, 15))
    parts = learner(model, rule, accumulate=3, epochs=2, jit=jit).fit(data.DataLoader(dataset, 5))
    np.testing.assert_allclose(parts.first.weight, whole.first.weight, atol=1e-6)
    assert parts.first.weight is parts.again.weight
    assert values(parts.unused) == values(model.unused)
    assert parts.first.bias.tolist() == model.first.bias.tolist()


def test_running_state_sees_every_batch_of_a_long_window_with_two_programs():
    traces = []

    def step(model, batch):
        traces.append(None)
        return train.classify(model, batch)

    loader, expected = data.DataLoader(data.ArrayDataset(POINTS, LABELS), 2), network()
    for x, _ in loader:
        expected = expected.update_statistics(x)
    norm = learner(step=step, accumulate=12, jit=True).fit(loader)[0]
    assert len(traces) == 2
    assert norm.num_batches_tracked.item() == 12
    np.testing.assert_allclose(norm.running_var, expected[0].running_var, rtol=1e-5)


def test_half_precision_gradients_are_added_in_full_precision():
    def step(model, batch):
        return train.Output(model.w * 1000, count=100)

    model = Scalar().astype(singe.float16)
    trainer = learner(model, optim.SGD(lr=0.001), step=step, accumulate=2, jit=True)
    assert trainer.fit(numbers([0, 0])).w.item() == -1
