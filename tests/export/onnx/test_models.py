"""Whole models in ONNX Runtime, at other sizes than the example's, and the form of their graphs."""

import numpy as np
import onnx
import pytest
from export.onnx.exported import normal
from support.weights import as_if_trained

import singe
from singe import models, nn
from singe.models.digits import convnet

TEXT_AXES = ("batch", "length")


def padded_text(batch, length):
    rng = np.random.default_rng([batch, length])
    real = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return singe.tensor(rng.integers(1, 20, (batch, length)) * real), singe.tensor(real)


class TextClassifier(nn.Module):
    def __init__(self):
        self.embedding = nn.Embedding(20, 8, padding_idx=0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2)
        self.head = nn.Linear(8, 3)

    def forward(self, ids, real):
        x = self.encoder(self.embedding(ids), src_key_padding_mask=~real)
        return self.head((x * real[..., None]).sum(1) / real.sum(1, keepdims=True))


def test_convnet_in_training_mode_exports_its_inference(exported):
    graph = exported(as_if_trained(convnet(12)), normal(1, 1, 12, 12))
    graph.assert_matches(normal(5, 1, 12, 12))
    assert (graph.inputs, graph.outputs) == (
        {"input": ["batch", 1, 12, 12]},
        {"output": ["batch", 10]},
    )
    assert graph.runtime_ops() == {"Conv": 3, "Gelu": 4, "Reshape": 1, "Gemm": 2}


def test_resnet18(exported):
    model = as_if_trained(models.resnet18(10))
    graph = exported(model, normal(2, 3, 40, 36))
    graph.assert_matches(normal(3, 3, 40, 36))
    assert graph.ops == {
        "Conv": 20,
        "BatchNormalization": 20,
        "Relu": 17,
        "Add": 8,
        "MaxPool": 1,
        "GlobalAveragePool": 1,
        "Reshape": 1,
        "Gemm": 1,
    }
    for path, x in model.tensors().items():
        if x.dtype.is_float:
            np.testing.assert_array_equal(onnx.numpy_helper.to_array(graph.initializers[path]), x)


def test_transformer_with_a_padding_mask(exported):
    graph = exported(as_if_trained(TextClassifier()), *padded_text(8, 8))
    for batch in (1, 5):
        graph.assert_matches(*padded_text(batch, 8))
    assert graph.inputs == {"ids": ["batch", 8], "real": ["batch", 8]}
    assert [graph.ops[op] for op in ("Gather", "Softmax", "LayerNormalization")] == [1, 2, 4]
    assert not {"Expand", "Shape", "Exp"} & set(graph.ops)


def test_a_query_that_sees_no_key_gets_zeros(exported):
    def attend(x, mask):
        return nn.scaled_dot_product_attention(x, x, x, mask)

    mask = singe.tensor([[[True, False], [False, False]]] * 3)
    graph = exported(attend, normal(3, 2, 4), mask)
    graph.assert_matches(normal(3, 2, 4), mask)
    assert graph.ops["Softmax"] == 1
    assert not graph(normal(3, 2, 4), mask)[0][:, 1].any()


def test_lstm_with_a_state_and_lengths(exported):
    def state(batch):
        return normal(4, batch, 5), normal(4, batch, 5, seed=1)

    model = nn.LSTM(3, 5, 2, bidirectional=True)
    graph = exported(model, normal(4, 3, 3), state(4), lengths=singe.tensor([3, 1, 2, 3]))
    graph.assert_matches(normal(2, 3, 3), state(2), lengths=singe.tensor([2, 3]))
    assert graph.inputs == {
        "input": ["batch", 3, 3],
        "hx.0": [4, "batch", 5],
        "hx.1": [4, "batch", 5],
        "lengths": ["batch"],
    }
    assert list(graph.outputs) == ["output.0", "output.1.0", "output.1.1"]


def test_bert_with_a_free_length(exported):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16}
    config = models.BertConfig(
        vocab_size=20,
        num_hidden_layers=2,
        max_position_embeddings=16,
        initializer_range=0.5,
        **sizes,
    )
    free_axes = dict.fromkeys(["ids", "attention_mask"], TEXT_AXES)
    graph = exported(as_if_trained(models.Bert(config)), *padded_text(2, 6), free_axes=free_axes)
    for shape in ((1, 1), (3, 16), (5, 4)):
        graph.assert_matches(*padded_text(*shape))
    assert graph.outputs == {"output": ["batch", "length", 8]}


@pytest.mark.parametrize("free_axes", [None, {"ids": TEXT_AXES}], ids=["batch", "batch-and-length"])
def test_gpt2_stores_its_tied_embeddings_once(exported, free_axes):
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 64}
    config = models.Gpt2Config(vocab_size=20, eos_token_id=None, initializer_range=0.5, **sizes)
    graph = exported(as_if_trained(models.Gpt2(config)), padded_text(1, 6)[0], free_axes=free_axes)
    graph.assert_matches(padded_text(3, 9 if free_axes else 6)[0])
    assert [name for name, x in graph.initializers.items() if 20 in x.dims] == ["wte.weight"]
    assert "h.0.mlp.c_fc.weight.T" in graph.initializers
    assert graph.runtime_ops()["FastGelu"] == 2


@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_a_model_on_any_device_gives_the_same_file(exported, device):
    model, x = as_if_trained(convnet(8)), normal(2, 1, 8, 8)
    expected = exported(model, x).path.read_bytes()
    assert exported(model.to(device), x.numpy()).path.read_bytes() == expected


@pytest.mark.parametrize(
    ("dtype", "code", "tolerance"),
    [
        (singe.float16, onnx.TensorProto.FLOAT16, 2**-8),
        (singe.bfloat16, onnx.TensorProto.BFLOAT16, 2**-5),
        (singe.float64, onnx.TensorProto.DOUBLE, 1e-12),
    ],
    ids=["float16", "bfloat16", "float64"],
)
def test_weights_keep_their_precision(exported, dtype, code, tolerance):
    model = as_if_trained(nn.TransformerEncoderLayer(8, 2, 16)).astype(dtype)
    graph = exported(model, normal(2, 4, 8, dtype=dtype))
    graph.assert_matches(normal(3, 4, 8, dtype=dtype), rtol=tolerance, atol=tolerance)
    assert {x.data_type for name, x in graph.initializers.items() if "weight" in name} == {code}


def test_float64_without_a_kernel_says_so(exported):
    model, x = nn.Conv1d(2, 3, 2).astype(singe.float64), normal(2, 2, 4, dtype=singe.float64)
    with pytest.warns(singe.SingeWarning, match="no float64 Conv, so .* in float32"):
        graph = exported(model, x)
    graph.assert_matches(x)
