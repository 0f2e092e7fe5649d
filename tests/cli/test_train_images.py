import errno
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from singe.cli import image_files, main

QUICK = ["train", "pics", "--epochs", "1", "--device", "numpy"]


def test_mixed_sizes_and_modes_are_learned_with_the_defaults(pictures, capsys):
    root = pictures(count=5, size=(20, 30))
    for number, (mode, ending) in enumerate([("P", "GIF"), ("CMYK", "JPG"), ("RGBA", "webp")]):
        for path in root.glob(f"*/{number}.png"):
            with Image.open(path) as image:
                image.resize((90, 9 + number)).convert(mode).save(path.with_suffix(f".{ending}"))
    (root / "red" / "notes.txt").write_text("not a picture")
    assert main(["train", "pics"]) == 0
    output = capsys.readouterr().out
    assert "21 training and 3 validation images in 3 classes, 32x32 colour" in output
    assert "Validation accuracy 100.00%" in output


@pytest.mark.parametrize(
    ("options", "side", "shape"),
    [
        ({"size": (9, 12)}, None, (3, 9, 12)),
        ({"size": (9, 12), "mode": "L"}, None, (1, 9, 12)),
        ({"size": (9, 12)}, 16, (3, 16, 16)),
        ({"size": (70, 70)}, None, (3, 32, 32)),
        ({"size": (1, 1)}, None, (3, 32, 32)),
    ],
)
def test_size_and_colour_follow_the_images(pictures, options, side, shape):
    source = image_files.load(pictures(**options), side)
    assert source.train.images.shape[1:] == source.valid.images.shape[1:] == shape
    levels = source.train.images / 255
    np.testing.assert_allclose(source.mean, levels.mean(axis=(0, 2, 3)), atol=5e-5)
    np.testing.assert_allclose(source.std, levels.std(axis=(0, 2, 3)), atol=5e-5)


@pytest.mark.parametrize("name", ["valid", "Val", "test"])
def test_split_folders_share_the_labels_of_training(pictures, name):
    pictures("pics/train", count=2)
    shutil.rmtree(pictures(f"pics/{name}", count=1) / "green")
    source = image_files.load(Path("pics"), None)
    assert (source.classes, source.notes) == (["blue", "green", "red"], [])
    assert (source.train.labels.tolist(), source.valid.labels.tolist()) == (
        [0, 0, 1, 1, 2, 2],
        [0, 2],
    )


def test_a_test_folder_is_left_alone_beside_validation_or_without_classes(pictures):
    pictures("pics/train", count=5)
    pictures("pics", count=1, classes=["test"])
    source = image_files.load(Path("pics"), None)
    assert len(source.valid.labels) == 3 and f"{Path('pics/test')} is not used." in source.notes
    pictures("pics/test", count=3)
    pictures("pics/val", count=2)
    assert len(image_files.load(Path("pics"), None).valid.labels) == 6


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_many_images_are_kept_in_a_file_and_are_the_same_data(pictures, monkeypatch, mode):
    root = pictures(mode=mode)
    in_memory = image_files.load(root, None)
    monkeypatch.setattr(image_files, "_BYTES_IN_MEMORY", 100)
    in_file = image_files.load(root, None)
    assert isinstance(in_file.train.images, np.memmap)
    assert in_file.fingerprint() == in_memory.fingerprint()
    assert main(QUICK) == 0


def test_a_full_disk_and_a_bad_image_are_told_apart(pictures, monkeypatch, failure):
    class Full(io.BytesIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left")

    root = pictures()
    monkeypatch.setattr(image_files, "_BYTES_IN_MEMORY", 100)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", Full)
        assert "No space left. Set TMPDIR" in failure(QUICK)
    (root / "red" / "0.png").write_bytes(b"")
    assert failure(QUICK).startswith("singe: error: 1 image must be replaced")


def test_train_may_be_a_class(pictures):
    root = pictures(classes=["car", "train"])
    assert image_files.load(root, None).classes == ["car", "train"]


def test_too_few_images_to_validate_are_still_trained_on(pictures, capsys):
    pictures(count=1)
    assert main(["train", "pics", "--device", "numpy", "--out", "run"]) == 0
    assert "none are split off" in capsys.readouterr().out
    assert main(["predict", "run", *map(str, Path("pics").glob("*/*"))]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [name in path and float(chance) > 0.5 for path, name, chance in lines] == [True] * 3


def test_a_last_batch_of_one_pixel_does_not_fail_batch_norm(pictures):
    pictures(count=3, size=(7, 7))
    assert main([*QUICK, "--batch-size", "4", "--out", "run"]) == 0
    assert json.loads(Path("run/config.json").read_text())["train_loader"]["items"] == 9


def test_blank_images_do_not_divide_by_zero():
    for name in ("a", "b"):
        Path("pics", name).mkdir(parents=True)
        Image.new("L", (8, 8)).save(f"pics/{name}/0.png")
    assert main(QUICK) == 0


def test_wrong_folders_get_one_line(pictures, failure):
    Path("pics").mkdir()
    assert "no subfolder with images" in failure(QUICK)
    pictures("pics/unzipped")
    assert f"Did you mean {Path('pics/unzipped')}?" in failure(QUICK)
    Path("pics/unzipped").rename("pics/train")
    pictures("pics/val", classes=["red", "pink"])
    assert "unknown classes ['pink']" in failure(QUICK)


def test_all_bad_images_are_counted_and_the_first_are_named(pictures, failure):
    root = pictures()
    for path in root.glob("*/[01].png"):
        path.write_bytes(path.read_bytes()[:60])
    line = failure(QUICK)
    assert "6 images must be replaced or removed" in line and str(root / "blue" / "1.png") in line
