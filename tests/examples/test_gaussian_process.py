import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import singe

SCRIPT = str(Path(__file__).parents[2] / "examples" / "gaussian_process.py")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(table, *options):
        if table is not None:
            header = ",".join("uvwxyz"[: table.shape[1]])
            np.savetxt(
                "rows.csv", table, "%s", ",", header=header, comments="", encoding="utf-8-sig"
            )
        monkeypatch.setattr(sys, "argv", [SCRIPT, "rows.csv", *options])
        return runpy.run_path(SCRIPT, run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


def test_it_finds_the_noise_and_the_input_that_matters_in_their_own_units(run, capsys):
    rng = np.random.default_rng(0)
    u, v = rng.uniform(0, 100, (2, 300))
    run(np.column_stack([u, v, 50 + 10 * np.sin(u / 5) + rng.normal(0, 0.5, 300)]), "--rows=200")
    found = {
        k: float(x)
        for k, x in re.findall(r"^ *(.*): +([\d.e+]+)%?$", capsys.readouterr().out, re.M)
    }
    assert 5 < found["Length scale of 'u'"] < 20 and found["Length scale of 'v'"] > 300
    assert found["Noise"] == pytest.approx(0.5, rel=0.2)
    assert found["Fitted kernel"] < 0.7 and min(found["First kernel"], found["Least squares"]) > 3
    assert found["Within the fitted 95% interval"] > 85


def test_the_loss_is_the_normal_density():
    singe.set_default_dtype(singe.float64)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(9, 2)), rng.normal(size=9)
    model = runpy.run_path(SCRIPT)["GaussianProcess"](2)
    covariance = np.exp(-((x[:, None] - x) ** 2).sum(-1) / 4) + (np.exp(-2) + 1e-8) * np.eye(9)
    density = (
        np.exp(-y @ np.linalg.inv(covariance) @ y / 2)
        / np.linalg.det(2 * np.pi * covariance) ** 0.5
    )
    assert model.loss(singe.tensor(x), singe.tensor(y)).item() == pytest.approx(
        -np.log(density) / 9
    )


@pytest.mark.parametrize(
    ("table", "option", "message"),
    [
        (None, "--seed=0", "cannot use rows.csv"),
        (np.ones((30, 1)), "--seed=0", "rows of inputs and a target"),
        (np.ones((9, 2)), "--seed=0", "20 or more rows"),
        (np.ones((30, 2)), "--seed=0", "never changes"),
        (np.full((30, 2), np.nan), "--seed=0", "NaN or infinity"),
        (np.full((30, 2), "word"), "--seed=0", "could not convert string to float: 'word'"),
        (np.ones((30, 2)), "--rows=3", "--rows must be at least 20"),
    ],
    ids=["missing", "no-input", "few", "constant", "nan", "text", "rows"],
)
def test_bad_input_is_named(run, capsys, table, option, message):
    with pytest.raises(SystemExit):
        run(table, option)
    assert message in capsys.readouterr().err
