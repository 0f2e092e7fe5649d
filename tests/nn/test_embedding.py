import numpy as np
import pytest
import torch
from support.twins import assert_close, loaded

import singe
from singe import nn


def lookup(layer, index, upstream):
    y = layer(index)
    return y, y.backward(upstream)[layer.weight]


@pytest.mark.parametrize(
    ("shape", "padding"), [((3, 11), None), ((3, 11), -2), ((), 0), ((0, 4), 1)]
)
def test_embedding_matches_its_twin(shape, padding, mode):
    twin, rng = torch.nn.Embedding(7, 19, padding), np.random.default_rng(0)
    layer = loaded(nn.Embedding(7, 19, padding), twin)
    index = torch.tensor(rng.integers(0, 7, shape, np.int32))
    upstream = torch.tensor(rng.normal(size=(*shape, 19)), dtype=torch.float32)
    expected = twin(index)
    expected.backward(upstream)
    y, grad = mode.run(lookup, layer, singe.tensor(index), singe.tensor(upstream))
    assert_close(y, expected, 0)
    assert_close(grad, twin.weight.grad, 1e-6)


def test_the_gradients_of_a_repeated_index_add_up(mode):
    layer = nn.Embedding.from_pretrained(singe.tensor([[10.0], [20], [30]]), freeze=False)
    upstream = singe.tensor([[1.0], [2], [3], [4]])
    y, grad = mode.run(lookup, layer, singe.tensor([2, 0, 2, 2]), upstream)
    assert y.tolist() == [[30], [10], [30], [30]]
    assert grad.tolist() == [[2], [0], [8]]


def test_half_precision_gradients_add_up_in_float32(mode):
    layer, index = nn.Embedding(1, 1, dtype=singe.float16), singe.zeros(3000, dtype=singe.int64)
    _, grad = mode.run(lookup, layer, index, singe.ones((3000, 1), dtype=singe.float16))
    assert grad.item() == 3000


@pytest.mark.parametrize("index", [3, -1, 2**40])
def test_an_index_out_of_range_raises(index, mode):
    with pytest.raises(IndexError, match=f"index {index} is out of range for 3 rows"):
        mode.run(nn.Embedding(3, 2), singe.tensor([0, index]))


def test_the_padding_row_starts_as_zeros():
    assert (nn.Embedding(3, 2, -1).weight == 0).all(1).tolist() == [False, False, True]


def test_a_pretrained_table_is_frozen_and_kept_whole():
    layer = nn.Embedding.from_pretrained(singe.ones((3, 2), dtype=singe.float16), padding_idx=-1)
    assert (layer.num_embeddings, layer.embedding_dim, layer.padding_idx) == (3, 2, 2)
    assert layer.weight.frozen
    y = layer(singe.tensor([2]))
    assert (y.dtype, y.tracked, y.tolist()) == (singe.float16, False, [[1, 1]])
