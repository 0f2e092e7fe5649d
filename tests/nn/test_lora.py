import numpy as np
import pytest
import torch
from support.twins import assert_close

import singe
from singe import nn, optim
from singe.core.errors import SingeWarning


def network():
    return nn.Sequential(
        {
            "first": nn.Linear(5, 7),
            "norm": nn.BatchNorm1d(7),
            "drop": nn.Dropout(),
            "last": nn.Linear(7, 3),
        }
    )


def tuned(model):
    """With adapters that change the output, as after training."""
    return model.map(
        lambda path, x: (
            singe.random.normal(x.shape, dtype=x.dtype, device=x.device) if "lora" in path else x
        )
    )


def trainable(model):
    return [path for path, param in model.parameters().items() if not param.frozen]


def trained(model, x, steps=3):
    optimizer = optim.AdamW(lr=0.1).init(model)
    for _ in range(steps):
        model, optimizer = optimizer.step(model, (model(x) ** 2).mean().backward())
    return model


class TiedHead(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(6, 4)
        self.head = nn.Linear(4, 6, bias=False).replace({"weight": self.embed.weight})

    def forward(self, ids):
        return self.head(self.embed(ids))


@pytest.mark.parametrize(("alpha", "scale"), [(None, 1), (6, 3)])
def test_output_and_gradients_follow_the_formula(mode, alpha, scale):
    layer = tuned(nn.LoRA(nn.Linear(5, 7), rank=2, alpha=alpha))
    x, upstream = singe.random.normal((3, 4, 5)), singe.random.normal((3, 4, 7))

    def run(layer, x, upstream):
        x = x.require_grad()
        y = layer(x)
        grads = y.backward(upstream)
        assert layer.base.weight not in grads and layer.base.bias not in grads
        return y, grads[x], grads[layer.lora_A], grads[layer.lora_B]

    given = x, layer.lora_A, layer.lora_B, layer.base.weight, layer.base.bias
    t, a, b, weight, bias = (torch.tensor(v.numpy(), requires_grad=True) for v in given)
    y = t @ (weight + scale * b @ a).T + bias
    y.backward(torch.tensor(upstream.numpy()))
    results = mode.run(run, layer, x, upstream)
    for found, expected in zip(results, (y, t.grad, a.grad, b.grad), strict=True):
        assert_close(found, expected, 1e-5)
    assert_close(mode.run(lambda m, x: nn.merge_lora(m)(x), layer, x), y, 1e-5)


@pytest.mark.parametrize("device", ["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_output_is_unchanged_at_first_in_any_type_and_place(dtype, device):
    dtype = getattr(singe, dtype)
    base = network().valid().astype(dtype).to(device)
    model = nn.add_lora(base)
    x = singe.random.normal((4, 5), dtype=dtype, device=device)
    assert model.devices() == base.devices()
    assert model.first.lora_A.dtype == (dtype if dtype == singe.float64 else singe.float32)
    for changed in (model, model.astype(dtype), nn.merge_lora(model)):
        np.testing.assert_array_equal(changed(x).numpy(), base(x).numpy(), strict=True)


def test_a_half_precision_weight_is_rounded_once_when_merging():
    layer = tuned(nn.LoRA(nn.Linear(16, 16, dtype=singe.float16), rank=1))
    exact = layer.base.weight.numpy() + layer.lora_B.numpy() @ layer.lora_A.numpy()
    merged = nn.merge_lora(layer).weight.numpy()
    np.testing.assert_array_equal(merged, exact.astype(np.float16), strict=True)


def test_training_changes_the_adapters_and_nothing_else():
    model = nn.add_lora(network(), "first", rank=2)
    after = trained(model, singe.random.normal((8, 5))).tensors()
    changed = [path for path, x in model.tensors().items() if (x != after[path]).any()]
    assert changed == ["first.lora_A", "first.lora_B"]
    state = singe.to_record(optim.Adam().init(model))
    assert sum(x.size for x in state.values() if x.ndim) == 2 * (2 * 5 + 7 * 2)


def test_no_product_is_spent_on_the_gradient_of_a_frozen_weight():
    def products(model):
        step = singe.jit(lambda m, x: (y := m(x), y.sum().backward()))
        return step.explain(model, singe.ones((4, 5))).count("matmul:")

    singe.set_default_device("torch")  # whose programs are plain lists of ops
    model = nn.add_lora(network(), "first", rank=2)
    # Four forward, two back through last and B, and the gradients of A and B.
    assert products(model) == 8
    assert products(model.unfreeze("*.weight")) == 8 + 2


def test_dropout_follows_the_mode_and_running_statistics_stay_fixed():
    def awake(model):
        return model.drop.training, model.norm.training, model.first.training

    assert awake(nn.add_lora(network())) == (True, False, True)
    assert awake(nn.add_lora(network().freeze()).train()) == (False, False, True)
    model = nn.add_lora(network().valid(), "first")
    assert awake(model) == (False, False, False) and not model.first.lora_A.tracked
    assert awake(model.train()) == (True, False, True)
    tracked = [path for path, x in model.train().parameters().items() if x.tracked]
    assert tracked == ["first.lora_A", "first.lora_B"]


def test_the_adapters_dropout_spares_the_base_layer_and_inference():
    layer, x = tuned(nn.LoRA(nn.Linear(5, 7), dropout=1)), singe.random.normal((4, 5))
    np.testing.assert_array_equal(layer(x), layer.base(x))
    np.testing.assert_allclose(layer.valid()(x), nn.merge_lora(layer)(x), atol=1e-5)


def test_a_merged_model_loads_into_the_original_and_stays_frozen():
    base, x = network().valid(), singe.random.normal((4, 5))
    model = tuned(nn.add_lora(base, "first", "last", alpha=2).unfreeze("last.base.bias"))
    merged = nn.merge_lora(model)
    assert list(merged.tensors()) == list(base.tensors())
    assert merged.param_ids() == base.param_ids() and type(merged.first) is nn.Linear
    loaded = singe.loads(singe.dumps(merged), like=network().valid())
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-5)
    assert not merged.training and trainable(merged) == ["last.bias"]
    thawed = merged.unfreeze().train()
    assert all(part.training for part in thawed.modules().values())
    assert all(param.tracked for param in thawed.parameters().values())


@pytest.mark.parametrize("training", [True, False])
def test_a_tied_embedding_is_neither_changed_nor_quietly_untied(training):
    base, ids = TiedHead().train(training), singe.arange(6)
    model = tuned(nn.add_lora(base, "head"))
    assert model.head.base.weight is model.embed.weight
    with pytest.raises(singe.SingeError, match=r"head is tied to embed\.weight.*untie=True"):
        nn.merge_lora(model)
    merged = nn.merge_lora(model, untie=True)
    np.testing.assert_array_equal(merged.embed.weight, base.embed.weight)
    np.testing.assert_allclose(merged(ids), model(ids), atol=1e-4)
    assert merged.head.weight.id != merged.embed.weight.id


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("patterns", [("1",), ("0", "1")])
def test_a_layer_at_two_paths_gets_one_adapter(patterns, training):
    layer, x = nn.Linear(3, 3), singe.random.normal((4, 3))
    model = nn.add_lora(nn.Sequential(layer, layer).train(training), *patterns)
    assert list(model.parameters()) == ["0.base.weight", "0.base.bias", "0.lora_A", "0.lora_B"]
    model = singe.jit(lambda m: m)(trained(model.train(), x)).train(training)
    merged = nn.merge_lora(model)
    assert list(merged.parameters()) == ["0.weight", "0.bias"]
    np.testing.assert_allclose(merged(x), model(x), atol=1e-5)


def test_code_that_reads_the_weight_sees_and_trains_the_adapter():
    layer, x = tuned(nn.LoRA(nn.Linear(5, 7))), singe.random.normal((4, 5))
    called, read = layer(x), nn.linear(x, layer.weight, layer.bias)
    np.testing.assert_allclose(read, called, atol=1e-5)
    grads = (y.sum().backward()[layer.lora_A] for y in (read, called))
    np.testing.assert_allclose(*grads, atol=1e-4)


def test_attention_uses_the_adapter_of_its_output_without_merging_it(monkeypatch):
    base, x = nn.TransformerEncoderLayer(8, 2, 16).valid(), singe.random.normal((2, 3, 8))
    model = tuned(nn.add_lora(base, "self_attn"))
    expected = nn.merge_lora(model)(x)
    monkeypatch.delattr(nn.LoRA, "weight")
    y, _ = model(x, cache=model.new_cache(2, 3))
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert abs(y - base(x)).max() > 0.1


def test_a_second_call_adds_to_the_adapters():
    model = nn.add_lora(nn.add_lora(network(), "first", rank=2), "last", rank=3)
    assert trainable(model) == ["first.lora_A", "first.lora_B", "last.lora_A", "last.lora_B"]
    assert (model.first.rank, model.last.rank) == (2, 3)


@pytest.mark.parametrize("thawed", ["last", "norm"])
def test_a_second_call_keeps_what_was_trained_in_the_state(tmp_path, thawed):
    base, x, path = network(), singe.random.normal((8, 5)), tmp_path / "adapters.safetensors"
    first = nn.add_lora(base, "first").unfreeze(thawed)
    model = trained(nn.add_lora(trained(first, x), "last"), x).valid()
    singe.save(nn.lora_state(model), path)
    fresh = nn.add_lora(first, "last").valid()
    fresh = fresh.replace(singe.load(path, like=nn.lora_state(fresh)))
    np.testing.assert_array_equal(fresh(x), model(x))


@pytest.mark.parametrize("thawed", ["last", "norm"])
def test_a_small_file_carries_the_tuning_to_a_fresh_base(tmp_path, thawed):
    base, x, path = network(), singe.random.normal((8, 5)), tmp_path / "adapters.safetensors"
    model = trained(nn.add_lora(base, "first", rank=2, alpha=5).unfreeze(thawed), x).valid()
    singe.save(nn.lora_state(model), path)
    assert {name.split(".")[0] for name in singe.load(path)} == {"first", thawed}
    assert "first.base.weight" not in singe.load(path)

    fresh = nn.add_lora(base.clone().valid().to("numpy"), "first", rank=2).unfreeze(thawed)
    fresh = fresh.replace(singe.load(path, like=nn.lora_state(fresh)))
    np.testing.assert_allclose(fresh(x.to("numpy")), model(x), atol=1e-5)
    assert trainable(fresh) == trainable(model) and not fresh.first.lora_A.tracked
    with pytest.raises(singe.SingeError, match=r"first\.lora_A: expected shape \(8, 5\)"):
        singe.load(path, like=nn.lora_state(nn.add_lora(base, "first")))


def test_loading_keeps_a_shared_adapter_shared():
    layer = nn.Linear(3, 3)
    fresh = nn.add_lora(nn.Sequential(layer, layer))
    model = tuned(fresh)
    fresh = fresh.replace(singe.loads(singe.dumps(nn.lora_state(model)), like=nn.lora_state(fresh)))
    assert fresh[0].lora_B is fresh[1].lora_B
    np.testing.assert_array_equal(fresh[1].lora_B, model[1].lora_B)


class Gated(nn.Linear):
    def forward(self, input):
        return super().forward(input).tanh()


MISTAKES = {
    "'frist' matches nothing. Did you mean 'first'": lambda: nn.add_lora(network(), "frist"),
    "'norm' matches no Linear layer: norm is of type BatchNorm1d": lambda: nn.add_lora(
        network(), "first", "norm"
    ),
    "name out_proj, q_proj, k_proj, v_proj or in_proj": lambda: nn.add_lora(
        nn.TransformerEncoderLayer(8, 2, 16), "*weight"
    ),
    "holds no Linear layer": lambda: nn.add_lora(nn.ReLU()),
    "a pattern is a string": lambda: nn.add_lora(network(), ["first"]),
    "first has an adapter already": lambda: nn.add_lora(nn.add_lora(network()), "first"),
    "the layer has an adapter already": lambda: nn.add_lora(nn.LoRA(nn.Linear(2, 2))),
    "expected an nn.Linear, got Sequential": lambda: nn.LoRA(network()),
    "Gated has a forward of its own": lambda: nn.add_lora(nn.Sequential(Gated(2, 2))),
    "rank must be": lambda: nn.add_lora(network(), rank=0),
    "alpha must be": lambda: nn.add_lora(network(), alpha=float("nan")),
    "dropout must be": lambda: nn.add_lora(network(), dropout=2),
    "expected a module, got dict": lambda: nn.add_lora({}),
    "merge_lora: this Sequential has no adapters": lambda: nn.merge_lora(network()),
    "lora_state: this Sequential has no adapters": lambda: nn.lora_state(network()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises(singe.SingeError, match=message):
        MISTAKES[message]()


def test_throwing_a_result_away_warns():
    with pytest.warns(SingeWarning, match="add_lora changes nothing in place"):
        nn.add_lora(network())
    with pytest.warns(SingeWarning, match="merge_lora changes nothing in place"):
        nn.merge_lora(nn.add_lora(network()))
