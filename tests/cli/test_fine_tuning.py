"""`--pretrained`. All but one test use made-up weights, in a ResNet of few channels."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from PIL import Image
from support.hub import folder_or_skip
from support.launching import launch

import singe
from singe import models
from singe.cli import classifier, fine_tuning, main, sources
from singe.cli.resizing import Resize
from singe.data.sources import digits
from singe.data.sources.images.decoding import read_image
from singe.models import resnet

WIDTHS = (4, 4, 4, 16)
NARROW_COMMAND = f"""
import os, sys
from singe import cli
from singe.models import resnet
resnet._STAGE_WIDTHS = {WIDTHS}
if os.environ["PMI_RANK"] != "0":
    os.chdir("elsewhere")
sys.exit(cli.main(sys.argv[1:]))
"""
RESNET = ["train", "pics", "--model", "resnet18", "--device", "numpy", "--epochs", "1"]
TUNE = [*RESNET, "--pretrained", "--image-size", "16"]
LOCAL = [*TUNE, "--weights", "weights"]


def publish(folder, seed=0, model=None, architecture="resnet18"):
    singe.seed(seed)
    singe.save(model or models.resnet18(), f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps({"architecture": architecture}))


@pytest.fixture
def narrow(monkeypatch, pictures):
    """Weights and images. The Hub gives those weights, for as long as their folder is there."""

    def download(repo, file, revision):
        assert repo == "timm/resnet18.a1_in1k"
        if not Path("weights").exists():
            raise ConnectionError("no route to the Hub")
        return Path("weights", file)

    monkeypatch.setattr(resnet, "_STAGE_WIDTHS", WIDTHS)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url, timeout: None)
    publish("weights")
    pictures(count=5, size=(12, 20))


def weights_in(folder):
    return {path: x.numpy() for path, x in singe.load(f"{folder}/model.safetensors").items()}


def test_the_backbone_is_tuned_under_a_new_head_and_batch_norm_stays(narrow):
    assert main([*LOCAL, "--out", "run"]) == 0
    before, after = weights_in("weights"), weights_in("run")
    assert after["fc.weight"].shape == (3, 16) and after["fc.weight"].any()
    for path in before.keys() - {"fc.weight", "fc.bias"}:
        change = np.abs(after[path] - before[path]).max()
        assert 0 < change < 1e-3 if before[path].ndim == 4 else change == 0, path


def test_predictions_need_no_weights_and_have_the_loss_of_validation(narrow, pictures, capsys):
    shutil.rmtree("pics")
    options = {"mode": "L", "classes": ["dark", "light"]}
    pictures("pics/train", count=4, **options)
    paths = sorted(pictures("pics/val", count=2, size=(9, 30), **options).glob("*/*"))
    for path in paths:  # only a crop hides this
        with Image.open(path) as image:
            image.paste(255, (0, 0, 8, 9))
            image.save(path)
    assert main([*LOCAL, "--lr", "0.05", "--out", "run"]) == 0
    assert "16x16 colour" in capsys.readouterr().out
    shutil.rmtree("weights")
    assert main(["predict", "run", *map(str, paths)]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    right = [float(p) if name in path else 1 - float(p) for path, name, p in lines]
    (epoch,) = json.loads(Path("run/history.json").read_text())
    assert -np.log(right).mean() == pytest.approx(epoch["valid/loss"], abs=2e-4)


@pytest.mark.parametrize("is_tall", [False, True])
def test_a_crop_keeps_the_middle_square_undistorted(is_tall):
    ramp = np.tile(np.arange(200, dtype=np.uint8), (100, 1))
    Image.fromarray(ramp.T if is_tall else ramp).save("ramp.png")
    pixels = Resize((8, 8), crop=0.8).read("ramp.png")
    expected = np.broadcast_to(np.arange(65, 140, 10) - 0.5, (3, 8, 8))
    np.testing.assert_allclose(pixels.mT if is_tall else pixels, expected, atol=1)


def test_arrays_are_prepared_as_files_are(narrow, monkeypatch):
    images, labels = digits.load()
    monkeypatch.setattr(digits, "load", lambda: (images[::625], labels[::625]))
    assert main(["train", *LOCAL[2:], "--out", "run"]) == 0
    source = sources.load(None, 16, crop=fine_tuning.CROP)
    Image.fromarray(source.train.images[0, 0]).save("digit.png")
    pixels, _ = source.dataset(source.train)[0]
    from_file = classifier.read(Path("run")).read("digit.png")
    np.testing.assert_array_equal(from_file, pixels.repeat(3, axis=0), strict=True)


@pytest.mark.filterwarnings("default")
def test_a_run_continues_without_the_hub(narrow, capsys):
    assert main([*TUNE, "--epochs", "2", "--out", "unbroken"]) == main(TUNE) == 0
    shutil.rmtree("weights")
    (run,) = Path("runs").glob("pics-pretrained-resnet18-*")
    assert main(TUNE) == 0
    assert "has already finished" in capsys.readouterr().err
    assert main([*TUNE, "--epochs", "2", "--out", str(run)]) == 0
    np.testing.assert_equal(weights_in(run), weights_in("unbroken"))
    assert main(["inspect", str(run)]) == 0
    assert "timm/resnet18.a1_in1k" in capsys.readouterr().out

    # Another run must not begin with random weights.
    assert main([*TUNE, "--seed", "1"]) == 1
    assert list(Path("runs").iterdir()) == [run]


def test_the_weights_are_part_of_a_run_and_their_place_is_not(narrow, failure):
    Path("project").mkdir()
    Path("project/run.toml").write_text('pretrained = true\nweights = "moved"\n')
    assert main([*LOCAL, "--out", "run"]) == 0
    Path("weights").rename("project/moved")
    command = [*RESNET, "--image-size", "16", "--config", "project/run.toml", "--out", "run"]
    assert main([*command, "--epochs", "2"]) == 0
    assert "was pretrained resnet18 and is now resnet18" in failure([*command, "--no-pretrained"])
    publish("project/moved", seed=1)
    assert "started from other weights" in failure(command)


def test_what_stands_in_the_way_is_told_before_any_image_is_read(narrow, failure, monkeypatch):
    monkeypatch.delattr(sources, "load")
    assert "convnet has no pretrained weights" in failure(["train", "pics", "--pretrained"])
    assert "only with --pretrained" in failure([*RESNET, "--weights", "weights"])
    assert "must be a folder" in failure([*TUNE, "--weights", "weights/model.safetensors"])
    assert "pics has no config.json" in failure([*TUNE, "--weights", "pics"])
    publish("weights", model=models.resnet50(), architecture="resnet50")
    assert "weights holds another model than resnet18" in failure(LOCAL)
    shutil.rmtree("weights")
    assert "no route to the Hub. Check the connection, or give --weights" in failure(TUNE)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "needs singe's hub extra" in failure(TUNE)


def test_ranks_tune_as_one_process_does_and_only_the_first_needs_the_weights(narrow):
    shutil.copytree("pics", "elsewhere/pics")
    ended = launch("mpiexec", 2, "-c", NARROW_COMMAND, *LOCAL, "--out", "pair")
    assert (ended.returncode, ended.stderr) == (0, "")
    assert main([*LOCAL, "--out", "alone"]) == 0
    pair = weights_in("pair")
    for path, expected in weights_in("alone").items():
        np.testing.assert_allclose(pair[path], expected, rtol=0, atol=1e-5, err_msg=path)


def test_from_scratch_grey_images_become_colour_and_batch_norm_learns(narrow, pictures, capsys):
    shutil.rmtree("weights")
    shutil.rmtree("pics")
    pictures(count=6, mode="L")
    assert main([*RESNET, "--out", "run"]) == main(["predict", "run", "pics/red/0.png"]) == 0
    assert "8x8 colour" in capsys.readouterr().out
    assert weights_in("run")["bn1.num_batches_tracked"] == 15 // 4


def test_the_published_weights_learn_from_images_prepared_as_published(pictures, capsys):
    folder = folder_or_skip(fine_tuning.PUBLISHED)
    published = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    pictures(count=2, classes=["blue", "green"])
    assert main([*RESNET, "--pretrained", "--out", "run"]) == 0
    run = classifier.read(Path("run"))
    assert ([3, *run.size], run.crop) == (published["input_size"], published["crop_pct"])
    assert (list(run.mean), list(run.std)) == (published["mean"], published["std"])
    capsys.readouterr()
    assert main(["predict", "run", "pics/blue/0.png", "pics/green/0.png"]) == 0
    assert capsys.readouterr().out.split()[1::3] == ["blue", "green"]


def test_a_large_jpeg_gives_the_crop_that_its_whole_pixels_would(tmp_path):
    ramps = np.dstack([*np.meshgrid(np.linspace(0, 255, 1500), np.linspace(0, 255, 900))] * 2)
    Image.fromarray(ramps[..., :3].astype(np.uint8)).save(path := tmp_path / "wide.jpg", quality=95)
    resize = Resize((32, 32), crop=0.95)
    np.testing.assert_allclose(resize.read(path), 1.0 * resize.cropped(read_image(path)), atol=2)
