import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import singe
from singe.cli import descriptions, main, train
from singe.cli.trained import load
from singe.models import digits

FORMAT_1 = Path(__file__).with_name("classifier-1.json")


def predicted(capsys):
    return [line.split("\t") for line in capsys.readouterr().out.splitlines()]


def test_a_moved_run_names_the_class_of_images_of_any_size(trained, capsys):
    trained.rename("moved")
    shutil.rmtree("pics")
    Image.new("RGB", (300, 200), (220, 20, 20)).save("a.jpg")
    Image.new("RGBA", (3, 3), (20, 20, 220, 255)).save("b c.png")
    assert main(["predict", "moved", *["a.jpg", "./b c.png"] * 40]) == 0
    lines = predicted(capsys)
    assert [line[:2] for line in lines] == [["a.jpg", "red"], ["./b c.png", "blue"]] * 40
    assert all(1 / 3 < float(line[2]) <= 1 for line in lines)


def test_predictions_have_the_loss_that_validation_measured(pictures, capsys):
    options = {"mode": "L", "classes": ["dark", "light"]}
    pictures("pics/train", size=(9, 12), **options)
    paths = pictures("pics/val", count=2, size=(20, 20), **options).glob("*/*")
    assert main(["train", "pics", "--device", "numpy", "--epochs", "1", "--out", "run"]) == 0
    capsys.readouterr()
    assert main(["predict", "run", *map(str, paths)]) == 0
    right = [float(p) if name in path else 1 - float(p) for path, name, p in predicted(capsys)]
    (epoch,) = json.loads(Path("run/history.json").read_text())
    assert -np.log(right).mean() == pytest.approx(epoch["valid/loss"], abs=2e-4)


def test_a_run_of_format_1_predicts_the_same_for_ever(capsys):
    """The layers' paths and sizes, and the preparation of an image, belong to the format."""
    shapes = {"4.weight": (32, 24 * 1 * 2), "7.weight": (2, 32)}
    for block, (inputs, outputs) in enumerate([(3, 8), (8, 16), (16, 24)]):
        shapes[f"{block}.0.weight"] = outputs, inputs, 3, 3
        for name in ("0.bias", "1.weight", "1.bias", "1.running_mean", "1.running_var"):
            shapes[f"{block}.{name}"] = (outputs,)
    weights = {f"{block}.1.num_batches_tracked": singe.tensor(1) for block in range(3)}
    for path, shape in shapes.items():
        wave = np.sin(np.arange(np.prod(shape)) ** 2 + len(path)).reshape(shape)
        weights[path] = singe.tensor(wave / 4 + path.endswith(("1.weight", "var")))
    model = singe.from_record(weights, like=digits.convnet((7, 8), 2, 3))
    singe.save(model, "run/model.safetensors")
    shutil.copy(FORMAT_1, "run/classifier.json")
    Image.fromarray(np.arange(7 * 8 * 3, dtype=np.uint8).reshape(7, 8, 3)).save("ramp.png")
    assert main(["predict", "run", "ramp.png"]) == 0
    ((_, name, probability),) = predicted(capsys)
    # The same layers in PyTorch give this, in float64.
    assert (name, float(probability)) == ("tea", pytest.approx(0.6582, abs=1e-4))


def test_new_runs_have_the_keys_of_format_1(trained):
    def keys(path):
        table = json.loads(path.read_text())
        return table["singe_classifier_format"], list(table), list(table["training"])

    assert keys(trained / "classifier.json") == keys(FORMAT_1)


def test_a_run_of_format_1_keeps_the_name_of_its_folder():
    shutil.copy(FORMAT_1, "classifier.json")
    assert train._default_folder(descriptions.read(Path())) == Path("runs/drinks-convnet-a4758030")


def test_bad_images_are_reported_and_passed(trained, capsys):
    Path("empty.png").touch()
    assert main(["predict", "run", "gone.png", "pics/red/0.png", "empty.png", "pics"]) == 1
    output = capsys.readouterr()
    assert output.out.startswith("pics/red/0.png\tred\t") and output.out.count("\n") == 1
    for name, line in zip(["gone.png", "empty.png", "pics"], output.err.splitlines(), strict=True):
        assert name in line


def test_a_runs_best_model_loads_with_its_scaling_and_classes(trained):
    (trained / "model.safetensors").unlink()
    described, model, _ = load(trained)
    (chances,) = model(singe.tensor(described.read("pics/green/0.png")[None])).numpy()
    assert described.classes[chances.argmax()] == "green" and chances.sum() == pytest.approx(1)


def test_other_weights_in_the_run_can_be_named(trained, capsys):
    (trained / "model.safetensors").unlink()
    assert main(["predict", "run/best.safetensors", "pics/green/0.png"]) == 0
    assert predicted(capsys)[0][1] == "green"


@pytest.mark.skipif(os.name != "posix", reason="other systems refuse these names")
def test_names_are_shown_as_text(pictures, capsys):
    pictures(classes=["[red]\x1b[2J\t", "z\n"])
    assert main(["train", "pics", "--device", "numpy", "--epochs", "3", "--out", "r\x1b"]) == 0
    assert main(["inspect", "r\x1b"]) == 0
    output = capsys.readouterr().out
    assert "\x1b" not in output and r"[red]\x1b[2J\t, z\n" in output
    assert main(["predict", "r\x1b", "pics/z\n/0.png"]) == 0
    assert predicted(capsys)[0][:2] == [r"pics/z\n/0.png", r"z\n"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"singe_classifier_format": 2}, "Upgrade singe"),
        ({"singe_classifier_format": None}, "was not written by"),
        ({"size": [10**6, 10**6]}, "sides must be 1 to 1024"),
        ({"crop": 0}, "crop must be above 0"),
        ({"std": [0, 1, 1]}, "std above 0"),
        ({"mean": [0.5]}, "both three"),
        ({"model": "vit"}, "classifier.json is damaged"),
        ({"classes": ["a", "b"]}, "model.safetensors"),
    ],
)
def test_a_damaged_description_gets_one_line(trained, failure, change, cause):
    path = trained / "classifier.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in failure(["predict", "run", "pics/red/0.png"])


def test_what_is_no_usable_run_gets_one_line(trained, failure):
    image = "pics/red/0.png"
    assert "does not exist" in failure(["predict", "gone", image])
    assert "pics has no classifier.json" in failure(["predict", "pics", image])
    assert "first argument must be a run" in failure(["predict", image, "run"])
    assert "IMAGE" in failure(["predict", "run"])
    (trained / "model.safetensors").write_bytes(b"\0" * 20)
    assert "model.safetensors" in failure(["predict", "run", image])
    (trained / "model.safetensors").unlink()
    assert "finish an epoch" in failure(["predict", "run", image])
