import collections
import concurrent.futures
import errno
import gzip
import hashlib
import os

import numpy as np
import pytest
from data.helpers import idx_bytes, serving

import singe
from singe import data
from singe.data.sources import download, mnist

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 28, 28), np.uint8)
LABELS = np.uint8([3, 1, 4, 1, 9])
FILES = {
    f"{prefix}-{kind}-ubyte.gz": gzip.compress(idx_bytes(array[:count]), mtime=0)
    for prefix, count in (("train", 5), ("t10k", 2))
    for kind, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS))
}
NAME = "t10k-images-idx3-ubyte.gz"
CONTENT = FILES[NAME]
FAULTS = {
    "missing": (404, {}, b""),
    "busy": (503, {}, b""),
    "cut": (200, {"Content-Length": len(CONTENT)}, CONTENT[:100]),
    "portal": (200, {}, b"<html>Log in to the Wi-Fi</html>"),
    "flipped": (200, {}, CONTENT[:-1] + b"\xff"),
    "long": (200, {}, CONTENT * 2),
}


def remote(name):
    return download.RemoteFile(name, len(FILES[name]), hashlib.sha256(FILES[name]).hexdigest())


class Mirrors:
    """Two mirrors. Each answers for `NAME` with its list of faults first, and then properly."""

    def __init__(self):
        self.faults = {"first": [], "second": []}
        self.requests = collections.Counter()

    def answer(self, path):
        _, mirror, name = path.split("/")
        self.requests[mirror] += 1
        faults = self.faults[mirror] if name == NAME else []
        return FAULTS[faults.pop(0)] if faults else (200, {}, FILES[name])


@pytest.fixture
def mirrors(monkeypatch):
    mirrors = Mirrors()
    with serving(mirrors.answer) as address:
        for name, source in mnist.SOURCES.items():
            splits = {s: tuple(remote(r.name) for r in pair) for s, pair in source.splits.items()}
            local = source._replace(
                mirrors=(f"{address}/first/", f"{address}/second/"), splits=splits
            )
            monkeypatch.setitem(mnist.SOURCES, name, local)
        yield mirrors


def assert_is_the_test_split(dataset):
    ((x, y),) = data.DataLoader(dataset, 10)
    np.testing.assert_array_equal(x.numpy(), IMAGES[:2, None], strict=True)
    assert (y.tolist(), y.dtype) == ([3, 1], singe.int64)


def kept(root):
    return sorted(path.name for path in (root / "mnist").iterdir() if path.suffix != ".lock")


def test_a_split_is_downloaded_once(tmp_path, mirrors, capsys):
    assert_is_the_test_split(data.MNIST("test", tmp_path))
    assert_is_the_test_split(data.MNIST("test", tmp_path))
    assert mirrors.requests == {"first": 2}
    assert kept(tmp_path) == [NAME, "t10k-labels-idx1-ubyte.gz"]
    out, errors = capsys.readouterr()
    assert (out, errors.count(f"Downloading {NAME}")) == ("", 1)


