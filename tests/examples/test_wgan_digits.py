import re
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import singe

SCRIPT = str(Path(__file__).parents[2] / "examples" / "wgan_digits.py")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(images, *options):
        header = struct.pack(f">4B{images.ndim}I", 0, 0, 8, images.ndim, *images.shape)
        Path("images.idx").write_bytes(header + images.astype(np.uint8).tobytes())
        monkeypatch.setattr(sys, "argv", [SCRIPT, "images.idx", *options])
        return runpy.run_path(SCRIPT, run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


def test_it_draws_both_kinds_of_image(run, capsys):
    rng = np.random.default_rng(0)
    kinds = np.full((2, 4, 7), 30.0)
    kinds[0, :, :3] = kinds[1, :, 4:] = 225
    names = run(kinds[rng.integers(2, size=500)] + rng.uniform(-25, 25, (500, 4, 7)), "--steps=700")

    with Image.open("wgan.png") as picture:
        samples = np.asarray(picture).reshape(4, 4, 16, 7).swapaxes(1, 2).reshape(64, 1, 4, 7)
    errors = abs(samples - kinds).mean((2, 3))  # a blend of the two would be 84 from each
    assert np.median(errors.min(1)) < 25
    assert np.bincount(errors.argmin(1), minlength=2).min() >= 16
    assert names["critic_step"].compilations == names["generator_step"].compilations == 1
    _, gaussian, real = map(float, re.findall(r"([\d.]+)%$", capsys.readouterr().out, re.MULTILINE))
    assert gaussian > 65 and real == pytest.approx(50, abs=10)


def test_the_figure_counts_neighbours_from_the_same_set():
    accuracy = runpy.run_path(SCRIPT)["neighbour_accuracy"]
    samples = singe.tensor([0.0, 1, 10, 30]).reshape(4, 1, 1, 1)
    assert accuracy(samples, samples + 100) == 1
    assert accuracy(samples, samples + 0.25) == 0
    assert accuracy(samples, singe.tensor([11.0, 31, 50, 51]).reshape(4, 1, 1, 1)) == 0.5


def test_the_baseline_has_the_mean_and_covariance_of_the_pixels():
    covariance = [[0.01, -0.008], [-0.008, 0.01]]
    pixels = np.random.default_rng(0).multivariate_normal([0.4, 0.6], covariance, 200)
    images = singe.tensor(pixels).reshape(200, 1, 1, 2)
    samples = runpy.run_path(SCRIPT)["gaussian_samples"](images, 4000).flatten(1).numpy()
    np.testing.assert_allclose(samples.mean(0), pixels.mean(0), atol=0.01)
    np.testing.assert_allclose(np.cov(samples.T), np.cov(pixels.T), rtol=0.1)


@pytest.mark.parametrize(
    ("shape", "option", "message"),
    [
        ((200,), "--steps=1", "images.idx holds uint8 of shape (200,)"),
        ((9, 4, 4), "--steps=1", "not 100 or more"),
        ((200, 4, 4), "--steps=0", "--steps must be above 0"),
        ((200, 4, 4), "--out=nowhere/x.png", "a folder that exists"),
    ],
    ids=["labels", "few", "steps", "out"],
)
def test_bad_input_is_named(run, capsys, shape, option, message):
    with pytest.raises(SystemExit):
        run(np.zeros(shape), option)
    assert message in capsys.readouterr().err
