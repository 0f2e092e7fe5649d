import shutil
import signal
import types

import pytest
from support.training import at, callback, checkpoints, counter, numbers, rows

import singe
from singe import train
from singe.train.distributed import stopping


@pytest.fixture
def timed(monkeypatch):
    """A learner whose updates take a second each. Its model is best when w is 4."""
    clock = types.SimpleNamespace(monotonic=lambda: clock.now, now=0)
    monkeypatch.setattr(stopping, "time", clock)

    def make(seconds, callbacks=(), **options):
        tick = callback(on_train_item=lambda event: setattr(clock, "now", clock.now + 1))
        return counter(
            valid_step=lambda model, _: train.Output(abs(model.w - 4)),
            checkpoint_seconds=seconds,
            callbacks=[tick, *callbacks],
            **{"keep": 99} | options,
        )

    return make


PAIR = numbers([0, 0]), numbers([0])


def saved_steps(folder="run"):
    return [int(path.stem.split("-")[3]) for path in checkpoints(folder)]


def test_short_epochs_are_saved_by_the_clock_with_the_best_and_the_last(timed):
    bests = []
    look = callback(on_valid_epoch_end=lambda _: bests.append(trainer.best().w.item()))
    trainer = timed(7, [look], epochs=10)
    trainer.fit(*PAIR)
    assert saved_steps() == [4, 7, 14, 20]
    assert bests == [2] + [4] * 9
    assert singe.load("run/best.safetensors")["w"].item() == trainer.best().w.item() == 4
    assert [row["epoch"] for row in rows()] == list(range(1, 11))


def test_the_first_checkpoint_may_come_after_many_epochs(timed):
    for epochs in (30, 60):
        trainer = timed(999, epochs=epochs, monitor="train/loss")
        trainer.fit(*PAIR)
    assert saved_steps() == [60, 120]
    assert [entry["train/loss"] for entry in trainer.history] == [-0.5 - 2 * n for n in range(60)]


def test_a_long_epoch_is_saved_on_the_way_even_between_updates(timed):
    timed(3, accumulate=2).fit(numbers([0] * 8))
    assert [path.stem[-8:] for path in checkpoints()] == ["h-000003", "h-000006", "00000004"]


def test_checkpoint_every_still_holds_at_the_end_of_an_epoch(timed):
    timed(99, epochs=7, checkpoint_every=5).fit(*PAIR)
    assert saved_steps() == [4, 5, 10, 14]


@pytest.mark.parametrize(
    ("action", "error", "steps"),
    [
        (lambda _: signal.raise_signal(signal.SIGTERM), SystemExit, [4, 7]),
        (lambda _: 1 / 0, ZeroDivisionError, [4, 6]),
    ],
)
def test_what_waits_for_the_clock_is_saved_when_the_run_is_cut_short(timed, action, error, steps):
    with pytest.raises(error):
        timed(99, [at(4, 1, action)], epochs=9).fit(*PAIR)
    assert saved_steps() == steps


@pytest.mark.parametrize("epoch", [2, 3, 5])
def test_a_killed_run_ends_as_an_unbroken_one(timed, epoch):
    """A copy of the folder is what a kill would leave."""

    def copy(_event):
        whole._running[1].writer.wait()
        shutil.copytree("run", "killed", ignore=shutil.ignore_patterns(".*"))

    options = {"epochs": 20, "patience": 4, "keep": 1}
    whole = timed(3, [at(epoch, 2, copy)], **options)
    whole.fit(*PAIR)
    resumed = timed(None, directory="killed", **options)
    assert resumed.fit(*PAIR).w.item() == 12
    assert (resumed.history, rows("killed")) == (whole.history, rows())
    assert resumed.best().w.item() == whole.best().w.item() == 4


@pytest.mark.parametrize("seconds", [-1, float("nan"), "60", True])
def test_seconds_are_a_number_from_0(seconds):
    with pytest.raises(singe.SingeError, match="checkpoint_seconds must be"):
        counter(checkpoint_seconds=seconds)
