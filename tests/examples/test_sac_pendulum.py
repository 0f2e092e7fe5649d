import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import singe

SCRIPT = str(Path(__file__).parents[2] / "examples" / "sac_pendulum.py")


@pytest.fixture
def run(monkeypatch):
    def run(*options):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *options])
        return runpy.run_path(SCRIPT, run_name="__main__")

    return run


def test_it_learns_to_swing_up_with_one_program(run, capsys):
    names = run("--steps=7000")
    sac, controller, random = map(float, re.findall(r"(-\d+) \(worst", capsys.readouterr().out))
    assert sac > -400 and controller > -200 and random < -1000
    assert names["learn"].compilations == names["explore"].compilations == 1


def test_log_densities_are_those_of_the_actions():
    sample, count = runpy.run_path(SCRIPT)["sample"], 20_000
    singe.seed(0)
    actions, log_densities = sample(lambda x: x, singe.tensor([[0.3, -0.5]] * count))
    # The mean of 1 / density over the draws that fall in an interval estimates its width.
    inside = abs(actions.numpy()[:, 0]) < 0.5
    assert np.exp(-log_densities.numpy()[inside]).sum() / count == pytest.approx(1, rel=0.03)


def test_it_says_how_to_get_gymnasium(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(SystemExit, match="pip install gymnasium"):
        run()


@pytest.mark.parametrize(
    ("option", "message"),
    [("--steps=999", "--steps must be 1000 or more"), ("--seed=-1", "must not be negative")],
    ids=["steps", "seed"],
)
def test_bad_input_is_named(run, capsys, option, message):
    with pytest.raises(SystemExit):
        run(option)
    assert message in capsys.readouterr().err
