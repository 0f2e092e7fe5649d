"""Runs whose checkpoints leave the earlier epochs to a log."""

import json
import math
import os
import pathlib
import shutil
import sys
import threading

import numpy as np
import pytest
from support.training import (
    Scalar,
    at,
    callback,
    checkpoint_epochs,
    checkpoints,
    contents,
    counter,
    learner,
    numbers,
)

import singe
from singe import cli, nn, optim, train
from singe.record import limits

LOG = pathlib.Path("checkpoints", "earlier-epochs.jsonl")
COPIES = ("history.json", "metrics.jsonl")
SAVED_RUN = pathlib.Path(__file__).with_name("saved_runs") / "killed-late"


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def trainer(folder="run", epochs=20, best=2, **options):
    """One update an epoch, so w is the epoch, and the loss is its distance from the best one."""
    options = {"valid_step": lambda model, _: train.Output(abs(model.w - best)), **options}
    return counter(directory=folder, epochs=epochs, **options)


def fit(one, **options):
    return one.fit(numbers([0]), numbers([0]), **options).w.item()


def killed(folder="run", after=15, **options):
    """Leaves in `folder` what a kill would, once that epoch is saved."""

    def copy(event):
        one.best()  # waits for the writer
        shutil.copytree(
            "victim", folder, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns(".lock")
        )
        event.stop()

    one = trainer("victim", callbacks=[at(after, 1, copy, "on_valid_epoch_end")], **options)
    fit(one)
    shutil.rmtree("victim")


def expected(epochs, best=2):
    return [
        {"epoch": n, "train/loss": 1 - n, "valid/loss": abs(n - best)} for n in range(1, epochs + 1)
    ]


def alone(path):
    """The history of a new run from a lone copy. Any warning is an error."""
    pathlib.Path("lone").mkdir()
    new = trainer("lone/run", epochs=16)
    assert fit(new, resume_from=shutil.copy(path, "lone/copy.safetensors")) == 16
    shutil.rmtree("lone")
    return new.history


@pytest.mark.parametrize("keep", [2, 1000])
def test_a_late_epoch_costs_what_an_early_one_does(keep):
    """In Python calls on both threads, and in bytes where the system counts them."""
    counts, marks, counters = {}, [], pathlib.Path("/proc/self/io")

    def trace(*_):
        counts[threading.get_ident()] = counts.get(threading.get_ident(), 0) + 1

    def mark(event):
        writer = one._running[1].writer
        writer.put(lambda: None)  # after the epoch's line of train.log
        writer.wait()
        text = counters.read_text() if counters.exists() else "wchar: 0"
        marks.append((sum(counts.values()), int(text.split("wchar:")[1].split()[0])))

    hooks = [callback(on_valid_epoch_end=mark)]
    one = trainer(epochs=50, best=99, patience=5, keep=keep, callbacks=hooks)
    earlier = sys.gettrace(), threading.gettrace()
    sys.settrace(trace)
    threading.settrace(trace)
    try:
        fit(one)
    finally:
        sys.settrace(earlier[0])
        threading.settrace(earlier[1])
    # Waiting for the other thread takes a few more calls in some epochs, and numbers get longer.
    # Any cost for each earlier epoch would show 36 times.
    costs = np.diff(marks, axis=0)
    more_calls, more_bytes = costs[44:].min(axis=0) - costs[8:13].min(axis=0)
    assert more_calls <= 18
    assert more_bytes <= 150


def test_a_killed_run_has_its_history_and_resumes_in_another_place(capsys):
    killed("elsewhere")
    assert singe.load(checkpoints("elsewhere")[-1]).metadata["singe_checkpoint_format"] == 2
    assert json.loads(pathlib.Path("elsewhere/history.json").read_text()) == expected(15)
    assert cli.main(["inspect", "elsewhere"]) == 0
    assert "15 epochs done" in capsys.readouterr().out

    shutil.move("elsewhere", "run")
    resumed = trainer()
    assert (fit(resumed), fit(trainer("unbroken"))) == (20, 20)
    assert resumed.history == expected(20)
    assert contents() == contents("unbroken")


def test_a_run_that_the_first_version_with_a_log_left_goes_on():
    """The folder is never to be written again."""
    shutil.copytree(SAVED_RUN, "run", copy_function=shutil.copyfile)
    for name in COPIES:
        pathlib.Path("run", name).unlink()
    resumed = trainer()
    assert (fit(resumed), resumed.history, resumed.best().w.item()) == (20, expected(20), 2)


def test_inspect_shows_a_run_that_was_killed_while_it_added_to_the_history(capsys):
    killed()
    path = pathlib.Path("run/history.json")
    path.write_bytes(path.read_bytes()[:-20])
    assert cli.main(["inspect", "run"]) == 0
    printed = capsys.readouterr()
    assert "15 epochs done" in printed.out
    assert "history.json is damaged" in printed.err


def fail(_event):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({"epochs": 14}, 14),
        ({"patience": 3}, 14),
        ({"callbacks": [at(14, 1, hook="on_valid_epoch_end")]}, 14),
        ({"callbacks": [at(15, 1, fail)]}, 14),
    ],
    ids=["finished", "out of patience", "stopped", "failed"],
)
def test_the_last_and_the_best_checkpoint_stand_alone_after_any_end(options, last):
    try:
        fit(trainer(best=11, **options))
    except ZeroDivisionError:
        assert "epochs" not in options
    assert checkpoint_epochs() == [11, 13, last]
    best, _, newest = checkpoints()
    for path, epoch in ((best, 11), (newest, last)):
        assert singe.load(path).metadata["singe_checkpoint_format"] == 1
        assert alone(path)[:epoch] == expected(epoch, best=11)
    assert json.loads(pathlib.Path("run/history.json").read_text()) == expected(last, best=11)


