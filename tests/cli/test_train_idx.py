import gzip
import json
import pathlib
import struct

import numpy as np
import pytest

import singe
from singe.cli import idx_files, main, sources
from singe.data.sources import download, mnist
from singe.models import digits

LABELS = np.arange(20, dtype=np.uint8) % 2
IMAGES = (
    np.random.default_rng(0).integers(0, 100, (20, 8, 8), np.uint8) + LABELS[:, None, None] * 99
)
FILES = {
    "train-images-idx3-ubyte": IMAGES,
    "train-labels-idx1-ubyte": LABELS,
    "t10k-images-idx3-ubyte": IMAGES[:6],
    "t10k-labels-idx1-ubyte": LABELS[:6],
}
QUICK = ["train", "idx", "--epochs", "1", "--device", "numpy"]


def write_folder(files, folder=pathlib.Path("idx")):
    for name, content in files.items():
        if isinstance(content, np.ndarray):
            code = {"uint8": 8, "int8": 9}[content.dtype.name]
            header = struct.pack(f">2x2B{content.ndim}I", code, content.ndim, *content.shape)
            content = header + content.tobytes()
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    return folder


def test_a_folder_is_trained_on_and_the_run_is_continued(capsys):
    write_folder(FILES)
    assert main(["train", "idx", "--epochs", "1", "--out", "run"]) == 0
    assert main(["train", "idx", "--epochs", "2", "--out", "run"]) == 0
    output = capsys.readouterr()
    assert "20 training and 6 validation images in 2 classes" in output.out
    assert "Continuing" in output.out and "Validation accuracy" in output.out
    assert output.err == ""
    history = json.loads(pathlib.Path("run/history.json").read_text())
    assert [entry["epoch"] for entry in history] == [1, 2]
    model = singe.load("run/model.safetensors", like=digits.convnet(8, 2))
    assert model.valid()(singe.zeros((3, 1, 8, 8))).shape == (3, 2)


