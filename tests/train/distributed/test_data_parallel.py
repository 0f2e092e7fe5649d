"""Batches that are split among the devices of one process."""

import math
import threading

import numpy as np
import pytest
from support.sharing import assert_same_training, branching, branching_loaders
from support.training import (
    LABELS,
    POINTS,
    Scalar,
    at,
    callback,
    contents,
    counter,
    learner,
    loaders,
    network,
    numbers,
    times_x,
    values,
)

import singe
from singe import data, nn, optim, train
from singe.backends import devices
from singe.train import plan
from singe.train.distributed import group

TWO, THREE = ["cpu", "torch"], ["cpu", "torch", "numpy"]


def outputs_of(trainer_of, loader, **options):
    seen = []
    hooks = callback(on_train_item=lambda event: seen.append(event.output))
    trainer_of(callbacks=[hooks], **options).fit(loader)
    return seen


@pytest.mark.parametrize(
    ("chosen", "jit", "accumulate"),
    [(TWO, True, 1), (["torch", "cpu"], True, 2), (THREE, False, 1), (["cpu", "cpu"], False, 3)],
)
def test_several_devices_train_as_one_does(chosen, jit, accumulate):
    one = branching(directory="one", accumulate=accumulate, jit=False)
    many = branching(devices=chosen, accumulate=accumulate, jit=jit)
    expected, model = one.fit(*branching_loaders()), many.fit(*branching_loaders())
    assert model.devices() == chosen[:1]
    assert_same_training((values(model), many.history), (values(expected), one.history))
    valid = branching_loaders()[1]
    assert many.evaluate(valid) == pytest.approx(one.evaluate(valid), abs=1e-4)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("first", range(3))
def test_shares_are_weighed_by_their_counts(first, jit):
    def step(model, batch):
        x, mask = batch
        return train.Output((model.w * x * mask).sum() / mask.sum(), count=mask.sum())

    x = np.repeat([[8.0], [2.0], [5.0]], 3, 1)
    mask = np.array([[1.0, 0, 0], [1, 1, 1], [0, 0, 0]])
    batch = np.roll(x, first, 0), np.roll(mask, first, 0)
    assert counter(step=step, devices=THREE, jit=jit).fit([batch]).w.item() == -3.5


def test_each_device_has_a_thread_and_they_work_side_by_side():
    together, seen = threading.Barrier(2, timeout=60), set()

    def step(model, batch):
        together.wait()
        seen.add((threading.get_ident(), model.w.device, batch[0].device, singe.ones(1).device))
        return times_x(model, batch)

    before = threading.active_count()
    counter(step=step, devices=TWO).fit(numbers(range(6), 2))
    assert len({thread for thread, *_ in seen}) == 2
    assert {tuple(places) for _, *places in seen} == {("cpu",) * 3, ("torch",) * 3}
    assert threading.active_count() == before


def test_a_batcher_gets_each_share_unpadded_and_items_keep_their_draws():
    class Drawn:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return data.rng().random()

    def batcher(items):
        given.append(items)
        return {"names": list(map(str, items))}

    given = []
    (first, second) = data.DataLoader(Drawn(), 5, batcher=list).epoch(1)
    outputs = outputs_of(counter, data.DataLoader(Drawn(), 5, batcher=batcher), devices=THREE)
    assert given == [first[:2], first[2:4], first[4:], second]
    assert [output.count for output in outputs] == [5, 1]


@pytest.mark.parametrize("options", [{"workers": 2}, {"workers": 2, "processes": True}])
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_workers_load_shares(options):
    loader = data.DataLoader(data.ArrayDataset(np.arange(7.0)), 3, **options)
    assert counter(step=times_x, devices=TWO).fit(loader).w.item() == -(1 + 4 + 6)


@pytest.mark.parametrize("jit", [False, True])
def test_another_loaders_batches_are_cut_and_the_outputs_joined(jit):
    def step(model, batch):
        x = batch["x"]
        extras = {"names": batch["names"], "size": singe.full((len(x),), len(x))}
        return train.Output((model.w * x).mean() + x.mean(), x * batch["scale"], extras=extras)

    batch = {"x": np.arange(3.0), "names": ["a", "b", "c"], "scale": np.array(2.0)}
    (output,) = outputs_of(counter, [batch], step=step, devices=TWO, jit=jit)
    assert (output.loss.item(), output.count) == (1, 3)
    assert output.predictions.tolist() == [0, 2, 4]
    assert output.extras["names"] == ["a", "b", "c"]
    assert output.extras["size"].tolist() == [2, 2, 1]


@pytest.mark.parametrize(
    ("batch", "message"),
    [((np.ones(7), np.ones(2)), "batch.0 has 7, batch.1 has 2 rows"), ({"a": 1}, "no tensor")],
)
def test_a_batch_that_cannot_be_cut_is_refused(batch, message):
    with pytest.raises(singe.SingeError, match=message):
        counter(devices=TWO).fit([batch])


def test_shares_have_their_own_draws():
    def step(model, batch):
        return train.Output(model.w, singe.random.uniform((1,)))

    outputs = outputs_of(counter, numbers(range(6), 3), step=step, devices=THREE, jit=True)
    assert len({draw for output in outputs for draw in output.predictions.tolist()}) == 6


@pytest.mark.parametrize("jit", [False, True])
def test_running_state_is_the_mean_of_the_shares_by_count(jit):
    loader = data.DataLoader(data.ArrayDataset(POINTS[:5], LABELS[:5]), 5)
    norm = learner(devices=TWO, jit=jit).fit(loader)[0]
    three, two = (
        network().update_statistics(singe.tensor(x))[0] for x in np.split(POINTS[:5], [3])
    )
    for name in ("running_mean", "running_var"):
        expected = (3 * getattr(three, name) + 2 * getattr(two, name)) / 5
        np.testing.assert_allclose(getattr(norm, name), expected, rtol=1e-5)
    assert norm.num_batches_tracked.tolist() == 1


