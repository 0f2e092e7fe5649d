import math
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
from singe.nn.attention.cache import KeyValueCache
from singe.nn.attention.dot_product import scaled_dot_product_attention as attention
from singe.nn.attention.multihead import MultiheadAttention
from singe.nn.attention.positions import RotaryPositions

torch_attention = torch.nn.functional.scaled_dot_product_attention


def operands(query, key, value, **masks):
    values = floats(*query, seed=1), floats(*key, seed=2), floats(*value, seed=3)
    return dict(zip(("query", "key", "value"), values, strict=True), **masks)


def hiding(mask):
    return np.where(mask, np.float32(-np.inf), floats(*mask.shape))


HEADS = (2, 3, 5, 7), (2, 3, 6, 7), (2, 3, 6, 9)
FUNCTION = {
    "plain": (operands((5, 7), (6, 7), (6, 9)), {"scale": 0.3}),
    "bool-mask": (operands(*HEADS, attn_mask=~flags(2, 1, 5, 6)), {}),
    "float-mask": (operands(*HEADS, attn_mask=hiding(flags(5, 6))), {}),
    "causal-broadcast": (operands((2, 3, 5, 7), (3, 5, 7), (1, 5, 2)), {"is_causal": True}),
    "grouped": (
        operands((2, 6, 5, 7), (2, 2, 3, 7), (2, 3, 3, 9), attn_mask=~flags(6, 5, 3)),
        {"enable_gqa": True},
    ),
}


@pytest.mark.parametrize("name", FUNCTION)
def test_function_matches_pytorch(name, mode):
    arrays, options = FUNCTION[name]
    assert_same_call(mode, attention, torch_attention, lambda f, **x: f(**x, **options), arrays)


@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (5, 3)])
def test_lower_right_lines_up_the_ends_and_joins_a_mask(queries, keys, mode):
    def explicit(f, attn_mask, **x):
        return f(**x, attn_mask=attn_mask & torch.ones(queries, keys).tril(keys - queries).bool())

    arrays = operands((queries, 7), (keys, 7), (keys, 2), attn_mask=~flags(queries, keys))
    assert_same_call(
        mode,
        attention,
        torch_attention,
        lambda f, **x: f(**x, is_causal="lower_right"),
        arrays,
        explicit,
    )


@pytest.mark.parametrize("mask", [[[True] * 2, [False] * 2], [[0.0] * 2, [-math.inf] * 2]])
def test_a_query_that_sees_no_key_gives_zeros(mask, mode):
    def function(inputs, mask):
        inputs = [x.reshape(2, 1).require_grad() for x in inputs]
        y = attention(*inputs, mask)
        grads = y.sum().backward()
        return [result.reshape(2) for result in (y, *(grads[x] for x in inputs))]

    inputs = [singe.tensor(x) for x in ([0.0, 0], [1.0, 3], [2.0, 6])]
    results = mode.run(function, inputs, singe.tensor(mask))
    assert [x.tolist() for x in results] == [[4, 0], [2, 0], [0, 0], [0.5, 0.5]]


@pytest.mark.parametrize("mask", [[True, False, False], [0, -math.inf, -math.inf]])
def test_a_hidden_score_may_be_anything_and_a_visible_nan_shows(mask, mode):
    query, key = singe.tensor([[1.0], [math.nan]]), singe.tensor([[1], [math.nan], [math.inf]])
    y = mode.run(attention, query, key, singe.tensor([[2.0], [3], [4]]), singe.tensor(mask))
    np.testing.assert_array_equal(y.numpy(), [[2], [math.nan]])


def test_no_keys_at_all_give_zeros(mode):
    y = mode.run(attention, ones(2, 3), ones(0, 3), ones(0, 1))
    assert y.tolist() == [[0], [0]]


def test_half_precision_scores_do_not_overflow(mode):
    x, value = singe.full((2, 8), 300, dtype=singe.float16), singe.tensor([[1], [3]], singe.float16)
    y = mode.run(attention, x, x, value)
    assert (y.dtype, y.tolist()) == (singe.float16, [[2], [2]])


def test_dropout_and_scale_may_be_run_time_floats(mode):
    run = mode.wrap(lambda q, v, p, scale: attention(q, v, v, dropout_p=p, scale=scale))
    query, identity = singe.tensor(floats(500, 4)), singe.tensor(np.eye(4))
    for p in (0.0, 0.2):
        weights = run(query, identity, p, 0.0).numpy()
        assert weights.dtype == np.float32
        assert np.mean(weights == 0) == pytest.approx(p, abs=0.03)
        np.testing.assert_allclose(weights[weights != 0], 0.25 / (1 - p), rtol=1e-6)


