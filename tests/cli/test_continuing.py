"""The same command finds its run, and no other command does."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
from support.killing import KILL_STATUS

import singe
from singe.cli import main
from singe.cli.classifier import Classifier

QUICK = ["train", "pics", "--epochs", "1", "--device", "numpy"]
# The command, which sends itself a signal in the step with the given number.
SIGNALLED = """
import itertools, os, signal, sys
from singe import cli, train
number, step = map(int, sys.argv[1:3])
calls, classify = itertools.count(1), train.classify
def signalling(model, batch):
    if next(calls) == step:
        os.kill(os.getpid(), 9) if number == 9 else signal.raise_signal(number)
    return classify(model, batch)
train.classify = signalling
sys.exit(cli.main(sys.argv[3:]))
"""
# The command, which dies when its second checkpoint is written but not yet renamed.
KILLED = """
import itertools, os, sys
from singe import cli
saves = itertools.count(1)
def watch(event, arguments):
    if event == "os.rename" and os.path.basename(os.path.dirname(arguments[1])) == "checkpoints":
        if str(arguments[1]).endswith(".safetensors") and next(saves) == 2:
            os.kill(os.getpid(), 9)
sys.addaudithook(watch)
sys.exit(cli.main(sys.argv[1:]))
"""


def assert_same_run(first, second):
    expected, actual = (singe.load(Path(run, "model.safetensors")) for run in (first, second))
    for path in expected:
        np.testing.assert_array_equal(actual[path].numpy(), expected[path].numpy())
    assert Path(first, "history.json").read_text() == Path(second, "history.json").read_text()


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (9, KILL_STATUS)]
)
def test_after_a_signal_the_same_command_ends_with_the_same_weights(trained, capsys, sent, status):
    command = ["train", "pics", "--epochs", "3", "--device", "numpy"]
    done = subprocess.run(
        [sys.executable, "-c", SIGNALLED, str(sent), "17", *command],
        capture_output=True,
        text=True,
    )
    (run,) = Path("runs").iterdir()
    assert done.returncode == status and "Traceback" not in done.stderr
    if status != KILL_STATUS:
        (advice,) = done.stderr.splitlines()
        assert f"The run in {run} is saved" in advice and "the same command" in advice
    assert main(command) == 0
    assert f"Continuing the run in {run}" in capsys.readouterr().out
    assert_same_run(trained, run)


def test_a_compiled_run_resumes_after_being_killed(pictures, capsys):
    pictures(count=5)
    command = ["train", "pics", "--epochs", "3", "--batch-size", "3", "--out"]
    done = subprocess.run([sys.executable, "-c", KILLED, *command, "run"], capture_output=True)
    assert done.returncode == KILL_STATUS, done.stderr
    assert main([*command, "run"]) == 0
    assert "Continuing the run in run" in capsys.readouterr().out
    assert main([*command, "unbroken"]) == 0
    assert_same_run("unbroken", "run")


def test_each_changed_command_gets_a_run_of_its_own(pictures):
    root = pictures(count=2)
    changes = [[], ["--epochs", "2"], ["--lr", "0.01"], ["--seed", "1"], ["--batch-size", "2"]]
    for change in [*changes, ["--image-size", "9"]]:
        assert main([*QUICK, *change]) == 0
    (root / "red" / "0.png").write_bytes((root / "red" / "1.png").read_bytes())
    assert main(QUICK) == 0
    (root / "red").rename(root / "ruby")
    assert main(QUICK) == 0
    assert len(list(Path("runs").iterdir())) == 8


@pytest.mark.filterwarnings("default")
def test_other_spellings_and_a_runs_folder_among_the_classes_are_the_same_command(
    pictures, capsys, monkeypatch
):
    monkeypatch.chdir(pictures(count=2))
    assert main(["train", ".", *QUICK[2:]]) == 0
    assert main(["train", f"{Path.cwd()}/", *QUICK[2:], "--seed", "42"]) == 0
    assert "has already finished" in capsys.readouterr().err
    assert len(list(Path("runs").iterdir())) == 1


def test_a_named_run_takes_more_epochs_and_moved_data(trained):
    Path("pics").rename("moved")
    command = ["train", "moved", "--device", "numpy", "--epochs", "4", "--out"]
    assert main([*command, "run"]) == main([*command, "unbroken"]) == 0
    assert_same_run("unbroken", trained)


def test_a_named_run_refuses_another_command_and_stays_as_it_was(trained, failure):
    def contents():
        return {path: path.read_bytes() for path in trained.rglob("*.*")}

    before, command = contents(), [*QUICK, "--out", "run"]
    assert "lr was 0.001 and is now 0.1. Give --out" in failure([*command, "--lr", "0.1"])
    assert "8x8 colour and are now 9x9" in failure([*command, "--image-size", "9"])
    Path("pics/red").rename("pics/ruby")
    assert "'ruby'" in failure(command)
    Path("pics/ruby/0.png").unlink()
    assert "images or labels" in failure(command)
    with filelock.FileLock(trained / ".command.lock"):
        assert "in use" in failure(command)
    assert contents() == before


def test_a_folder_of_something_else_is_refused(pictures, failure):
    pictures("pics").with_name("config.json").write_text("{}")
    assert "holds config.json, but no run" in failure([*QUICK, "--out", "."])
    assert not Path("classifier.json").exists()


def test_a_run_that_diverged_at_once_may_be_tried_with_another_rate(pictures, failure, monkeypatch):
    pictures()
    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "standardise", lambda self, pixels: pixels * np.nan)
        assert "learning rate" in failure([*QUICK, "--out", "run"])
    assert main([*QUICK, "--out", "run", "--lr", "1e-4"]) == 0
    assert json.loads(Path("run/classifier.json").read_text())["training"]["lr"] == 1e-4