def test_a_terminal_gets_a_bar(tmp_path, mirrors, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    data.MNIST("test", tmp_path)
    assert "1.6/1.6 kB" in capsys.readouterr().err


def test_the_two_sets_share_the_cache_without_mixing(tmp_path, mirrors, monkeypatch):
    monkeypatch.setenv("SINGE_CACHE", str(tmp_path))
    assert (len(data.MNIST("train")), data.FashionMNIST("train").classes[9]) == (5, "Ankle boot")
    assert mirrors.requests == {"first": 4}
    folder = mnist.idx_folder("fashion-mnist")
    assert folder == tmp_path / "datasets" / "fashion-mnist"
    assert {path.name: path.read_bytes() for path in folder.glob("*.gz")} == FILES


@pytest.mark.parametrize("fault", FAULTS)
def test_the_next_mirror_is_tried(tmp_path, mirrors, fault):
    mirrors.faults["first"] = [fault] * 3
    assert_is_the_test_split(data.MNIST("test", tmp_path))
    assert mirrors.requests == {"first": 2, "second": 1}


def test_only_faults_that_may_pass_are_retried(tmp_path, mirrors):
    mirrors.faults = {"first": ["missing"] * 3, "second": ["busy", "cut"]}
    assert_is_the_test_split(data.MNIST("test", tmp_path))
    assert mirrors.faults == {"first": ["missing"] * 2, "second": []}


def test_a_failure_names_each_mirror_and_keeps_no_file(tmp_path, mirrors):
    mirrors.faults = {"first": ["flipped"] * 3, "second": ["busy"] * 3}
    with pytest.raises(OSError, match=rf"(?s)first/{NAME}: its SHA-256.*second/{NAME}: HTTP 503"):
        data.MNIST("test", tmp_path)
    assert kept(tmp_path) == []


def test_a_mirror_that_never_answers_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT", 0.01)
    over = concurrent.futures.Future()
    with serving(lambda _: over.result()) as address:
        try:
            with pytest.raises(singe.SingeError, match="timed out"):
                download.fetch(remote(NAME), [f"{address}/"], tmp_path)
        finally:
            over.cancel()


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), singe.SingeError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
    ids=["full disk", "Ctrl-C"],
)
def test_an_unfinished_write_keeps_no_file(tmp_path, mirrors, monkeypatch, error, raised):
    def fail(_):
        assert NAME not in kept(tmp_path)
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        data.MNIST("test", tmp_path)
    assert (kept(tmp_path), mirrors.requests) == ([], {"first": 1})


@pytest.mark.parametrize("damaged", [CONTENT[:50], FAULTS["flipped"][2]], ids=["short", "flipped"])
def test_a_damaged_download_and_a_killed_one_are_replaced(tmp_path, mirrors, damaged):
    data.MNIST("test", tmp_path)
    before = kept(tmp_path)
    (tmp_path / "mnist" / NAME).write_bytes(damaged)
    (tmp_path / "mnist" / f".{NAME}.partial").write_bytes(CONTENT * 3)
    assert_is_the_test_split(data.MNIST("test", tmp_path))
    assert kept(tmp_path) == before


def test_several_at_once_download_each_file_once(tmp_path, mirrors):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for dataset in pool.map(data.MNIST, ["test"] * 4, [tmp_path] * 4):
            assert_is_the_test_split(dataset)
    assert mirrors.requests == {"first": 2}


def place(folder, rename=str, unpack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        (folder / rename(name)).write_bytes(unpack(content))


@pytest.mark.parametrize("subfolder", ["", "MNIST/raw", "mnist"])
@pytest.mark.parametrize(
    ("rename", "unpack"),
    [
        (str, bytes),
        (lambda name: name[:-3], gzip.decompress),
        (lambda name: name[:-3].replace("-idx", ".idx"), gzip.decompress),
        (str, gzip.decompress),
    ],
    ids=["packed", "unpacked", "dotted", "unpacked by a browser"],
)
def test_files_that_are_there_are_used(tmp_path, subfolder, rename, unpack):
    place(tmp_path / subfolder, rename, unpack)
    assert_is_the_test_split(data.MNIST("test", tmp_path))


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        (NAME, LABELS, "not 28x28 uint8 images"),
        ("t10k-labels-idx1-ubyte.gz", LABELS, "each of the 2 images"),
        ("t10k-labels-idx1-ubyte.gz", np.uint8([0, 10]), "label 1 is 10"),
    ],
)
def test_files_that_do_not_fit_are_named_and_left_alone(tmp_path, name, array, message):
    place(tmp_path)
    (tmp_path / name).write_bytes(idx_bytes(array))
    with pytest.raises(singe.SingeError, match=f"{name}.*{message}"):
        data.MNIST("test", tmp_path)
    assert (tmp_path / name).read_bytes() == idx_bytes(array)


def test_half_a_pair_and_an_unknown_split_are_refused(tmp_path):
    (tmp_path / NAME).write_bytes(CONTENT)
    with pytest.raises(singe.SingeError, match="but not t10k-labels"):
        data.MNIST("test", tmp_path)
    with pytest.raises(singe.SingeError, match="FashionMNIST: split must be 'train' or 'test'"):
        data.FashionMNIST("valid", tmp_path)
