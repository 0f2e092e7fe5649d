"""`singe export` on a run of images."""

import json
import pathlib

import numpy as np
import onnxruntime
import pytest
from support.standalone import InC, InNode, compiled, run, run_in_node

import singe
from singe.cli import main
from singe.cli.trained import load

HOSTILE = ['"); */ #error \\', "</script><!-- ??/\n`${x}`\u2028", "é7%s\U0001f600"]


def pixels(model, *names):
    return np.stack([model.described.read(f"pics/{name}/0.png") for name in names])


@pytest.mark.parametrize(("format", "language"), [("c", InC), ("wasm", InNode)])
def test_it_takes_raw_pixels_to_the_best_models_probabilities(trained, capsys, format, language):
    model = load(trained).model
    (trained / "model.safetensors").unlink()
    assert main(["export", "run", "--format", format, "--out", "new/out"]) == 0
    listed = [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()]
    assert set(map(pathlib.Path, listed)) == set(pathlib.Path("new/out").iterdir())
    language(None, "new/out").assert_matches(model, singe.tensor(pixels(model, "green")))


def test_onnx_has_a_free_batch_and_the_classes(trained):
    assert main(["export", "run", "--format", "onnx", "--out", "m.onnx"]) == 0
    session, model = onnxruntime.InferenceSession("m.onnx"), load(trained).model
    x = pixels(model, "red", "blue", "green")
    (found,) = session.run(["probabilities"], {"pixels": x})
    np.testing.assert_allclose(found, model(singe.tensor(x)).numpy(), atol=1e-5)
    classes = session.get_modelmeta().custom_metadata_map["classes"]
    assert json.loads(classes) == ["blue", "green", "red"]


def test_class_names_stay_text(trained):
    path = trained / "classifier.json"
    text = path.read_text()
    for old, new in zip(["blue", "green", "red"], HOSTILE, strict=True):
        text = text.replace(f'"{old}"', json.dumps(new))
    path.write_text(text)
    for format in ("c", "wasm"):
        assert main(["export", "run", "--format", format, "--out", ".", "--name", "hue"]) == 0
    source = """
        #include <stdio.h>
        #include "hue.h"
        int main(void) {
            for (int n = 0; n < HUE_CLASSES_COUNT; n++) printf("%s|", hue_classes(n));
            return hue_classes(HUE_CLASSES_COUNT) != 0;
        }
    """
    assert run(*compiled(".", source, "libhue.a"), cwd=".").decode() == "|".join([*HOSTILE, ""])
    script = (
        'import { load } from "./hue.mjs"; console.log(JSON.stringify((await load()).classes));'
    )
    assert json.loads(run_in_node(".", script)) == HOSTILE
    assert "</" not in pathlib.Path("hue.mjs").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --format onnx --out run/best.safetensors", "is no .onnx file"),
        ("run --format onnx --out pics", "is no .onnx file"),
        ("run --format c --out run/best.safetensors", "cannot write"),
        ("run --format wasm --out x --target avx2", "--target is only for --format c"),
        ("run --format onnx --out x --name a", "--name is only for --format c and wasm"),
        ("run --format c --out x --name a.b", "name must be"),
        ("run --format tflite --out x", "invalid choice"),
        ("pics --format c --out x", "must be a run"),
    ],
)
def test_a_wrong_command_changes_nothing(trained, failure, arguments, cause):
    before = (trained / "best.safetensors").read_bytes()
    assert cause in failure(["export", *arguments.split()])
    assert (trained / "best.safetensors").read_bytes() == before
    assert not pathlib.Path("x").exists()
