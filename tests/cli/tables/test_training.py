import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.killing import KILL_STATUS
from support.launching import launch

import singe
from singe import tabular
from singe.cli import main
from singe.cli.trained import load
from singe.tabular import recipe

RENTS = ["train", "flats.csv", "--target", "rent", "--batch-size", "16", "--lr", "0.02"]
QUICK = ["train", "flats.csv", "--target", "rent", "--epochs", "1"]
# The command without scikit-learn and pandas, which signals itself in its 19th step.
SIGNALLED = """
import itertools, os, signal, sys
sys.modules.update(sklearn=None, pandas=None)
from singe import cli, train
number, calls, Learner = int(sys.argv[1]), itertools.count(1), train.Learner
class Signalling:
    def on_train_item(self, event):
        if next(calls) == 19:
            os.kill(os.getpid(), 9) if number == 9 else signal.raise_signal(number)
train.Learner = lambda *args, **options: Learner(*args, **options | {"callbacks": [Signalling()]})
sys.exit(cli.main(sys.argv[2:]))
"""


def history(run):
    return json.loads(Path(run, "history.json").read_text())


def assert_same_run(first, second):
    for name in ("model.safetensors", "best.safetensors"):
        expected, actual = (singe.load(Path(run, name)) for run in (first, second))
        for path in expected:
            np.testing.assert_array_equal(actual[path].numpy(), expected[path].numpy())
    assert history(first) == history(second)


def stop_after(patch, epoch):
    """Make the command stop after an epoch, as if it had been interrupted."""

    class Stopping:
        def on_valid_epoch_end(self, event):
            if event.epoch == epoch:
                event.stop()

    learner = tabular.Training.learner
    patch.setattr(
        tabular.Training,
        "learner",
        lambda *args, **kw: learner(*args, **kw, callbacks=[Stopping()]),
    )


def test_training_announces_its_task_and_ends_with_the_best_epochs_score(rents):
    printed = Path("printed.txt").read_text()
    assert "Regression of 'rent', since it has fractions" in printed
    assert "numbers 1: area" in printed and "categories 1: zone" in printed
    best = min(history(rents), key=lambda entry: entry["valid/loss"])
    score, epoch, constant = re.search(
        r"RMSE (\S+) after epoch (\d+), against (\S+)", printed
    ).groups()
    deviation = np.loadtxt("flats.csv", delimiter=",", skiprows=1, usecols=2).std()
    assert (float(score), int(epoch)) == (pytest.approx(best["valid/rmse"], 1e-3), best["epoch"])
    assert 1 < float(score) < deviation / 2 and float(constant) == pytest.approx(deviation, 1e-3)


def test_predict_uses_the_best_model(rents, predicted):
    table = Path("flats.csv").read_text()
    expected = predicted(table, run="run/best.safetensors")
    (rents / "model.safetensors").unlink()
    assert predicted(table) == expected


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (9, KILL_STATUS)])
def test_after_a_signal_the_same_command_ends_with_the_same_weights(
    rents, capsys, monkeypatch, sent, status
):
    command = [*RENTS, "--epochs", "8"]
    with monkeypatch.context() as patch:
        stop_after(patch, 1)
        assert main(command) == 0
    done = subprocess.run(
        [sys.executable, "-c", SIGNALLED, str(sent), *command], capture_output=True
    )
    assert done.returncode == status, done.stderr
    (run,) = Path("runs").glob("flats-rent-*")
    assert main(command) == 0
    assert f"Continuing the run in {run}" in capsys.readouterr().out
    assert_same_run(rents, run)


def test_a_run_continues_with_its_own_settings_when_the_defaults_change(flats, monkeypatch):
    flats(count=60)
    command = ["train", "flats.csv", "--target", "zone"]
    monkeypatch.setattr(recipe, "epochs", lambda settings, *_: settings.max_iter or 3)
    assert main([*command, "--out", "unbroken"]) == 0
    with monkeypatch.context() as patch:
        stop_after(patch, 1)
        assert main(command) == 0
    (run,) = Path("runs").iterdir()
    assert len(history(run)) == 1

    fields = tabular.Settings.__dataclass_fields__
    later = {"hidden_layer_sizes": (7,), "max_iter": 5, "batch_size": 9, "embedding_size": 3}
    for name, value in (later | {"learning_rate_init": 0.3, "validation_fraction": 0.4}).items():
        monkeypatch.setattr(fields[name], "default", value)
    assert main(command) == 0
    assert_same_run("unbroken", run)


