import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import singe

SCRIPT = str(Path(__file__).parents[2] / "examples" / "neural_ode.py")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(table, *options):
        if table is not None:
            np.savetxt("path.csv", table, fmt="%s", delimiter=",", header="names")
        monkeypatch.setattr(sys, "argv", [SCRIPT, "path.csv", *options])
        return runpy.run_path(SCRIPT, run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


def test_it_forecasts_what_no_linear_ode_can_from_uneven_times(run, capsys):
    times = np.random.default_rng(0).uniform(0.03, 0.07, 600).cumsum()
    x, y = np.cos(times), np.sin(times) + np.cos(times) ** 2
    run(np.column_stack([times, 100 + x, y]), "--updates=600")
    neural, linear, mean = map(float, re.findall(r": +(\S+)$", capsys.readouterr().out, re.M))
    assert neural < 0.05 and 0.2 < linear < mean


def test_the_solver_is_of_fourth_order():
    solve, errors = runpy.run_path(SCRIPT)["solve"], []
    for steps in (10, 20):
        intervals = singe.full((steps,), 1 / steps, dtype=singe.float64)
        path = solve(lambda y: -y, singe.ones(1, dtype=singe.float64), intervals)
        errors.append(path[-1].item() - np.exp(-1))
    assert errors[0] / errors[1] == pytest.approx(16, rel=0.1)


def test_the_default_trajectory_reaches_the_limit_cycle():
    times, positions, _ = runpy.run_path(SCRIPT)["van_der_pol"]().T
    assert times[-1] == pytest.approx(50, rel=1e-3)
    assert abs(positions[:40]).max() < 0.2 and positions.max() == pytest.approx(2, abs=0.12)


@pytest.mark.parametrize(
    ("table", "option", "message"),
    [
        (None, "--updates=1", "cannot use path.csv"),
        (np.arange(300), "--updates=1", "each of a time and a state"),
        (np.ones((9, 2)), "--updates=1", "200 or more rows"),
        (np.ones((300, 2)), "--updates=1", "must increase"),
        (np.full((300, 2), np.nan), "--updates=1", "NaN or infinity"),
        (np.full((300, 2), "word"), "--updates=1", "could not convert string 'word'"),
        (np.ones((300, 2)), "--updates=0", "--updates must be above 0"),
    ],
    ids=["missing", "no-state", "few", "times", "nan", "text", "updates"],
)
def test_bad_input_is_named(run, capsys, table, option, message):
    with pytest.raises(SystemExit):
        run(table, option)
    assert message in capsys.readouterr().err