def test_a_run_that_was_killed_after_its_last_epoch_is_completed_by_the_next_fit():
    killed()
    with pytest.warns(singe.SingeWarning, match="already finished"):
        fit(trainer(epochs=15))
    assert alone(checkpoints()[-1]) == expected(16)


DAMAGE = {
    "torn after the checkpoint": lambda raw: raw + b'{"epoch": 8, "tra',
    "cut short": lambda raw: raw[:-9],
    "zeroed": lambda raw: bytes(len(raw)),
    "one digit": lambda raw: raw.replace(b"3.0", b"7.0"),
    "no entries": lambda raw: b"[]\n5\n" * 20,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("intact", COPIES)
def test_a_damaged_log_loses_nothing(damage, intact):
    killed(after=12)
    for name in {LOG, *COPIES} - {intact}:
        path = pathlib.Path("run", name)
        path.write_bytes(damage(path.read_bytes()))
    resumed = trainer(epochs=13)
    assert (fit(resumed), resumed.history) == (13, expected(13))
    assert list(map(json.loads, ("run" / LOG).read_text().splitlines())) == expected(5)


def test_files_that_are_deleted_while_the_run_goes_on_come_back():
    def delete(_event):
        one.best()
        for name in (LOG, "history.json"):
            pathlib.Path("run", name).unlink()

    one = trainer(epochs=14, callbacks=[at(12, 1, delete)])
    fit(one)
    pathlib.Path("run/metrics.jsonl").unlink()
    pathlib.Path("run/history.json").unlink()
    new = trainer("new")
    fit(new, resume_from=checkpoints()[-2])
    assert new.history == expected(20)


def test_without_any_history_the_weights_the_best_model_and_the_patience_remain():
    killed()
    for name in COPIES:
        pathlib.Path("run", name).unlink()
    damaged = DAMAGE["one digit"](("run" / LOG).read_bytes())
    ("run" / LOG).write_bytes(damaged)
    resumed = trainer(patience=16)
    with pytest.warns(singe.SingeWarning, match="epochs 1 to 7 .* now NaN"):
        assert fit(resumed) == 18
    assert resumed.best().w.item() == 2
    assert [entry["epoch"] for entry in resumed.history] == list(range(1, 19))
    known = [entry for entry in resumed.history if not math.isnan(entry["valid/loss"])]
    assert known == [expected(2)[1], *expected(18)[7:]]
    assert ("run" / LOG).with_suffix(".damaged").read_bytes() == damaged


def test_a_checkpoint_from_along_the_way_starts_a_run_with_the_history_and_the_best():
    killed(best=11)
    before = contents()
    new = trainer("new", best=11)
    assert fit(new, resume_from=checkpoints()[-2]) == 20
    assert (new.history, new.best().w.item()) == (expected(20, best=11), 11)
    assert contents() == before


@pytest.mark.parametrize("place", [".", "other/checkpoints"])
def test_a_lone_copy_keeps_its_weights_and_takes_no_other_runs_history(place):
    killed()
    killed("other", after=16, best=5)
    copy = shutil.copy(checkpoints()[-1], pathlib.Path(place, "copy.safetensors"))
    new = trainer("new")
    with pytest.warns(singe.SingeWarning, match="copy.safetensors keeps the history of epochs"):
        assert fit(new, resume_from=copy) == 20
    assert new.history[7:] == expected(20)[7:]
    assert math.isnan(new.history[0]["valid/loss"])


def test_the_log_keeps_infinities_and_a_warning_says_when_they_are_lost():
    metric = callback(
        name="m", higher_is_better=False, measure=lambda _: {"n": 1}, compute=lambda _: math.inf
    )
    killed(after=10, metrics=[metric])
    shutil.copytree("run", "without", copy_function=shutil.copyfile)
    ("without" / LOG).unlink()
    resumed, restored = (trainer(name, epochs=11, metrics=[metric]) for name in ("run", "without"))
    fit(resumed)
    with pytest.warns(singe.SingeWarning, match="was infinite is now NaN"):
        fit(restored)
    assert resumed.history[0]["train/m"] == math.inf
    assert math.isnan(restored.history[0]["train/m"])


def test_a_larger_models_checkpoints_hold_more_epochs():
    class Large(Scalar):
        def __init__(self):
            super().__init__()
            self.table = nn.State(singe.zeros(60_000))

    large = learner(Large(), optim.SGD(lr=1), step=lambda m, _: train.Output(-m.w), epochs=14)
    large.fit(numbers([0]))
    assert len(singe.load(checkpoints()[0]).metadata["history"]) == 12


def test_a_history_too_long_for_one_file_stays_in_the_log(monkeypatch):
    fit(trainer("probe", epochs=10))
    raw = checkpoints("probe")[-2].read_bytes()
    monkeypatch.setattr(limits, "HEADER_BYTES", int.from_bytes(raw[:8], "little") + 200)
    fit(trainer(epochs=25))
    assert singe.load(checkpoints()[-1]).metadata["singe_checkpoint_format"] == 2
    resumed = trainer(epochs=26)
    assert (fit(resumed), resumed.history) == (26, expected(26))


def test_a_completed_checkpoint_that_does_not_read_back_replaces_nothing(monkeypatch):
    dumps = singe.record.dumps
    with monkeypatch.context() as patch:
        patch.setattr(singe.record, "dumps", lambda *args, **kwargs: dumps(*args, **kwargs)[:-1])
        with pytest.raises(singe.SingeError, match="did not read back"):
            fit(trainer(epochs=10, best=99, keep=1))
    resumed = trainer(epochs=11, best=99, keep=1)
    assert (fit(resumed), resumed.history) == (11, expected(11, best=99))