def twins(*sizes, **settings):
    kinds = MultiheadAttention, torch.nn.MultiheadAttention
    return [kind(*sizes, batch_first=True, **settings) for kind in kinds]


CROSS = (2, 5, 9), (2, 7, 9), (2, 7, 9)
# Settings, inputs and the options of the call.
LAYER = {
    "bool-masks": ({}, operands(*CROSS, key_padding_mask=flags(2, 7), attn_mask=flags(5, 7)), {}),
    "own-widths-float-masks": (
        {"kdim": 4, "vdim": 11, "bias": False},
        operands(
            (2, 5, 9),
            (2, 7, 4),
            (2, 7, 11),
            key_padding_mask=hiding(flags(2, 7)),
            attn_mask=floats(6, 5, 7),
        ),
        {"average_attn_weights": False},
    ),
    "extra-keys": (
        {"add_bias_kv": True, "add_zero_attn": True},
        operands(*CROSS, key_padding_mask=flags(2, 7)),
        {},
    ),
    "unbatched": (
        {"add_zero_attn": True},
        operands((5, 9), (7, 9), (7, 9), key_padding_mask=floats(7), attn_mask=floats(3, 5, 7)),
        {"average_attn_weights": False},
    ),
}


@pytest.mark.parametrize("name", LAYER)
def test_layer_matches_its_twin(name, mode):
    settings, arrays, options = LAYER[name]
    assert_same_call(mode, *twins(9, 3, **settings), lambda m, **x: m(**x, **options), arrays)


def test_causal_self_attention_needs_no_mask(mode):
    later = torch.ones(5, 5).triu(1).bool()
    assert_same_call(
        mode,
        *twins(9, 3),
        lambda layer, x: layer(x, x, x, need_weights=False, is_causal=True),
        {"x": floats(2, 5, 9)},
        lambda twin, x: twin(x, x, x, need_weights=False, attn_mask=later),
    )


def test_second_derivatives(mode):
    def call(layer, x):
        later = np.triu(np.ones((3, 3), bool), 1)
        convert = singe.tensor if isinstance(x, singe.Tensor) else torch.tensor
        return layer(x, x, x, attn_mask=convert(later))[0]

    assert_same_second_derivatives(mode, *twins(4, 2), call, floats(2, 3, 4))


def test_the_layer_drops_weights_only_in_training():
    layer, x = MultiheadAttention(9, 3, dropout=1.0), singe.tensor(floats(2, 5, 9))
    assert not layer(x, x, x)[1].numpy().any()
    np.testing.assert_allclose(layer.valid()(x, x, x)[1].numpy().sum(-1), 1, rtol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"kdim": 20, "vdim": 900, "add_bias_kv": True}])
def test_initial_weights_are_spread_as_in_pytorch(settings):
    torch.manual_seed(0)
    assert_same_initial_spread(*twins(300, 3, **settings))


@pytest.mark.parametrize("rotary", [False, True])
def test_cached_decoding_equals_the_full_pass_and_compiles_once(rotary, mode):
    extra = {"rotary": RotaryPositions(6)} if rotary else {"add_bias_kv": True}
    layer, x = MultiheadAttention(18, 3, **extra).valid(), singe.tensor(floats(2, 7, 18))
    padding = singe.tensor(flags(2, 7))
    expected = layer(x, x, x, padding, is_causal=True)[0].numpy()

    def advance(layer, x, padding, cache):
        y, _, cache = layer(x, x, x, padding, is_causal=True, cache=cache)
        return y, cache

    step = mode.wrap(advance, donate="cache")
    y, cache = advance(layer, x[:, :3], padding, layer.new_cache(2, 7))
    outputs = [y.numpy()]
    for time in range(3, 7):
        y, cache = step(layer, x[:, time : time + 1], padding, cache)
        outputs.append(y.numpy())
    np.testing.assert_allclose(np.concatenate(outputs, 1), expected, atol=1e-5)
    with pytest.raises(IndexError, match="1 more at position 7 don't fit its capacity of 7"):
        step(layer, x[:, :1], padding, cache)
    assert cache.position.item() == 7
    assert not mode.compiled or step.compilations == 1


def test_a_cache_is_a_value_whose_free_room_is_hidden_and_that_passes_gradients_on():
    layer, x = MultiheadAttention(9, 3), singe.tensor(floats(5, 9)).require_grad()
    empty = layer.new_cache(1, 8)
    _, _, cache = layer(x[:2], x[:2], x[:2], cache=empty)
    y, weights, _ = layer(x[2:], x[2:], x[2:], cache=cache)
    expected, _ = layer(x[2:], x, x)
    assert (empty.position.item(), cache.position.item()) == (0, 2)
    assert weights.shape == (3, 8)
    assert not weights.numpy()[:, 5:].any()
    np.testing.assert_allclose(y.numpy(), expected.numpy(), atol=1e-6)
    grads = [singe.grad((result * result).sum(), x).numpy() for result in (y, expected)]
    np.testing.assert_allclose(*grads, atol=1e-6)


