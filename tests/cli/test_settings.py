import json
from pathlib import Path

import pytest

from singe.cli import main

CONFIGS = {
    "run.toml": 'data = "pics"\nepochs = 9\nlr = 1e-2\nseed = 7\ndevice = "numpy"\nout = "out"\n',
    "run.json": json.dumps(
        {"data": "pics", "epochs": 9, "lr": 0.01, "seed": 7, "device": "numpy", "out": "out"}
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_flags_win_over_a_config_whose_folders_are_beside_it(pictures, name):
    pictures("project/pics", count=2)
    Path("project", name).write_text(CONFIGS[name])
    assert main(["train", "--config", f"project/{name}", "--epochs", "1", "--seed", "0"]) == 0
    stored = json.loads(Path("project/out/config.json").read_text())
    assert (stored["rule"]["lr"], stored["seed"]) == (0.01, 0)
    assert len(json.loads(Path("project/out/history.json").read_text())) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("epocs = 2", "Did you mean 'epochs'?"),
        ("batch-size = 2", "Did you mean 'batch_size'?"),
        ("learning_rate = 0.1", "lr"),
        ('epochs = "two"', "epochs must be int"),
        ("epochs = 0", "epochs must be above 0"),
        ('model = "vit"', "'resnet18'"),
        ('out = ""', "empty name"),
        ("epochs: 2", "line 1"),
    ],
)
def test_a_wrong_config_gets_one_line(failure, content, cause):
    Path("run.toml").write_text(content)
    line = failure(["train", "--config", "run.toml"])
    assert "run.toml" in line and cause in line


def test_a_missing_config_is_named(failure):
    assert "cannot read gone.json" in failure(["train", "--config", "gone.json"])
