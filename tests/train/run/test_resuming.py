import dataclasses
import os
import pathlib
import shutil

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
    network,
    numbers,
    rows,
    times_x,
    values,
)

import singe
from singe import optim, train

SAVED_RUNS = pathlib.Path(__file__).with_name("saved_runs")


def test_a_schedule_goes_on_in_a_new_process_and_then_nothing_is_trained():
    code = """
from support import killing
from support.training import *
rule = optim.SGD(lr=optim.StepDecay(initial=0.8, every=3, factor=0.5))
show = callback(on_train_item=lambda e: print(e.epoch, e.step, round(e.model.w.item(), 4)))
counter(rule, epochs=4, jit=True, callbacks=[show, at(2, 3)]).fit(numbers([0, 0, 0]))
"""
    first, second, third = (killing.start(code) for _ in range(3))
    assert first.stdout.splitlines()[-1] == "2 6 3.6"
    expected = ["3 7 3.8", "3 8 4.0", "3 9 4.2", "4 10 4.3", "4 11 4.4", "4 12 4.5"]
    assert second.stdout.splitlines() == expected
    assert (third.returncode, third.stdout) == (0, "")
    assert "already finished epoch 4" in third.stderr


def test_a_schedule_goes_on_where_it_was(mode):
    rule = optim.SGD(lr=optim.StepDecay(initial=0.8, every=3, factor=0.5))
    for expected in (3.6, 4.5):
        trainer = counter(rule, epochs=4, jit=mode.compiled, callbacks=[at(2, 3)])
        assert trainer.fit(numbers([0, 0, 0])).w.item() == pytest.approx(expected)
    assert [(row["step"], row["lr"]) for row in rows()] == [(3, 0.8), (6, 0.4), (9, 0.2), (12, 0.1)]


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_run_stopped_in_the_middle_of_an_epoch_equals_the_unbroken_one(
    mode, accumulate, monkeypatch
):
    monkeypatch.setattr("singe.train.loop.UPDATES_PER_ROW", 2)

    def step(model, batch):
        output = train.classify(model, batch)
        return dataclasses.replace(output, extras=(batch[0], singe.random.uniform(())))

    def fit(folder, *callbacks, seed=0):
        seen = []
        hooks = callback(on_train_item=lambda e: seen.append([x.tolist() for x in e.output.extras]))
        learner(
            network(seed),
            step=step,
            epochs=3,
            metrics=[train.Accuracy()],
            accumulate=accumulate,
            jit=mode.compiled,
            directory=folder,
            callbacks=[hooks, *callbacks],
            keep=1,
        ).fit(*loaders(batch_size=4, workers=2))
        return seen

    before = fit("run", at(2, 3))
    assert len(before) == 9
    assert before + fit("run", seed=1) == fit("unbroken")
    assert contents() == contents("unbroken")


def test_checkpoints_come_every_few_updates_and_each_can_start_a_run():
    options = {"epochs": 2, "accumulate": 2, "jit": True}
    original = learner(checkpoint_every=2, keep=9, **options)
    expected = values(original.fit(*loaders(batch_size=4)))
    assert [path.stem for path in checkpoints()] == [
        "epoch-0001-step-00000002-batch-000004",
        "epoch-0001-step-00000003",
        "epoch-0002-step-00000004-batch-000002",
        "epoch-0002-step-00000006",
    ]
    before = contents()
    for path in checkpoints()[:-1]:
        trainer = learner(directory=path.stem, **options)
        assert values(trainer.fit(*loaders(batch_size=4), resume_from=path)) == expected
        assert trainer.history == original.history
        assert values(trainer.best()) == values(original.best())
    assert contents() == before


def test_a_new_run_has_its_own_rule_inherits_the_best_and_can_be_repeated():
    def fit(lr, epochs, folder, **arguments):
        def valid_step(model, batch):
            return train.Output(abs(model.w - 1))

        trainer = counter(optim.SGD(lr=lr), valid_step=valid_step, epochs=epochs, directory=folder)
        return trainer.fit(
            numbers([0]), numbers([0]), **arguments
        ).w.item(), trainer.best().w.item()

    assert fit(1, 4, "run") == (4, 1)
    _, third, fourth = checkpoints()
    assert fit(10, 4, "new", resume_from=third) == (13, 1)
    assert fit(10, 5, "new", resume_from=third) == (23, 1)
    assert [row["epoch"] for row in rows("new")] == [1, 2, 3, 4, 5]
    with pytest.raises(singe.SingeError, match="did not start from"):
        fit(10, 6, "new", resume_from=fourth)
    # Alone, a checkpoint is the best model that there is.
    assert fit(10, 4, "lone", resume_from=shutil.copy(third, "lone.safetensors")) == (13, 3)
    assert fit(0.5, 4, "run", resume_from=third, restart=True) == (3.5, 1)
    assert checkpoint_epochs("run-old") == [1, 3, 4]


@pytest.mark.parametrize(
    ("options", "source", "message"),
    [
        ({}, "run", "These are kept: run.checkpoints.epoch-0001"),
        ({}, "run/checkpoints/2", "not a checkpoint's file. These are kept"),
        ({}, "run/model.safetensors", r"not a checkpoint.*singe\.load"),
        ({"accumulate": 2}, None, "middle of an epoch.*accumulate was 1 and is now 2"),
        ({"rule": optim.SGD()}, None, "does not fit"),
    ],
)
def test_a_checkpoint_that_cannot_start_the_run_moves_nothing(options, source, message):
    learner(callbacks=[at(1, 1)]).fit(*loaders())
    with pytest.raises(singe.SingeError, match=message):
        learner(**options).fit(*loaders(), resume_from=source or checkpoints()[0], restart=True)
    assert checkpoint_epochs() == [1]


def test_the_best_model_outlives_its_checkpoint():
    options = {"valid_step": lambda model, _: train.Output(model.w), "keep": 1}
    counter(epochs=2, **options).fit(numbers([0]), numbers([0]))
    checkpoints()[0].unlink()
    trainer = counter(epochs=3, **options)
    trainer.fit(numbers([0]), numbers([0]))
    assert trainer.best().w.item() == 1


@pytest.mark.parametrize("name", ["epoch-end", "open-window"])
def test_a_run_of_an_earlier_version_goes_on(name):
    """The folders are never to be written again. A new format gets a new one."""
    shutil.copytree(SAVED_RUNS / name, "run")
    options = {"step": times_x, "epochs": 3, "accumulate": 2 if name == "open-window" else 1}
    runs = [
        counter(optim.SGD(lr=1, momentum=0.5), directory=folder, **options)
        for folder in ("run", "unbroken")
    ]
    resumed, unbroken = (run.fit(numbers([1, 2, 3, 4, 5]), numbers([1])) for run in runs)
    assert values(resumed) == values(unbroken)
    assert runs[0].history == runs[1].history
    assert [row["epoch"] for row in rows()] == [1, 2, 3]
    assert "Continuing" in pathlib.Path("run/train.log").read_text()


def test_a_run_killed_at_random_moments_equals_the_unbroken_one(tmp_path):
    moments = killing.compare(tmp_path, kills=3, seed=1)
    assert moments["training"] + moments["validation"] == 3


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
def test_a_run_killed_at_each_write_in_turn_equals_the_unbroken_one():
    ended = killing.start("from support import killing; killing.at_each_write()")
    assert ended.returncode == 0, ended.stderr
    assert int(ended.stdout) > 40