@pytest.mark.filterwarnings("default")
def test_a_finished_run_and_a_changed_one_get_one_line(capsys):
    write_folder(FILES)
    assert main([*QUICK, "--out", "run"]) == main([*QUICK, "--out", "run"]) == 0
    assert capsys.readouterr().err.startswith("singe: warning: the run in run has already finished")
    write_folder({name: content[:4] for name, content in FILES.items()})
    assert main([*QUICK, "--out", "run"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "images or labels" in line and "--out" in line


def test_the_mlp_trains(monkeypatch):
    monkeypatch.setattr(digits, "_MLP_WIDTH", 8)
    write_folder(FILES)
    assert main([*QUICK, "--model", "mlp"]) == 0
    (run,) = pathlib.Path("runs").iterdir()
    weights = [x.shape for x in singe.load(run / "model.safetensors").values() if x.ndim == 2]
    assert weights == [(8, 64), (8, 8), (8, 8), (8, 8), (8, 8), (2, 8)]


def test_the_convnet_has_the_documented_size():
    assert digits.convnet(28, 10).num_params() == 376_856


@pytest.mark.parametrize(
    "respell",
    [
        lambda name: f"{name}.gz",
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"emnist-digits-{name.replace('t10k', 'test')}",
        lambda name: name.upper().replace("-", "_"),
    ],
)
def test_the_usual_spellings_are_found(respell):
    strays = {"README": b"", "._train-images-idx3-ubyte": b"", "train-labels/inner": b""}
    source = idx_files.load(write_folder({respell(n): x for n, x in FILES.items()} | strays))
    np.testing.assert_array_equal(source.train.images, IMAGES[:, None])
    np.testing.assert_array_equal(source.valid.labels, LABELS[:6])


def test_a_single_pair_is_split_with_a_note(capsys):
    write_folder({"t10k-images-idx3-ubyte": IMAGES, "t10k-labels-idx1-ubyte": LABELS})
    assert main(QUICK) == 0
    output = capsys.readouterr().out
    assert "split off" in output and "16 training and 4 validation" in output


def test_the_bundled_digits_are_split_evenly_and_without_overlap():
    source = sources.load(None, None)
    assert np.bincount(source.train.labels).tolist() == [400] * 10
    assert np.bincount(source.valid.labels).tolist() == [100] * 10
    assert len({image.tobytes() for part in source[:2] for image in part.images}) == 5000
    np.testing.assert_array_equal(source.valid.images, sources.load(None, None).valid.images)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "COMMAND"),
        (["train", "nowhere"], "nowhere does not exist"),
        (["train", "no\nwhere\x1b"], r"no where\x1b does not exist"),
        (["train", ""], "empty name"),
        (["train", "."], "Did you mean idx?"),
        (["train", "idx/train-images-idx3-ubyte"], "is a file"),
        (["train", "--epochs", "0"], "--epochs"),
        (["train", "--epochs", "two"], "'two'"),
        (["train", "--model", "vit"], "'vit'"),
        (["train", "--epoch", "2"], "unrecognized arguments: --epoch"),
        (["train", "--lr", "nan"], "lr must be above 0"),
        (["train", "--image-size", "5000"], "at most 1024"),
        (["train", "idx", "--image-size", "8"], "only to a folder of image files"),
        (["train", "--device", "tpu"], "unknown device 'tpu'"),
        (["train", "idx", "--out", "idx/train-images-idx3-ubyte"], "needs a folder"),
    ],
)
def test_a_wrong_argument_gets_one_line(failure, arguments, cause):
    write_folder(FILES)
    assert cause in failure(arguments)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train-labels-idx1-ubyte": None}, "no file of labels"),
        ({"train-images-idx3-ubyte": b"<html>"}, "train-images-idx3-ubyte is not an IDX file"),
        ({"train-images-idx3-ubyte": LABELS}, "must hold grey images"),
        ({"train-labels-idx1-ubyte": IMAGES}, "one whole number an image"),
        ({"train-labels-idx1-ubyte": LABELS[:19]}, "20 images, but train-labels-idx1-ubyte has 19"),
        ({"train-labels-idx1-ubyte": LABELS.astype(np.int8) - 1}, "the label -1"),
        ({"train-labels-idx1-ubyte": np.append(LABELS[:19], np.uint8(200))}, "200 (item 19)"),
        ({"train-labels-idx1-ubyte": LABELS * 0}, "two classes"),
        ({"t10k-labels-idx1-ubyte": LABELS[:6] * 2}, "label 2, but training has only 2 classes"),
        ({"t10k-images-idx3-ubyte": IMAGES[:6, :7]}, "size (7, 8)"),
        ({name: x[:, :5] for name, x in FILES.items() if x.ndim == 3}, "at least 7x7"),
        ({"more-images": IMAGES, "more-labels": LABELS}, "one train and one t10k"),
    ],
)
def test_wrong_data_gets_one_line(failure, changes, cause):
    write_folder(FILES | changes)
    assert cause in failure(QUICK)


@pytest.mark.parametrize(("name", "last_class"), [("mnist", "9"), ("fashion-mnist", "Ankle boot")])
def test_a_named_set_is_downloaded(monkeypatch, tmp_path, name, last_class):
    def fetch(remote, _mirrors, folder):
        fetched.append(remote.name)
        content = np.ones((20, 28, 28)) if "images" in remote.name else np.arange(20) % 10
        return write_folder({remote.name: content.astype(np.uint8)}, folder) / remote.name

    fetched = []
    monkeypatch.setattr(digits, "_MLP_WIDTH", 8)
    monkeypatch.setenv("SINGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "fetch", fetch)
    monkeypatch.setitem(mnist.SOURCES, name, mnist.SOURCES[name]._replace(system_folder=None))
    command = ["train", name, "--model", "mlp", "--device", "numpy", "--out", name, "--epochs"]
    assert main([*command, "1"]) == main([*command, "2"]) == 0
    assert len(set(fetched)) == 4
    assert json.loads(pathlib.Path(name, "classifier.json").read_text())["classes"][9] == last_class


def test_a_folder_with_the_name_of_a_set_is_used_instead(monkeypatch):
    monkeypatch.delattr(download, "fetch")
    write_folder(FILES, pathlib.Path("mnist"))
    assert sources.load("mnist", None).classes == ["0", "1"]
