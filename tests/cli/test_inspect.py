import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import singe
from singe import data, nn, optim, train
from singe.cli import main, record_report


@pytest.fixture
def shown(capsys):
    """The output's lines, with single spaces."""

    def shown(path):
        assert main(["inspect", str(path)]) == 0
        output = capsys.readouterr()
        return [" ".join(line.split()) for line in (output.out + output.err).splitlines()]

    return shown


@pytest.mark.parametrize("name", ["r.safetensors", "r.json", "r.json.gz"])
def test_a_record_shows_tensors_values_and_metadata(shown, name):
    tied = nn.Param(singe.tensor([[1.0, 2.0, 6.0]]))
    value = {
        "a": tied,
        "b": tied,
        "[bold]\x1b[2J": singe.tensor([np.nan, -1.0, np.inf, 3.0], dtype=singe.bfloat16),
        "empty": singe.zeros((0, 2)),
        "mask": singe.tensor([True, False]),
        "step": 7,
    }
    singe.save(value, name, metadata={"note\x07": "[red]x\x1b]0;title\x07", "long": [0] * 999})
    lines = shown(name)
    assert lines[0].startswith(f"{name}: 5 tensors, 9 elements, ")
    assert {
        "a float32 (1, 3) 1 3 6",
        "b float32 (1, 3) 1 3 6 tied to a",
        r"[bold]\x1b[2J bfloat16 (4,) -1 1 3 2 not finite",
        "empty float32 (0, 2)",
        "mask bool (2,) 0 0.5 1",
        "step 7",
        r"note\x07 [red]x\x1b]0;title\x07",
    } <= set(lines)
    assert max(map(len, lines)) < 250


def test_a_pytorch_file_is_shown(shown):
    torch.save({"fc.weight": torch.arange(6).reshape(2, 3)}, "weights.pt")
    assert "fc.weight int64 (2, 3) 0 2.5 5" in shown("weights.pt")


def test_a_run_shows_settings_curves_epochs_and_checkpoints(trained, shown):
    before = sorted(trained.rglob("*"))
    lines, last = shown("run"), json.loads((trained / "history.json").read_text())[-1]
    assert lines[0] == "run: finished, 3 epochs"
    assert {"classes 3: blue, green, red", "images 8x8 colour", "seed 42"} <= set(lines)
    text = "\n".join(lines)
    assert "Adam(lr=0.001" in text and re.search("loss by epoch.*\n.*[\u2801-\u28ff]", text)
    assert f"\n3 {last['train/loss']:.4f} " in text
    assert re.search(r"epoch-0003\S* .* whole\n", text)
    assert sorted(trained.rglob("*")) == before


def test_damaged_files_are_named_and_the_rest_is_shown(trained, shown):
    older, newest = sorted((trained / "checkpoints").iterdir())[-2:]
    newest.write_bytes(newest.read_bytes()[:-1])
    older.rename(older.with_suffix(".damaged"))
    for name in ("config.json", "history.json", "classifier.json"):
        (trained / name).write_text("[1")
    with_names = [line for line in shown("run") if "epoch-" in line or ".json" in line]
    assert any(line.startswith(newest.name) and "unusable" in line for line in with_names)
    assert any(line.endswith("set aside") for line in with_names)
    assert sum("warning" in line for line in with_names) == 3


def test_an_unfinished_run_says_how_far_it_is(trained, shown):
    history = json.loads((trained / "history.json").read_text())
    (trained / "history.json").write_text(json.dumps([history[0] | {"valid/loss": None}]))
    assert shown("run")[0] == "run: unfinished, 1 of 3 epochs done"
    for path in [*trained.rglob("*.safetensors"), trained / "history.json"]:
        path.unlink()
    assert shown("run")[0] == "run: unfinished, 0 of 3 epochs done"


def test_a_script_s_run_is_shown_while_it_trains_and_afterwards(shown):
    class Watcher:
        def on_train_epoch_end(self, event):
            states.append(shown("run")[0])

    states, loader = [], data.DataLoader(data.ArrayDataset([[1.0]], [[2.0]]))
    options = {"directory": "run", "jit": False, "display": "none", "callbacks": [Watcher()]}
    train.Learner(nn.Linear(1, 1), optim.SGD(lr=0.1), step=train.regress, **options).fit(loader)
    assert states == ["run: training, 0 epochs done"]
    lines = shown("run")
    assert lines[0] == "run: not training, 1 epoch done" and "model Linear" in lines


def test_what_is_neither_gets_one_line(trained, failure):
    assert "cannot read ~gone" in failure(["inspect", "~gone"])
    assert "0.png is not a record" in failure(["inspect", "pics/red/0.png"])
    assert failure(["inspect", "."]).endswith("is not a run's folder. Did you mean run?")


def test_a_fault_of_ours_gets_one_line_too(capsys, monkeypatch):
    monkeypatch.setattr(record_report, "show", lambda path: {}["key"])
    assert main(["inspect", "file"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "unexpected KeyError" in line and "-X dev" in line


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "run"],
        ["predict", "run", "pics/red/0.png"],
        ["train", "pics", "--device", "numpy"],
        ["--help"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_closed_pipe_is_quiet(trained, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        command = [sys.executable, "-m", "singe", *arguments]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True, env=env)
    assert (done.returncode, done.stderr) == (141, "")


def test_an_ascii_terminal_gets_ascii(trained):
    trained.rename("Zoë")
    command, env = [sys.executable, "-m", "singe", "inspect", "Zoë"], {"PYTHONIOENCODING": "ascii"}
    output = subprocess.run(command, capture_output=True, check=True, env=os.environ | env).stdout
    assert output.startswith(rb"Zo\xeb: finished") and b"loss by epoch" in output
