import re

import numpy as np
import pytest
import torch
from support.sequences import (
    assert_same_call,
    assert_same_initial_spread,
    assert_same_second_derivatives,
    flags,
    floats,
)

import singe
from singe import nn, optim
from singe.nn.attention import transformer
from singe.nn.attention.positions import RotaryPositions
from singe.nn.attention.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from singe.nn.norms.per_item import LayerNorm

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")

SMALL = {"d_model": 6, "nhead": 2, "dim_feedforward": 11, "dropout": 0.0, "batch_first": True}
OTHER = {"norm_first": True, "activation": "gelu", "bias": False, "layer_norm_eps": 0.1}
SRC, TGT = floats(2, 5, 6), floats(2, 3, 6)

LAYERS = {
    "encoder-layer": (
        lambda nn: nn.TransformerEncoderLayer(**SMALL),
        {"src": SRC, "src_mask": flags(5, 5), "src_key_padding_mask": flags(2, 5)},
    ),
    "encoder": (
        lambda nn: nn.TransformerEncoder(nn.TransformerEncoderLayer(**SMALL, **OTHER), 2),
        {"src": SRC, "mask": flags(5, 5)},
    ),
    "decoder-layer-unbatched": (
        lambda nn: nn.TransformerDecoderLayer(**SMALL, **OTHER),
        {"tgt": TGT[0], "memory": SRC[0], "memory_key_padding_mask": flags(5)},
    ),
    "transformer": (
        lambda nn: nn.Transformer(**SMALL, num_encoder_layers=1, num_decoder_layers=2),
        {
            "src": SRC,
            "tgt": TGT,
            "src_mask": flags(5, 5),
            "tgt_mask": flags(3, 3),
            "memory_mask": flags(3, 5),
            "src_key_padding_mask": flags(2, 5),
            "tgt_key_padding_mask": flags(2, 3),
            "memory_key_padding_mask": flags(2, 5, seed=1),
        },
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_its_twin(name, mode):
    build, arrays = LAYERS[name]
    assert_same_call(mode, build(transformer), build(torch.nn), lambda m, **x: m(**x), arrays)


def test_second_derivatives(mode):
    layers = [nn.TransformerEncoderLayer(**SMALL, **OTHER) for nn in (transformer, torch.nn)]
    # PyTorch's fused attention has no second derivative.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same_second_derivatives(mode, *layers, lambda layer, x: layer(x), SRC)


def test_causal_flags_equal_the_subsequent_mask():
    mask, x = Transformer.generate_square_subsequent_mask(5), singe.tensor(SRC)
    expected = torch.nn.Transformer.generate_square_subsequent_mask(5).numpy()
    np.testing.assert_array_equal(mask.numpy(), expected, strict=True)
    model = Transformer(6, 2, 1, 1, 11).valid()
    for part in ("src", "tgt", "memory"):
        flagged = model(x, -x, **{f"{part}_is_causal": True}).numpy()
        np.testing.assert_array_equal(flagged, model(x, -x, **{f"{part}_mask": mask}).numpy())
        assert not np.allclose(flagged, model(x, -x).numpy())


def decode(mode, advance, model, cache, x):
    """Two tokens at once, then the others one by one."""
    y, cache = advance(model, x[:, :2], cache)
    outputs, step = [y.numpy()], mode.wrap(advance, donate="cache")
    for time in range(2, x.shape[1]):
        y, cache = step(model, x[:, time : time + 1], cache)
        outputs.append(y.numpy())
    assert not mode.compiled or step.compilations == 1
    return np.concatenate(outputs, axis=1)


def distinct_layers(stack):
    return stack.map(lambda _, x: x + singe.random.normal(x.shape, std=0.2)).valid()


def test_a_cached_encoder_with_rotary_positions_equals_the_full_pass(mode):
    layer = TransformerEncoderLayer(6, 3, 11, norm_first=True, rotary=RotaryPositions(2))
    model, x = distinct_layers(TransformerEncoder(layer, 2, LayerNorm(6))), singe.tensor(SRC)
    y = decode(
        mode,
        lambda model, x, cache: model(x, is_causal=True, cache=cache),
        model,
        model.new_cache(2, 7),
        x,
    )
    np.testing.assert_allclose(y, model(x, is_causal=True).numpy(), atol=1e-5)
    plain = model.replace({f"layers.{n}.self_attn.rotary": None for n in range(2)})
    assert not np.allclose(y, plain(x, is_causal=True).numpy(), atol=1e-3)


def test_a_cached_decoder_equals_the_full_pass(mode):
    model = distinct_layers(TransformerDecoder(TransformerDecoderLayer(6, 2, 11), 2))
    x, memory = singe.tensor(SRC), singe.tensor(TGT)
    options = {"tgt_is_causal": True, "memory_key_padding_mask": singe.tensor([[0, 0, 1]] * 2) > 0}
    y = decode(
        mode,
        lambda model, x, cache: model(x, **options, cache=cache),
        model,
        model.new_cache(memory, 7),
        x,
    )
    np.testing.assert_allclose(y, model(x, memory, **options).numpy(), atol=1e-5)


def test_the_layers_of_a_stack_start_equal_and_train_apart():
    layer = TransformerEncoderLayer(6, 2, 11, activation=nn.GELU())
    model = TransformerEncoder(layer, 2)
    assert len({*model.param_ids(), *layer.param_ids()}) == 3 * len(layer.param_ids())
    np.testing.assert_array_equal(*(part.linear1.weight.numpy() for part in model.layers))
    grads = (model(singe.tensor(SRC)) * singe.tensor(SRC)).sum().backward()
    model, _ = optim.SGD(lr=0.1).init(model).step(model, grads)
    assert not np.allclose(*(part.linear1.weight.numpy() for part in model.layers))


@pytest.mark.parametrize("kind", [TransformerEncoderLayer, TransformerDecoderLayer])
def test_dropout_acts_on_every_branch_in_training(kind):
    layer, x = kind(6, 2, 11, dropout=1.0, norm_first=True), singe.tensor(SRC)
    inputs = [x] if kind is TransformerEncoderLayer else [x, x]
    layer = layer.map(lambda _, param: param + 0.1)
    np.testing.assert_array_equal(layer(*inputs).numpy(), SRC)
    assert (layer.valid()(*inputs).numpy() != SRC).all()


def test_a_half_precision_model_with_a_custom_half_saves_and_runs(tmp_path):
    def build():
        encoder = TransformerEncoder(TransformerEncoderLayer(6, 3, 5, dtype=singe.float16), 1)
        return Transformer(6, 2, 1, 1, 11, custom_encoder=encoder, dtype=singe.float16).valid()

    model, x = build(), singe.tensor(SRC, singe.float16)
    singe.save(model, tmp_path / "model.safetensors")
    y = singe.load(tmp_path / "model.safetensors", like=build())(x, x)
    assert (model.encoder.layers[0].self_attn.num_heads, y.dtype) == (3, singe.float16)
    np.testing.assert_array_equal(y.numpy(), model(x, x).numpy())


def test_initial_weights_are_spread_as_in_pytorch():
    torch.manual_seed(0)
    models = [nn.Transformer(128, 2, 2, 1, 200, batch_first=True) for nn in (transformer, torch.nn)]
    assert_same_initial_spread(*models)
    assert not np.allclose(*(part.linear1.weight.numpy() for part in models[0].encoder.layers))


def encoder_layer(**settings):
    return TransformerEncoderLayer(6, 2, 11, **settings)


def decoder_layer(**options):
    return TransformerDecoderLayer(6, 2, 11)(singe.tensor(TGT), **options)


MISTAKES = {
    "Transformer: batch_first=False": lambda: Transformer(batch_first=False),
    "TransformerEncoderLayer: batch_first=False": lambda: encoder_layer(batch_first=False),
    "TransformerDecoderLayer: 4 heads don't divide": lambda: TransformerDecoderLayer(6, 4),
    "activation must be 'relu', 'gelu'": lambda: encoder_layer(activation="swish"),
    "or a built layer": lambda: encoder_layer(activation=nn.GELU),
    "src must be [batch, length, 6]": lambda: encoder_layer()(singe.ones((2, 6, 5))),
    "expected a built layer to repeat": lambda: TransformerEncoder(TransformerEncoderLayer, 2),
    "enable_nested_tensor=True": lambda: TransformerEncoder(encoder_layer(), 2, None, True),
    "one entry for each of its 3 layers": lambda: TransformerEncoder(encoder_layer(), 3)(
        singe.tensor(SRC), cache=encoder_layer().new_cache(2, 7)
    ),
    "give either memory or a cache": decoder_layer,
    "memory must be [batch, length, 6]": lambda: decoder_layer(memory=singe.ones((2, 5, 4))),
    "cache must come from this layer's": lambda: decoder_layer(
        cache=encoder_layer().new_cache(2, 7)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises(singe.SingeError, match=re.escape(message)):
        MISTAKES[message]()
