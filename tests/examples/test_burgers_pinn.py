import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import singe

SCRIPT = str(Path(__file__).parents[2] / "examples" / "burgers_pinn.py")


def test_lbfgs_improves_on_adam(monkeypatch, capsys):
    main = runpy.run_path(SCRIPT)["main"]
    main.__globals__["NU"] = 0.05  # a wider shock, which a short run resolves
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--points=600", "--adam=200", "--lbfgs=700"])
    main()
    adam, lbfgs = map(float, re.findall(r": (\S+)$", capsys.readouterr().out, re.M))
    assert lbfgs < 0.01 and lbfgs < adam / 10


def test_the_exact_solution_solves_the_problem():
    names = runpy.run_path(SCRIPT)
    exact, x, h = names["exact"], np.linspace(-1, 1, 401), 1e-5
    np.testing.assert_allclose(exact(x, 0), -np.sin(np.pi * x), atol=1e-14)
    for t in (0.1, 0.5, 1):
        left, u, right = (exact(x + shift, t) for shift in (-h, 0, h))
        u_t = (exact(x, t + h) - exact(x, t - h)) / (2 * h)
        u_x, u_xx = (right - left) / (2 * h), (right - 2 * u + left) / h**2
        np.testing.assert_allclose(u_t + u * u_x, names["NU"] * u_xx, atol=1e-4)
        assert abs(u[[0, -1]]).max() < 1e-14


def test_the_residual_of_a_travelling_wave_is_zero():
    singe.set_default_dtype(singe.float64)
    names = runpy.run_path(SCRIPT)

    def wave(speed):
        return lambda x, t: 0.3 - 0.02 * singe.tanh(0.01 * (x - speed * t) / names["NU"])

    points = names["collocation_points"](50)
    assert abs(names["residual"](wave(0.3), *points)).max() < 1e-15
    assert abs(names["residual"](wave(0.4), *points)).max() > 1e-3


def test_a_count_below_one_is_named(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--points=0"])
    with pytest.raises(SystemExit):
        runpy.run_path(SCRIPT, run_name="__main__")
    assert "must be above 0" in capsys.readouterr().err
