"""Adapters on the query, key and value projections of `MultiheadAttention`."""

import pickle

import numpy as np
import onnxruntime
import pytest

import singe
from singe import export, nn, optim


def tuned(model):
    return model.map(
        lambda path, x: singe.random.normal(x.shape, dtype=x.dtype) if "lora" in path else x
    )


def adapted(model):
    return {path.removesuffix(".lora_A") for path in nn.lora_state(model) if "lora_A" in path}


def close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)


def decoder():
    return nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0)


@pytest.mark.parametrize("widths", [{}, {"kdim": 5, "vdim": 3}], ids=["packed", "separate"])
@pytest.mark.parametrize(
    ("patterns", "parts"),
    [
        (["q_proj", "v_proj"], "qv"),
        (["k_proj_weight"], "k"),
        (["in_proj"], "qkv"),
        (["*in_proj_weight", "*q_proj*"], "qkv"),
    ],
)
def test_the_formula(widths, patterns, parts):
    base = nn.MultiheadAttention(8, 2, **widths).map(lambda _, x: singe.random.normal(x.shape))
    query = singe.random.normal((2, 4, 8))
    others = [singe.random.normal((2, 4, width)) for width in widths.values()] or [query] * 2
    model = nn.add_lora(base, *patterns, rank=2, alpha=1)
    assert adapted(model) == {f"{part}_proj" for part in parts}
    assert (model(query, *others)[0] == base(query, *others)[0]).all()

    model, weights = tuned(model), {path: x.numpy() for path, x in base.tensors().items()}
    for part in parts:
        adapter, start = getattr(model, f"{part}_proj"), 8 * "qkv".index(part)
        rows = weights[f"{part}_proj_weight"] if widths else weights["in_proj_weight"][start:][:8]
        rows += adapter.lora_B.numpy() @ adapter.lora_A.numpy() / 2
    expected, merged = singe.from_record(weights, like=base), nn.merge_lora(model)
    assert merged.param_ids() == base.param_ids() and merged.modules().keys() == {"", "out_proj"}
    for path, x in merged.tensors().items():
        close(x, singe.tensor(weights[path]))
    close(model(query, *others)[0], expected(query, *others)[0])
    close(model(query, *[x + 0 for x in others])[0], expected(query, *others)[0])
    cached = model(query, None, None, cache=model.cache_of(*others))[0]
    close(cached, expected(query, *others)[0])


OUT = ["self_attn.out_proj", "multihead_attn.out_proj"]


@pytest.mark.parametrize(
    ("patterns", "layers"),
    [
        ([], [*OUT, "linear1", "linear2"]),
        (["*"], [*OUT, "linear1", "linear2"]),
        (["*proj*"], OUT),
        (["*_proj"], OUT),
        (["*attn.*"], OUT),
        (["self_attn", "linear1"], [OUT[0], "linear1"]),
    ],
)
def test_a_released_adapter_file_loads(patterns, layers):
    shapes = {"linear1": (16, 8), "linear2": (8, 16)}
    file = {}
    for layer in layers:  # the keys that 0.1.0 wrote
        outputs, inputs = shapes.get(layer, (8, 8))
        file[f"{layer}.lora_A"] = singe.ones((2, inputs))
        file[f"{layer}.lora_B"] = singe.ones((outputs, 2))
        file[f"{layer}.alpha"] = 2.0
    model = nn.add_lora(decoder(), *patterns, rank=2)
    model = model.replace(singe.loads(singe.dumps(file), like=nn.lora_state(model)))
    assert adapted(model) == set(layers) and (model.self_attn.out_proj.lora_B == 1).all()


def test_a_pattern_that_matches_a_linear_layer_reaches_no_projection():
    model = nn.Sequential({"q_proj": nn.Linear(8, 8), "attention": nn.MultiheadAttention(8, 2)})
    assert adapted(nn.add_lora(model, "*q_proj")) == {"q_proj"}
    assert adapted(nn.add_lora(model, "*.q_proj")) == {"attention.q_proj"}


def test_training_saving_and_decoding():
    base, x, memory = decoder(), singe.random.normal((2, 3, 8)), singe.random.normal((2, 5, 8))
    model = nn.add_lora(base, "*.in_proj", "linear1", rank=2)
    optimizer = optim.Adam(lr=0.1).init(model)

    @singe.jit
    def step(model, optimizer):
        return optimizer.step(model, (model(x, memory) * x).mean().backward())

    for _ in range(2):
        model, optimizer = step(model, optimizer)
    assert (model.self_attn.in_proj_weight == base.self_attn.in_proj_weight).all()
    assert all(p.any() for path, p in model.parameters().items() if "lora_B" in path)

    fresh = nn.add_lora(base, "*.in_proj", "linear1", rank=2)
    state = singe.loads(singe.dumps(nn.lora_state(model)), like=nn.lora_state(fresh))
    expected = model(x, memory, tgt_is_causal=True)
    for other in (fresh.replace(state), pickle.loads(pickle.dumps(model)), nn.merge_lora(model)):
        close(other(x, memory, tgt_is_causal=True), expected)
    cache = model.new_cache(memory, 3)
    for n in range(3):
        y, cache = model(x[:, n : n + 1], None, tgt_is_causal=True, cache=cache)
        close(y, expected[:, n : n + 1])


def test_export(tmp_path):
    model = tuned(nn.add_lora(nn.TransformerEncoderLayer(8, 2, 16), "*.in_proj")).valid()
    x = singe.random.normal((2, 3, 8))
    export.onnx(model, tmp_path / "model.onnx", x)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    close(singe.tensor(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]), model(x))


def test_a_shared_layer_stays_shared():
    layer = nn.TransformerEncoderLayer(8, 2, 16).valid()
    model = tuned(nn.add_lora(nn.Sequential(layer, layer).valid(), "0.*.v_proj", dropout=0.5))
    assert model[0].self_attn.v_proj.lora_A is model[1].self_attn.v_proj.lora_A
    merged, x = nn.merge_lora(model), singe.random.normal((2, 3, 8))
    assert merged[0].self_attn.in_proj_weight is merged[1].self_attn.in_proj_weight
    close(merged(x), model(x))


def test_mistakes():
    model = nn.add_lora(nn.add_lora(decoder(), "self_attn.q_proj"), "self_attn.k_proj")
    assert adapted(model) == {"self_attn.q_proj", "self_attn.k_proj"}
    with pytest.raises(ValueError, match=r"self_attn\.q_proj has an adapter already"):
        nn.add_lora(model, "*.in_proj")
    with pytest.raises(ValueError, match=r"Did you mean '\*\.q_proj'"):
        nn.add_lora(decoder(), "q_proj")

    class Own(nn.MultiheadAttention):
        def forward(self, x):
            return nn.linear(x, self.in_proj_weight)

    with pytest.raises(TypeError, match="Own has a forward"):
        nn.add_lora(Own(8, 2), "q_proj")

    layer = nn.MultiheadAttention(8, 2)
    table = nn.Embedding(24, 8).replace({"weight": layer.in_proj_weight})
    tied = tuned(nn.add_lora(nn.Sequential(table, layer), "1.q_proj"))
    with pytest.raises(ValueError, match=r"the weight of 1 is tied to 0\.weight"):
        nn.merge_lora(tied)
    assert (nn.merge_lora(tied, untie=True)[0].weight == table.weight).all()