def test_state_keeps_what_no_float32_mean_could():
    class Counting(Scalar):
        def __init__(self):
            super().__init__()
            self.calls = nn.State(singe.tensor(2**40 + 1))
            self.highest = nn.State(singe.tensor(-math.inf))
            self.idle = nn.State(singe.tensor(0.1))

    def step(model, batch):
        return train.Output(model.highest.update(model.calls.update(model.w, add=1)))

    model = learner(Counting(), step=step, devices=THREE).fit(numbers(range(8), 7))
    assert (model.calls.item(), model.highest.item()) == (2**40 + 3, -math.inf)
    assert model.idle.item() == Counting().idle.item()


@pytest.mark.parametrize(("dtype", "x"), [(singe.float64, 1 + 2**-40), (singe.float16, 1000.0)])
def test_gradients_are_added_in_enough_precision(dtype, x):
    def step(model, batch):
        return train.Output(model.w * x, count=100)

    trainer = learner(Scalar().astype(dtype), optim.SGD(lr=1), step=step, devices=TWO)
    assert trainer.fit(numbers([0, 0], 2)).w.item() == -x


def test_shares_may_use_other_parameters_and_give_other_sums():
    class Pair(nn.Module):
        def __init__(self):
            self.by_size = [nn.Param(singe.ones(())) for _ in range(3)]

    class Sizes(train.Metric):
        name, higher_is_better = "sizes", False

        def measure(self, output):
            return {"shares": 1, str(output.count): 1}

        def compute(self, sums):
            return 100 * sums["shares"] + 10 * sums["2"] + sums["1"]

    def step(model, batch):
        return train.Output(3 * model.by_size[len(batch[0])])

    rule = optim.SGD(lr=1, weight_decay=0.5)
    trainer = learner(Pair(), rule, step=step, devices=THREE, metrics=[Sizes()], jit=True)
    model = trainer.fit(numbers(range(4), 4))
    assert [x.item() for x in model.by_size] == [1, 1 - 1.5 - 0.5, 1 - 1.5 - 0.5]
    assert trainer.history[0]["train/sizes"] == 312


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda m, batch: train.Output(m.w + 1 / (batch[0].sum() + 1)), "loss is inf at step 2"),
        (lambda m, batch: train.Output(m.w, count=batch[0]), "count is -1.0 at step 2"),
        (lambda m, batch: train.Output(m.w + {2: 0}[batch[0].item()]), "-1"),
    ],
)
def test_a_fault_of_one_share_ends_the_run(step, message):
    with pytest.raises((singe.SingeError, KeyError), match=message):
        counter(step=step, devices=TWO).fit(numbers([2, 2, 2, -1], 2))


def test_a_share_too_small_for_batch_norm_is_explained():
    loader = data.DataLoader(data.ArrayDataset(np.eye(3), np.arange(3)), 3)
    with pytest.raises(singe.SingeError, match=r"(?s)one value per channel.*split into 2 shards"):
        learner(nn.BatchNorm1d(3), devices=["cpu", "numpy"]).fit(loader)


def test_a_run_on_several_devices_resumes_bit_for_bit_within_a_window():
    options = {"devices": ["cpu", "cpu"], "accumulate": 2, "epochs": 2, "jit": True}
    learner(directory="whole", **options).fit(*loaders())
    learner(callbacks=[at(2, 1)], **options).fit(*loaders())
    learner(**options).fit(*loaders())
    assert contents()["tensors"][:2] == contents("whole")["tensors"][:2]
    assert contents()["history"] == contents("whole")["history"]


@pytest.mark.parametrize(("before", "after"), [(["cpu"], ["torch"]), (["cpu"], TWO), (TWO, None)])
def test_a_checkpoint_resumes_on_other_devices(before, after):
    whole = branching(directory="whole", accumulate=2, jit=False)
    expected = whole.fit(*branching_loaders())
    branching(devices=before, accumulate=2, callbacks=[at(2, 1)]).fit(*branching_loaders())
    resumed = branching(devices=after, accumulate=2)
    model = resumed.fit(*branching_loaders())
    assert model.devices() == (after or ["cpu"])[:1]
    assert_same_training((values(model), resumed.history), (values(expected), whole.history))


def test_a_share_is_compiled_once_for_each_size():
    traces = []

    def step(model, batch):
        traces.append((model.training, len(batch[0]), batch[0].device))
        return train.classify(model, batch)

    branching(step=step, devices=TWO).fit(branching_loaders()[0])
    assert sorted(traces) == [(True, 1, "cpu"), (True, 4, "cpu"), (True, 4, "torch")]


def test_the_log_tells_of_shares_that_stay_empty(capsys):
    counter(devices=THREE, display="plain").fit(numbers([1, 2], 2))
    assert "A batch_size of 2 leaves 1 of 3 shards empty." in capsys.readouterr().out


def test_processes_on_one_machine_take_turns_at_its_gpus(monkeypatch):
    gpus = ["torch:cuda:0", "torch:cuda:1"]
    monkeypatch.setattr(devices, "devices", lambda: ["cpu", *gpus])
    for name in ("cuda", gpus[0]):
        monkeypatch.setitem(devices._BACKENDS, name, callback(device=gpus[0]))
    monkeypatch.setattr(group.ProcessGroup, "local_rank", 3)
    assert plan.device_names(["cuda", gpus[0]], ["cpu"]) == gpus[::-1]
    assert plan.device_names(None, gpus[:1]) == gpus[1:]
    assert plan.device_names(None, gpus[1:]) == plan.device_names(None, ["cpu"]) == []
