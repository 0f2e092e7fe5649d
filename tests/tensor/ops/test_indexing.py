"""What the table of ops leaves out: random mixtures of indices, bad ones, and their cost."""

import numpy as np
import pytest

import singe
from singe.backends import devices
from singe.core.ops import Op


def random_item(rng):
    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-4, 5))

    choices = [
        None,
        Ellipsis,
        int(rng.integers(-3, 3)),
        slice(bound(), bound(), int(rng.choice([1, 1, 2, -1]))),
        slice(None),
        rng.integers(-3, 3, [(), (2,), (2, 1), (1,)][rng.integers(4)]),
        rng.random([(), (3,), (3, 3)][rng.integers(3)]) < 0.6,
    ]
    return choices[rng.integers(len(choices))]


def test_random_indices_act_as_in_numpy():
    rng = np.random.default_rng(0)
    array = np.arange(81).reshape(3, 3, 3, 3)
    x = singe.tensor(array)
    for _ in range(1500):
        index = tuple(random_item(rng) for _ in range(rng.integers(5)))
        ours = tuple(
            singe.tensor(item) if isinstance(item, np.ndarray) and rng.random() < 0.5 else item
            for item in index
        )
        try:
            expected = np.asarray(array[index])
        except IndexError:
            with pytest.raises(IndexError):
                x[ours]
            continue
        np.testing.assert_array_equal(x[ours].numpy(), expected, str(index), strict=True)
        values = rng.integers(100, size=expected.shape[rng.integers(expected.ndim + 1) :])
        assigned, added = array.copy(), array.copy()
        assigned[index] = values
        np.add.at(added, index, np.broadcast_to(values, expected.shape).copy())
        places, values = x.at[ours], singe.tensor(values)
        np.testing.assert_array_equal(places.set(values).numpy(), assigned, str(index))
        np.testing.assert_array_equal(places.add(values).numpy(), added, str(index))


READERS = {
    "getitem": lambda x, i: x[:, i],
    "pairs": lambda x, i: x[[0, 1], i],
    "set": lambda x, i: x.at[:, i].set(1),
    "add": lambda x, i: x.at[:, i].add(1),
    "take": lambda x, i: singe.take(x, i, axis=1),
    "take_along_axis": lambda x, i: singe.take_along_axis(x, i[None]),
    "gather": lambda x, i: singe.gather(x, 1, i[None]),
    "scatter_add": lambda x, i: singe.scatter_add(x, 1, i[None], 1),
}


@pytest.mark.parametrize("name", READERS)
def test_an_index_out_of_range_raises(name, mode):
    function, x = mode.wrap(READERS[name]), singe.arange(6.0).reshape(2, 3)
    for bad in (3, -4, 2**62):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for axis 1 of size 3"):
            function(x, singe.tensor([0, bad]))
    wrapped, plain = (function(x, singe.tensor(index)) for index in ([-3, -1], [0, 2]))
    assert wrapped.tolist() == plain.tolist()
    with pytest.raises(IndexError, match="axis 1 of size 0"):
        function(x[:, :0], singe.tensor([0, 0]))


def test_an_int_tensor_stands_for_an_int():
    two = singe.tensor(2)
    assert ("abc"[two], list(range(two)), singe.arange(5)[:two].tolist()) == ("c", [0, 1], [0, 1])
    assert (singe.zeros((two, 1)).shape, singe.zeros(two).shape) == ((2, 1), (2,))
    assert (2 in singe.arange(3), 3 in singe.arange(3)) == (True, False)


@pytest.fixture
def primitives(monkeypatch):
    """The primitives that the numpy device runs."""
    singe.set_default_device("numpy")
    backend, ops = devices.backend_of("numpy"), []
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda op, *rest: ops.append(op) or run(op, *rest))
    return ops


@pytest.mark.parametrize("cut", [singe.unstack, list, lambda x: singe.split(x, 8)])
def test_the_gradient_of_pieces_is_one_concat(cut, primitives):
    x = singe.ones((8, 2)).require_grad()
    loss = sum(piece.sum() for piece in cut(x)[2:])
    assert loss.backward()[x].sum(axis=1).tolist() == [0, 0, 2, 2, 2, 2, 2, 2]
    assert (primitives.count(Op.CONCAT), primitives.count(Op.PLACE)) == (1, 0)


def test_setting_a_slice_is_one_copy(primitives):
    cache, row = singe.zeros((2, 8, 3)), singe.ones((2, 3))
    primitives.clear()
    assert cache.at[:, 5].set(row).shape == cache.shape
    assert [op for op in primitives if op not in (Op.SLICE, Op.RESHAPE)] == [Op.CONCAT]
