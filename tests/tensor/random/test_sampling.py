import collections

import numpy as np
import pytest

import singe
from singe.backends.numpy.philox import philox


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (0xFFFFFFFF, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_the_published_known_answers(word, expected):
    words = philox([np.array([word], np.uint64)] * 4, [word, word])
    assert [int(w[0]) for w in words] == expected


def draws():
    return [
        singe.random.uniform((3, 67), -1, 3),
        singe.random.uniform((5, 7)).T * 1.5,
        singe.random.uniform(9, dtype=singe.float64),
        singe.random.normal(101, 1, 2),
        singe.random.bernoulli((4, 16), 0.3),
        singe.random.randint((3, 11), -5, 2**40),
        singe.random.permutation(23),
        singe.random.categorical(logits=singe.arange(36.0).reshape(9, 4) / 8),
    ]


def test_one_seed_gives_the_same_bits_everywhere(mode):
    function = mode.wrap(draws)
    singe.seed(-(2**40) - 5)
    results = function() + function()
    singe.set_default_device("numpy")
    singe.seed(-(2**40) - 5)
    for result, expected in zip(results, draws() + draws(), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected.numpy(), strict=True)


def test_the_state_can_be_put_back():
    singe.random.uniform(3)
    state = singe.random.state()
    first = singe.random.uniform(3).tolist()
    assert singe.random.uniform(3).tolist() != first
    singe.random.set_state(state)
    assert singe.random.uniform(3).tolist() == first


def test_distributions_have_their_moments():
    count = 200_000
    uniform, normal = (
        singe.random.uniform(count, 2, 6).numpy(),
        singe.random.normal(count, 1, 3).numpy(),
    )
    assert 2 <= uniform.min() < uniform.max() <= 6
    assert (uniform.mean(), uniform.var()) == pytest.approx((4, 4 / 3), abs=0.02)
    assert (normal.mean(), normal.std()) == pytest.approx((1, 3), abs=0.03)
    assert np.mean(np.abs(normal - 1) < 3) == pytest.approx(0.6827, abs=0.005)
    assert singe.random.bernoulli(count, 0.3).numpy().mean() == pytest.approx(0.3, abs=0.005)
    assert singe.random.uniform(count, dtype=singe.float16).max().item() < 1


def frequencies(x, count):
    return np.bincount(x.numpy().ravel(), minlength=count) / x.size


def test_randint_is_even_within_its_bounds():
    x = singe.random.randint(60_000, -2, 4, dtype=singe.int8)
    assert x.dtype is singe.int8
    assert frequencies(x + 2, 6) == pytest.approx([1 / 6] * 6, abs=0.01)
    assert singe.random.randint(1000, 0, 2**63).numpy().mean() == pytest.approx(2**62, rel=0.1)
    assert (
        singe.random.randint((2, 3), singe.arange(3), singe.arange(1, 4)).tolist()
        == [[0, 1, 2]] * 2
    )


def test_every_permutation_is_as_likely():
    assert sorted(singe.random.permutation(50).tolist()) == list(range(50))
    assert singe.random.permutation(0).shape == (0,)
    counts = collections.Counter(tuple(singe.random.permutation(3).tolist()) for _ in range(600))
    assert list(counts.values()) == pytest.approx([100] * 6, abs=35)


def test_categorical_follows_the_softmax_and_skips_masked_classes():
    logits = singe.tensor([0.2, 0.0, 0.7, 0.1]).log() + 1000
    classes = singe.random.categorical(logits=singe.broadcast_to(logits, (2, 30_000, 4)))
    assert (classes.shape, classes.dtype) == ((2, 30_000), singe.int64)
    assert frequencies(classes, 4) == pytest.approx([0.2, 0, 0.7, 0.1], abs=0.01)
    assert 1 not in classes
