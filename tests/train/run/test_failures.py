import contextlib
import errno
import itertools
import math
import os
import pathlib
import threading
import warnings

import numpy as np
import pytest
from support import killing
from support.training import (
    at,
    callback,
    checkpoint_epochs,
    checkpoints,
    contents,
    counter,
    learner,
    loaders,
    numbers,
    rows,
)

import singe
from singe import data, train
from singe.train.display.base import Plain
from singe.train.metrics.gauges import Gauge
from singe.train.run.checkpoints import Checkpoints


def test_a_full_disk_at_each_write_raises_and_loses_nothing(monkeypatch):
    def fit(folder):
        counter(epochs=2, checkpoint_every=3, keep=1, directory=folder).fit(numbers([0, 0]))

    def sync(_descriptor):
        nonlocal syncs
        syncs += 1
        if syncs == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    syncs, failing = 0, None
    fit("unbroken")
    for failing in range(1, syncs + 1):
        syncs, folder = 0, f"run-{failing}"
        with pytest.raises(singe.SingeError, match=f"cannot write .*{folder}.*No space"):
            fit(folder)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* has already finished")
            fit(folder)
        assert contents(folder) == contents("unbroken")


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_write_that_the_system_cuts_short_keeps_the_earlier_checkpoint():
    code = """
import resource
from support import killing
from support.training import *
limit = lambda event: resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
learner(epochs=1, keep=1).fit(*loaders())
learner(epochs=3, keep=1, callbacks=[at(2, 1, limit)]).fit(*loaders())
"""
    message = killing.start(code).stderr.splitlines()[-1]
    assert "epoch-0002" in message and "File too large" in message and "fitting again" in message
    assert checkpoint_epochs() == [1]
    for folder in ("run", "unbroken"):
        learner(epochs=3, keep=1, directory=folder).fit(*loaders())
    assert contents() == contents("unbroken")


def test_a_checkpoint_that_does_not_read_back_replaces_none(monkeypatch):
    def replace(source, target, replace=os.replace):
        if "epoch-0002" in str(target):
            raw = pathlib.Path(source).read_bytes()
            pathlib.Path(source).write_bytes(raw[:-1] + bytes([raw[-1] ^ 1]))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(singe.SingeError, match=r"did not read back.*epoch-0002"):
        counter(epochs=3, keep=1).fit(numbers([0]))
    assert checkpoint_epochs() == [1]


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(monkeypatch):
    may_write, write = threading.Event(), Checkpoints.write

    def late_write(*arguments):
        assert may_write.wait(60)
        write(*arguments)

    monkeypatch.setattr(Checkpoints, "write", late_write)
    hooks = [at(2, 5, lambda _: may_write.set())]
    counter(epochs=2, jit=True, callbacks=hooks).fit(numbers([0] * 5))
    assert [singe.load(path)["model.w"].item() for path in checkpoints()] == [5, 10]


def test_a_failed_write_ends_training_before_the_next_checkpoint(monkeypatch):
    def write(*_):
        raise OSError(errno.EIO, "broken")

    def wait_for_the_writer(_event):
        with contextlib.suppress(OSError):
            trainer.best()

    seen = []
    monkeypatch.setattr(Checkpoints, "write", write)
    hooks = [at(2, 1, wait_for_the_writer), callback(on_train_item=seen.append)]
    trainer = counter(epochs=2, callbacks=hooks)
    with pytest.raises(OSError, match="broken"):
        trainer.fit(numbers([0] * 5))
    assert len(seen) <= 6


@pytest.mark.parametrize("accumulate", [1, 2])
def test_weights_that_a_gradient_has_spoilt_are_never_saved(mode, accumulate):
    def step(model, batch):
        """At x = 0 the loss is 0, and the gradient NaN."""
        return train.Output(((model.w + 9) * batch[0]).sqrt().sum())

    options = {"checkpoint_every": 1, "keep": 1, "accumulate": accumulate, "jit": mode.compiled}
    with pytest.raises(
        train.Diverged, match=f"w is no longer finite after step {3 // accumulate},"
    ):
        counter(step=step, callbacks=[at(1, 3)], **options).fit(numbers([1, 1, 0, 1]))
    assert [path.stem[-8:] for path in checkpoints()] == ["h-000002"]
    assert math.isfinite(singe.load("run/model.safetensors")["w"].item())


def test_a_diverged_validation_loss_is_not_saved():
    def valid_step(model, batch):
        return train.Output(1 / (model.w - 2))

    with pytest.raises(train.Diverged, match="validation loss is inf after step 2, in epoch 2"):
        counter(valid_step=valid_step, epochs=3).fit(numbers([0]), numbers([0]))
    assert checkpoint_epochs() == [1]
    assert "Ended by Diverged" in pathlib.Path("run/train.log").read_text()


def test_a_bad_item_or_validation_step_costs_no_training():
    class Flaky(data.ArrayDataset):
        def __getitem__(self, index):
            if index == 2:
                raise OSError("unreadable")
            return super().__getitem__(index)

    def bad_step(model, batch):
        raise ZeroDivisionError

    seen = []
    hooks = [callback(on_train_item=lambda event: seen.append(event.iteration))]
    with pytest.raises(OSError, match="unreadable"):
        counter(callbacks=hooks).fit(data.DataLoader(Flaky(np.zeros(4))), numbers([0]))
    with pytest.raises(ZeroDivisionError):
        counter(callbacks=hooks, valid_step=bad_step).fit(numbers([0] * 4), numbers([0]))
    trainer = counter(callbacks=hooks)
    trainer.fit(numbers([0] * 4), numbers([0]))
    assert seen == [1, 2, 3, 4]
    assert trainer.history == [{"epoch": 1, "train/loss": -1.5, "valid/loss": -4}]


