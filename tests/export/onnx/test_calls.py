"""Inputs, outputs, errors and the file itself."""

import dataclasses
import functools
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from export.onnx.exported import normal

import singe
from singe import export, nn
from singe.export.onnx import writing


@dataclasses.dataclass
class Prediction:
    logits: singe.Tensor
    extras: dict
    loss: None = None


class Model(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(3, 300), nn.Dropout(0.5))

    def forward(self, batch, mask=None, temperature=1.0, *, shift):
        logits = self.embed(batch["x"]) / temperature + shift
        extras = {"same": logits, "x": batch["x"], "rows": len(logits), "bias": self.body[0].bias}
        return Prediction(logits, extras)

    def embed(self, features):
        return self.body(features)


class Misbehaving(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_nested_inputs_and_outputs_are_named_by_path(exported):
    batch = {"x": normal(2, 3), "name": "unused"}
    graph = exported(Model(), batch, None, 2.0, shift=normal(2, 1))
    assert list(graph.inputs) == ["batch.x", "shift"]
    assert list(graph.outputs) == [
        "logits",
        *(f"extras.{n}" for n in ("same", "x", "rows", "bias")),
    ]
    x, shift = normal(5, 3), normal(5, 1)
    expected = graph.model({"x": x}, None, 2.0, shift=shift)
    for found, wanted in zip(
        graph(x, shift), [expected.logits, *expected.extras.values()], strict=True
    ):
        np.testing.assert_allclose(found, np.asarray(wanted), atol=1e-6, strict=True)


def test_an_output_never_takes_an_input_name(exported):
    graph = exported(lambda x: {"x": x + 1}, normal(2))
    assert list(graph.outputs) == ["x_1"]
    graph.assert_matches(normal(3))


def test_a_method_is_exported_in_inference_mode(exported):
    model = Model()
    graph = exported(model.embed, np.zeros((1, 3)))  # float64, which singe.tensor narrows
    assert set(graph.initializers) == {"body.0.weight", "body.0.bias"}
    assert list(graph.inputs) == ["features"]
    np.testing.assert_allclose(graph(normal(4, 3))[0], model.valid().embed(normal(4, 3)), atol=1e-6)


WRAPPERS = {
    "jit": singe.jit,
    "jit of forward": lambda model: singe.jit(model.forward),
    "partial": functools.partial,
    "lambda": lambda model: lambda x: model(x),
    "lambda of forward": lambda model: lambda x: model.forward(x),
    "jit with a module": lambda model: functools.partial(singe.jit(lambda m, x: m(x)), model),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_model_is_exported_in_inference_mode(exported, wrapper):
    model = nn.Sequential(nn.Conv1d(3, 2, 1), nn.BatchNorm1d(2), nn.Dropout(0.5))
    graph, x = exported(WRAPPERS[wrapper](model), normal(2, 3, 5)), normal(4, 3, 5) + 2
    np.testing.assert_allclose(graph(x)[0], model.valid()(x), atol=1e-5)


def test_a_compiled_module_keeps_its_names(exported):
    graph = exported(singe.jit(nn.Linear(3, 300)), normal(2, 3))
    assert (list(graph.inputs), set(graph.initializers)) == (["input"], {"weight", "bias"})


def test_a_compiled_function(exported):
    graph = exported(singe.jit(lambda left, right: left * right), normal(2), normal(2))
    assert list(graph.inputs) == ["left", "right"]
    graph.assert_matches(normal(3), normal(3, seed=1))


def test_checks_of_data_are_left_to_the_runtime(exported):
    graph = exported(nn.Embedding(5, 2), singe.tensor([1]))
    with pytest.raises(Exception, match="out of data bounds"):
        graph(singe.tensor([1, 5]))
    np.testing.assert_array_equal(*graph(singe.tensor([-1, 4]))[0])
    graph = exported(lambda labels: singe.one_hot(labels, 2), singe.tensor([1]))
    assert graph(singe.tensor([1, 2]))[0].tolist() == [[0, 1], [0, 0]]


REFUSALS = {
    "uses nextafter": lambda x: singe.nextafter(x, 0.0),
    "draws random numbers": lambda x: x + singe.random.normal(x.shape),
    "reads a tensor's values": lambda x: x if x.sum() > 0 else -x,
    "uses a mask as an index": lambda x: x[x > 0],
    "draws from Python's": lambda x: x * random.random(),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_exported_is_named_with_its_line(tmp_path, cause):
    function, path = REFUSALS[cause], tmp_path / "model.onnx"
    path.write_bytes(b"older")
    line = rf"test_calls\.py:{function.__code__.co_firstlineno}\b"
    with pytest.raises(export.ExportError, match=f"{line}.*{cause}"):
        export.onnx(nn.Sequential(nn.ReLU(), Misbehaving(function)), path, normal(2, 3))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]


def test_noise_from_a_generator_of_ones_own_is_not_frozen(exported):
    rng = np.random.default_rng(0)
    for free_axes in (None, {"x": ()}):
        with pytest.raises(export.ExportError, match="draws from rng, a generator that lives"):
            exported(lambda x: x + singe.tensor(rng.random(3)), normal(2, 3), free_axes=free_axes)


def test_mistaken_calls(tmp_path):
    model, path, x = nn.Linear(3, 2), tmp_path / "model.onnx", normal(2, 3)
    for arguments, message in [
        ((model, x, path), "a model, a path and example inputs, in that order"),
        ((nn.Linear, path, x), "a model, a path and example inputs"),
        ((model, path), r"don't fit the model's parameters \(input\)"),
        ((model, path, 2.0), "no example input is a tensor"),
        ((model, path, torch.ones(2, 3)), "input is another library's Tensor"),
        ((model, path, normal(2, 4)), r"linear: an input of shape \(2, 4\)"),
        ((lambda x: None, path, x), "returns no tensor"),
        ((lambda x: (x, "text"), path, x), "output.1 is a str"),
        ((model, tmp_path, x), "cannot write"),
    ]:
        with pytest.raises(singe.SingeError, match=message):
            export.onnx(*arguments)
    assert not list(tmp_path.iterdir())


def test_versions_and_missing_folders(tmp_path):
    export.onnx(nn.ReLU(), str(tmp_path / "new" / "model.onnx"), normal(2))
    model = onnx.load(tmp_path / "new" / "model.onnx")
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (8, [18])


def test_large_weights_go_beside_the_model(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_LIMIT", 10_000)
    for _ in range(2):  # the second replaces the first, weights and all
        graph = exported(nn.Sequential(nn.Linear(70, 300), nn.Linear(300, 5)), normal(2, 70))
        graph.assert_matches(normal(3, 70))
        assert graph.path.stat().st_size < 2000
        assert len(list(tmp_path.glob("model.onnx.*.data"))) == 1
    exported(nn.ReLU(), normal(2))
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_onnx_is_optional(tmp_path):
    program = (
        "import sys; sys.modules['onnx'] = None; import singe\n"
        "singe.export.onnx(singe.nn.ReLU(), 'model.onnx', singe.ones(2))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Install singe's onnx extra" in done.stderr
