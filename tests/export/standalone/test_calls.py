"""What `export.c` and `export.wasm` both refuse, and how they write their files."""

import errno

import numpy as np
import pytest

import singe
from singe import export, linalg, nn
from singe.core import files
from singe.core.errors import ArgumentError, ArgumentTypeError, FileError
from singe.export.standalone import recording


@pytest.fixture(params=[export.c, export.wasm])
def write(request):
    return request.param


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def in_a_loop(step):
    return lambda x: singe.scan(lambda x, _: (step(x), None), x, singe.arange(2))[0]


REFUSED = {
    "draws random numbers": lambda x: x + singe.random.normal(x.shape),
    r"calls callback\(sin\), which needs Python": lambda x: singe.callback(np.sin, x, x),
    "calls linalg.eigh, which needs LAPACK": lambda x: linalg.eigh(x)[1],
    "calls linalg.solve, which needs LAPACK for .* than 64": lambda x: linalg.solve(x, x),
    "reads a tensor's values": lambda x: x * x.sum().item(),
}


@pytest.mark.parametrize("wrap", [lambda step: step, in_a_loop], ids=["plain", "loop"])
@pytest.mark.parametrize("cause", REFUSED)
def test_what_needs_python_is_refused_with_its_line(write, tmp_path, cause, wrap):
    line = REFUSED[cause].__code__.co_firstlineno
    with pytest.raises(export.ExportError, match=rf"^export.{write.__name__}: .*py:{line} {cause}"):
        write(wrap(REFUSED[cause]), tmp_path / "out", singe.eye(70))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["", "1st", "a-b", "../up", "é", "a\n", "x(){}", "n" * 65, None])
def test_a_name_must_be_an_identifier(write, tmp_path, name):
    with pytest.raises(ArgumentError, match="name must be"):
        write(nn.Linear(3, 2), tmp_path, singe.zeros((1, 3)), name=name)


def test_wrong_arguments_are_named(write, tmp_path):
    with pytest.raises(ArgumentTypeError, match="a model, a path and example inputs"):
        write(nn.Linear(3, 2), singe.zeros((1, 3)))
    with pytest.raises(ArgumentTypeError, match="don't fit the model's parameters"):
        write(nn.Linear(3, 2), tmp_path)


def test_too_many_weights_are_refused(write, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MOST_WEIGHT_BYTES", 31)
    with pytest.raises(export.ExportError, match="take 32 bytes, and the limit is 31"):
        write(nn.Linear(3, 2), tmp_path, singe.zeros((1, 3)))


def test_one_model_always_gives_the_same_bytes(write, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(), nn.Linear(45, 3))
    for name in "ab":
        write(model, tmp_path / name, np.zeros((2, 3, 5, 5), np.float32))
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize("fault", ["full disk", "folder"])
def test_a_failed_export_leaves_the_earlier_files_whole(write, tmp_path, monkeypatch, fault):
    write(nn.Linear(3, 2), tmp_path, singe.zeros((1, 3)))
    last, syncs = "libmodel.a" if write is export.c else "model.d.mts", []

    def sync(file):
        syncs.append(file)
        if len(syncs) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "folder":
        (tmp_path / last).unlink()
        (tmp_path / last).mkdir()
    else:
        monkeypatch.setattr(files, "sync", sync)
    before = contents(tmp_path)
    with pytest.raises(FileError, match=r"No space left|is a folder"):
        write(nn.Linear(4, 2), tmp_path, singe.zeros((1, 4)))
    assert contents(tmp_path) == before