@pytest.mark.filterwarnings("default")
def test_a_named_run_takes_more_epochs_and_moved_data(rents, capsys):
    before = history(rents)
    Path("moved.tsv").write_text(Path("flats.csv").read_text().replace(",", "\t"))
    command = ["train", "moved.tsv", *RENTS[2:], "--out", "run"]
    assert main(command) == 0
    assert "has already finished epoch 8" in capsys.readouterr().err
    assert main([*command, "--epochs", "10"]) == 0
    after = history(rents)
    assert after[:8] == before and len(after) == 10
    assert after[9]["valid/loss"] != after[8]["valid/loss"] != after[7]["valid/loss"]
    assert main(["inspect", "run"]) == 0
    shown = capsys.readouterr().out
    assert "finished, 10 epochs" in shown and re.search(r"target +rent\n", shown)


@pytest.mark.filterwarnings("default")
def test_a_run_that_stopped_early_is_finished(flats, capsys):
    flats(count=60)
    command = [*QUICK, "--epochs", "50", "--lr", "1e-30", "--out", "run", "--patience"]
    assert main([*command, "2"]) == main(["inspect", "run"]) == 0
    assert "finished early, 3 of 50 epochs" in capsys.readouterr().out
    assert main([*command, "3"]) == 0
    assert len(history("run")) == 4


def test_a_named_run_refuses_another_command_and_stays_as_it_was(rents, failure, pictures):
    def contents():
        return {path: path.read_bytes() for path in rents.rglob("*.*")}

    before, command = contents(), [*RENTS, "--out", "run"]
    assert "lr was 0.02 and is now 0.1. Give --out" in failure([*command, "--lr", "0.1"])
    assert "batch_size was 16 and is now the default" in failure([*QUICK, "--out", "run"])
    assert "the target was 'rent' and is now 'area'" in failure([*command, "--target", "area"])
    assert "'zone' was a category and is now absent" in failure([*command, "--ignore", "zone"])
    with Path("flats.csv").open("a") as file:
        file.write("1,01,10\n")
    assert "its rows, from" in failure(command)
    assert "trained on a table" in failure(["train", str(pictures(count=2)), "--out", "run"])
    assert contents() == before


def test_an_image_run_takes_no_table(trained, flats, failure):
    flats(count=9)
    assert "trained on images" in failure([*QUICK, "--out", "run"])
    assert "--out is for tables" in failure(["predict", "run", "pics/red/0.png", "--out", "x"])


@pytest.mark.filterwarnings("default")
def test_each_changed_command_gets_a_run_of_its_own(flats):
    flats(count=9)
    for change in ("", "--seed 42", "--seed 1", "--ignore zone", "--lr 0.1"):
        assert main([*QUICK, *change.split()]) == 0
    flats(count=10)
    assert main(QUICK) == 0
    assert len(list(Path("runs").iterdir())) == 5


def test_a_config_names_a_table_beside_it(flats, capsys):
    flats("project/flats.csv", count=9)
    config = 'data = "flats.csv"\ntarget = "zone"\nignore = ["rent"]\nepochs = 1\nout = "out"\n'
    Path("project/run.toml").write_text(config)
    assert main(["train", "--config", "project/run.toml"]) == 0
    assert "Training accuracy" in capsys.readouterr().out
    described = load(Path("project/out")).described
    assert (described.classes, described.features) == (("01", "02", "NA"), {"area": "number"})


def test_ranks_continue_a_run_as_one_process_does(flats, monkeypatch):
    flats(count=60)
    # Each shard of a batch has random draws of its own.
    monkeypatch.setattr(tabular.Settings.__dataclass_fields__["dropout"], "default", 0.0)
    assert main([*RENTS, "--epochs", "2", "--out", "alone"]) == 0
    stop_after(monkeypatch, 1)
    assert main([*RENTS, "--epochs", "2", "--out", "shared"]) == 0
    ended = launch("mpiexec", 2, "-m", "singe", *RENTS, "--out", "shared")
    assert (ended.returncode, ended.stderr) == (0, "")
    for phrase in ("Regression of", "among 2 processes", "epoch 2/2", "Held-out RMSE"):
        assert ended.stdout.count(phrase) == 1
    assert history("shared")[-1] == pytest.approx(history("alone")[-1], rel=1e-4)
