import contextlib
import pathlib
import shutil

import numpy as np
import pytest
from PIL import Image

from singe.backends import devices
from singe.cli import main

COLOURS = {"blue": (20, 20, 220), "green": (20, 220, 20), "red": (220, 20, 20)}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def pictures():
    """Fill a folder with noisy pictures, of one colour for each class."""

    def pictures(root="pics", count=10, size=(8, 8), classes=COLOURS, mode="RGB"):
        rng = np.random.default_rng(0)
        for name, colour in zip(classes, COLOURS.values(), strict=False):
            pathlib.Path(root, name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                pixels = (colour + rng.integers(-20, 20, (*size, 3))).astype(np.uint8)
                Image.fromarray(pixels).convert(mode).save(f"{root}/{name}/{number}.png")
        return pathlib.Path(root)

    return pictures


@pytest.fixture(scope="session")
def _trained_once(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_default", None)
        pictures()
        assert main(["train", "pics", "--device", "numpy", "--epochs", "3", "--out", "run"]) == 0
    return folder


@pytest.fixture
def trained(_trained_once, tmp_path):
    """The folder of a finished run on `pics`."""
    shutil.copytree(_trained_once, tmp_path, dirs_exist_ok=True)
    return pathlib.Path("run")


@pytest.fixture
def failure(capsys):
    """The one line of a command that fails, and leaves no new run behind."""

    def failure(arguments):
        assert main(arguments) in (1, 2)
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("singe: error: ") and "unexpected" not in line
        assert not pathlib.Path("runs").exists()
        return line

    return failure
