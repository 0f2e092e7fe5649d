import contextlib
import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest

from singe import tabular
from singe.backends import devices
from singe.cli import main

EXTRA_RENT = {"01": 0, "02": 300, "NA": 600}


@pytest.fixture(scope="session")
def flats():
    """Write a table in which the rent follows from the area and the zone."""

    def flats(path="flats.csv", count=120):
        rng = np.random.default_rng(0)
        lines = ["area,zone,rent"]
        for area, zone in zip(rng.uniform(20, 90, count), list(EXTRA_RENT) * count, strict=False):
            lines.append(f"{area:.2f},{zone},{10 * area + EXTRA_RENT[zone]:.1f}")
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text("\n".join(lines) + "\n")
        return Path(path)

    return flats


def use_a_small_model(patch):
    patch.setenv("SINGE_DEVICE", "numpy")
    for name, value in {"hidden_layer_sizes": (64,), "n_estimators": 2}.items():
        patch.setattr(tabular.Settings.__dataclass_fields__[name], "default", value)


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    use_a_small_model(monkeypatch)


@pytest.fixture(scope="session")
def _rents_once(flats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rents")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_default", None)
        use_a_small_model(patch)
        flats()
        command = "train flats.csv --target rent --epochs 8 --batch-size 16 --lr 0.02 --out run"
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main(command.split()) == 0
        Path("printed.txt").write_text(printed.getvalue())
    return folder


@pytest.fixture
def rents(_rents_once, tmp_path):
    """The folder of a finished regression on `flats.csv`."""
    shutil.copytree(_rents_once, tmp_path, dirs_exist_ok=True)
    return Path("run")


@pytest.fixture
def predicted(capsys):
    """The rows that `singe predict` prints for a table with this content."""

    def predicted(content, *flags, run="run"):
        Path("new.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        capsys.readouterr()
        assert main(["predict", run, "new.txt", *flags]) == 0
        out, predicted.notes = capsys.readouterr()
        predicted.text = out
        return list(csv.reader(io.StringIO(out)))

    return predicted