def test_a_cache_works_with_the_function():
    q, k, v = (singe.tensor(floats(2, 3, 5, 7, seed=seed)) for seed in range(3))
    cache = KeyValueCache.empty(2, 3, 9, 7).append(k[:, :, :3], v[:, :, :3])
    cache = cache.append(k[:, :, 3:], v[:, :, 3:])
    y = attention(q[:, :, 3:], cache.keys, cache.values, cache.causal_mask(2))
    expected = attention(q, k, v, is_causal=True).numpy()[:, :, 3:]
    np.testing.assert_allclose(y.numpy(), expected, atol=1e-6)
    with pytest.warns(singe.SingeWarning, match="append changes nothing in place"):
        cache.append(k[:, :, :1], v[:, :, :1])


def ones(*shape, dtype=None):
    return singe.ones(shape, dtype=dtype)


def function(q=(2, 4), k=(3, 4), v=(3, 5), **options):
    return attention(ones(*q), ones(*k), ones(*v), **options)


def layer(q=(2, 3, 4), k=(2, 5, 4), v=(2, 5, 4), rotary=None, **options):
    inputs = [shape and ones(*shape) for shape in (q, k, v)]
    return MultiheadAttention(4, 2, rotary=rotary)(*inputs, **options)


def cache(batch=2, capacity=9, **options):
    return KeyValueCache.empty(batch, 2, capacity, 2, **options)


MISTAKES = {
    'Pass is_causal="lower_right"': lambda: function(is_causal=True),
    "is_causal must be False, True or": lambda: function(is_causal="upper_left"),
    "query and key differ in width": lambda: function(k=(3, 5)),
    "key and value differ in length": lambda: function(v=(2, 5)),
    "each must be [..., heads, length, width]": lambda: function(enable_gqa=True),
    "pass enable_gqa=True": lambda: function((4, 2, 4), (2, 3, 4), (2, 3, 5)),
    "must divide the query's 3": lambda: function((3, 2, 4), (2, 3, 4), (2, 3, 5), enable_gqa=True),
    "attn_mask of shape (2, 2, 3) doesn't broadcast": lambda: function(attn_mask=ones(2, 2, 3)),
    "attn_mask must be bool, or floats": lambda: function(attn_mask=ones(3, dtype=singe.int64)),
    "dropout_p must be from 0 to 1": lambda: function(dropout_p=1.5),
    "has no argument mask=": lambda: function(mask=None),
    "Give them one type": lambda: attention(
        ones(2, 2), ones(2, 2), ones(2, 2, dtype=singe.float16)
    ),
    "MultiheadAttention: batch_first=False": lambda: MultiheadAttention(4, 2, batch_first=False),
    "3 heads don't divide embed_dim 4": lambda: MultiheadAttention(4, 3),
    "rotary has head_dim 4, and the heads 2": lambda: layer(rotary=RotaryPositions(4)),
    "rotary is for self-attention": lambda: layer(rotary=RotaryPositions(2)),
    "MultiheadAttention: is_causal=True is ambiguous": lambda: layer(is_causal=True),
    "key must be [batch, length, 4]": lambda: layer(k=(2, 5, 3)),
    "query (1, 3, 4) and key (2, 5, 4) differ in batch": lambda: layer(q=(1, 3, 4)),
    "differ in batch size or length": lambda: layer(v=(2, 6, 4)),
    "key_padding_mask must have shape (2, 5)": lambda: layer(key_padding_mask=ones(5, 2)),
    "attn_mask must have shape (3, 5) or (4, 3, 5)": lambda: layer(attn_mask=ones(2, 3, 5)),
    "None only together, with a cache": lambda: layer(k=None, v=None),
    "is only read": lambda: layer(k=None, v=None, is_causal=True, cache=cache()),
    "cache must be a KeyValueCache": lambda: layer(cache=(cache(),)),
    "the cache has shape (1, 2, 9, 2)": lambda: layer(cache=cache(batch=1)),
    "the cache is float16": lambda: layer(cache=cache(dtype=singe.float16)),
    "5 more at position 0 don't fit": lambda: layer(cache=cache(capacity=4)),
    "values of shape (2, 2, 3, 2) don't": lambda: cache().append(
        ones(2, 2, 1, 2), ones(2, 2, 3, 2)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises(singe.SingeError, match=re.escape(message)):
        MISTAKES[message]()