def test_a_second_process_is_refused_and_changes_nothing():
    def intrude(_event):
        code = "from support.training import *; counter().fit(numbers([0]), restart=True)"
        assert "in use by another training run" in killing.start(code).stderr

    assert counter(epochs=2, callbacks=[at(2, 1, intrude)]).fit(numbers([0])).w.item() == 2
    assert checkpoint_epochs() == [1, 2]


def test_no_thread_outlives_fit():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        learner(callbacks=[at(1, 1, lambda _: 1 / 0)]).fit(*loaders(workers=2))
    learner().fit(*loaders(workers=2))
    assert set(threading.enumerate()) <= before


class ShareOfOnes(train.Metric):
    """Undefined, in Python's arithmetic, for batches with no one in them."""

    name, higher_is_better = "share", True

    def __init__(self, formula):
        self.formula = formula

    def measure(self, output):
        return {"ones": output.targets.sum()}

    def compute(self, sums):
        return self.formula(float(sums["ones"]))


def fit_with_metric(formula, items, valid=None, **options):
    def step(model, batch):
        return train.Output(-model.w, targets=batch[0])

    fitted = counter(step=step, metrics=[ShareOfOnes(formula)], **options)
    fitted.fit(numbers(items), valid and numbers(valid))
    return fitted.history[-1]


@pytest.mark.parametrize("formula", [lambda ones: 1 / ones, lambda ones: 1 + math.log(ones)])
def test_a_metric_that_is_undefined_on_some_batches_does_not_end_the_run(formula, monkeypatch):
    monkeypatch.setattr(Plain, "SECONDS_BETWEEN_LINES", 0)
    assert fit_with_metric(formula, [0] * 100 + [1], display="plain")["train/share"] == 1
    assert rows()[0]["train/share"] is None


def test_a_metric_that_counted_nothing_is_nan():
    assert math.isnan(fit_with_metric(lambda ones: 1 / ones, [0, 0])["train/share"])


@pytest.mark.parametrize(("items", "valid"), [([0, 0], None), ([1, 0], [0])])
def test_a_metric_that_fails_is_named_and_loses_no_training(items, valid):
    with pytest.raises(ValueError, match="In compute of the metric 'share'"):
        fit_with_metric(math.log, items, valid)
    assert [path.stem for path in checkpoints()] == ["epoch-0001-step-00000002-batch-000002"]
    assert fit_with_metric(abs, items, valid)["train/share"] == sum(items)


@pytest.mark.parametrize(
    ("value", "found"),
    [
        (np.eye(2), r"ndarray of shape \(2, 2\)"),
        (np.zeros(0), r"ndarray of shape \(0,\)"),
        (np.complex128(1j), "complex128"),
        (np.array([1j]), "ndarray"),
        ((1.0, 2.0), "tuple"),
        ({"f1": 1.0}, "dict"),
        ("high", "str"),
        (None, "NoneType"),
    ],
)
def test_a_metric_that_is_no_number_is_named_and_loses_no_training(value, found, monkeypatch):
    monkeypatch.setattr(Plain, "SECONDS_BETWEEN_LINES", 0)
    with pytest.raises(singe.SingeError, match=f"'share': compute must .* number, got {found}"):
        fit_with_metric(lambda _: value, [1, 1], display="plain")
    assert [path.stem for path in checkpoints()] == ["epoch-0001-step-00000002-batch-000002"]


@pytest.mark.parametrize("make", [np.array, singe.tensor])
def test_a_metric_may_be_an_array_of_one_number_but_not_of_two(make):
    assert fit_with_metric(lambda ones: make([[ones]]), [1, 1])["train/share"] == 2
    with pytest.raises(singe.SingeError, match=r"'share'.* of shape \(2,\)"):
        fit_with_metric(lambda ones: make([ones, ones]), [1, 1], directory="other")


@pytest.mark.parametrize(
    ("good_reads", "saved"),
    [(0, []), (1, ["epoch-0001-step-00000002-batch-000002"]), (2, ["epoch-0001-step-00000003"])],
)
@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: {"fan": np.eye(2)}, r"Fan.read, for 'fan', must .* shape \(2, 2\)"),
        (lambda: 3.0, "In the gauge Fan.read"),
        (lambda: {}["gone"], "In the gauge Fan.read"),
    ],
)
def test_a_failing_gauge_is_named_and_loses_no_training(
    good_reads, saved, fail, message, monkeypatch
):
    """It is read at the start, for a row of the log, and at the end of the epoch."""
    monkeypatch.setattr("singe.train.loop.UPDATES_PER_ROW", 2)
    reads = itertools.count()

    class Fan(Gauge):
        def read(self):
            return {"fan": 1} if next(reads) < good_reads else fail()

    with pytest.raises(Exception, match=message):
        counter(epochs=2, metrics=[Fan()]).fit(numbers([0] * 3))
    assert [path.stem for path in checkpoints()] == saved


def test_a_metric_is_told_what_it_lacks():
    metric = callback(name="m", measure=dict, compute=len)
    with pytest.raises(singe.SingeError, match=r"lacks higher_is_better\.$"):
        counter(metrics=[metric])
