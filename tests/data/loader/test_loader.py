import collections
import dataclasses

import numpy as np
import pytest
import torch
from data.helpers import Items, listed

import singe
from singe import data


def test_batches_cover_the_dataset_in_order():
    loader = data.DataLoader(range(7), 3)
    assert (len(loader), listed(loader)) == (3, [[0, 1, 2], [3, 4, 5], [6]])
    loader = data.DataLoader(range(7), 3, drop_last=True)
    assert (len(loader), listed(loader)) == (2, [[0, 1, 2], [3, 4, 5]])
    assert listed(data.DataLoader([], 3, workers=2)) == []


def test_the_shuffle_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        return listed(data.DataLoader(range(20), 20, shuffle=True, seed=seed).epoch(epoch))[0]

    orders = [order(0, 1), order(0, 2), order(1, 1), order(-1, 1)]
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(each) == list(range(20)) for each in orders)
    assert order(0, 2) == orders[1]


def test_iterating_gives_the_first_unfinished_epoch():
    loader = data.DataLoader(range(20), 5, shuffle=True)
    next(iter(loader))
    assert listed(loader) == listed(loader.epoch(1))
    counted = [batch for _, batch in zip(range(4), loader, strict=False)]
    assert listed(counted) == listed(loader.epoch(2))
    assert listed(loader) == listed(loader.epoch(3))


def test_a_seed_gives_the_same_shuffle_in_every_version():
    assert listed(data.DataLoader(range(8), 8, shuffle=True)) == [[4, 1, 7, 0, 3, 2, 6, 5]]


def test_rng_advances_within_an_item_and_follows_its_index():
    dataset = Items(
        6, lambda index: [index, data.rng().integers(2**30), data.rng().integers(2**30)]
    )
    (plain,) = listed(data.DataLoader(dataset, 6))
    shuffled = [row for batch in listed(data.DataLoader(dataset, 2, shuffle=True)) for row in batch]
    assert sorted(shuffled) == plain
    assert all(first != second for _, first, second in plain)


def test_a_batcher_draws_by_batch_and_its_tensors_go_to_the_device():
    def batches(workers):
        return list(
            data.DataLoader(
                range(4),
                2,
                batcher=lambda items: (singe.tensor(items), data.rng().random()),
                workers=workers,
                device="numpy",
            )
        )

    assert [x.device for x, _ in batches(0)] == ["numpy", "numpy"]
    assert len({draw for workers in (0, 2) for _, draw in batches(workers)}) == 2


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Sample:
    image: np.ndarray
    extra: dict


def test_the_default_batcher_keeps_the_nesting():
    items = [
        Sample(
            np.full((2, 2), i, np.float64), {"ids": [i, 9], "text": f"t{i}", "at": Point(i, 0.5)}
        )
        for i in range(3)
    ]
    (batch,) = data.DataLoader(items, 3)
    assert (batch.image.shape, batch.image.dtype) == ((3, 2, 2), singe.float32)
    assert batch.extra["ids"].tolist() == [[0, 9], [1, 9], [2, 9]]
    assert batch.extra["text"] == ["t0", "t1", "t2"]
    assert (batch.extra["at"].x.dtype, batch.extra["at"].y.dtype) == (singe.int64, singe.float32)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([{"a": 1}, {"a": None}], "field a of item 1 is None"),
        ([([1], 0), ([1, 2], 0)], r"field 0 of item 0 has shape \(1,\).*item 1 has \(2,\)"),
        ([{"a": 1}, {"b": 1}], "item 1 has"),
        ([(1, 2), 3], "item 1 has"),
        ([1, "one"], "item 1 is a str"),
        ([[[1], [2, 3]], [[1], [2, 3]]], "lists in item 0 have different lengths"),
        ([1, 2**70], "item 1 is a int"),
        ([1, 2**63], "item 1 is a int.*does not fit int64"),
        ([1j, 2j], "item 0 is a complex"),
        ([object(), object()], "item 0 is a object"),
    ],
)
def test_items_that_cannot_be_stacked_are_named(items, message):
    with pytest.raises(singe.SingeError, match=message):
        list(data.DataLoader(items, 2))


def test_array_dataset_batches_equal_those_made_item_by_item():
    dataset = data.ArrayDataset(
        np.arange(30.0).reshape(3, 2, 5).T,
        np.arange(5, dtype=">i4"),
        singe.tensor(np.arange(5.0), singe.float64),
        np.arange(65531, 65536, dtype=np.uint16),
        np.array([["a", "b"]] * 5),
        list("abcde"),
    )
    fast = data.DataLoader(dataset, 3, shuffle=True)
    slow = data.DataLoader(Items(5, dataset.__getitem__), 3, shuffle=True)
    for ours, theirs in zip(fast, slow, strict=True):
        assert ours[4:] == theirs[4:]
        ours, theirs = ours[:4], theirs[:4]
        assert [x.dtype for x in ours] == [singe.float32, singe.int32, singe.float64, singe.int32]
        for our, their in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(our.numpy(), their.numpy(), strict=True)


def test_selections_of_an_array_dataset_are_batched_without_reading_items(monkeypatch):
    arrays = data.ArrayDataset(np.arange(40).reshape(20, 2), np.arange(20))
    part, _ = data.split(data.subset(arrays, range(2, 20)), [0.5, 0.5])
    chosen = data.sample(part, 12, replace=True)
    expected = [y for _, y in chosen]

    monkeypatch.setattr(data.ArrayDataset, "__getitem__", lambda *_: pytest.fail("item by item"))
    ((x, y),) = data.DataLoader(chosen, 12)
    assert (y.tolist(), x[:, 0].tolist()) == (expected, [2 * label for label in expected])


def test_signed_and_unsigned_ints_stay_exact():
    assert listed(data.DataLoader([-1, np.uint64(2**62 + 1)], 2)) == [[-1, 2**62 + 1]]


def test_changing_the_arrays_leaves_a_batch_as_it_was():
    array = np.zeros((2, 2), np.float32)
    ((batch,),) = data.DataLoader(data.ArrayDataset(array), 2)
    array += 1
    assert batch.tolist() == [[0, 0], [0, 0]]


def test_pytorch_datasets_work_as_they_are():
    x = torch.arange(12.0).reshape(6, 2).requires_grad_()
    whole = torch.utils.data.TensorDataset(x, torch.arange(6))
    dataset = torch.utils.data.ConcatDataset([torch.utils.data.Subset(whole, [5, 0]), whole])
    x, y = next(iter(data.DataLoader(dataset, 3)))
    assert (x.dtype, x.tolist()) == (singe.float32, [[10, 11], [0, 1], [0, 1]])
    assert (y.dtype, y.tolist()) == (singe.int64, [5, 0, 0])


def test_a_dataset_is_only_ever_given_python_ints():
    dataset = Items(4, lambda index: type(index) is int)
    assert listed(data.DataLoader(data.subset(dataset, np.arange(4)), 4, shuffle=True)) == [
        [True] * 4
    ]


def test_batches_are_on_the_default_device_and_feed_a_step(mode):
    for dataset in (data.ArrayDataset(np.ones((4, 3))), [(np.ones(3),)] * 4):
        ((x,),) = data.DataLoader(dataset, 4, workers=1)
        assert (x.device, mode.run(singe.sum, x).item()) == (mode.device, 12)


def test_a_subclass_may_change_its_items_in_place():
    class Doubled(data.ArrayDataset):
        def __getitem__(self, index):
            (row,) = super().__getitem__(index)
            row *= 2
            return row

    loader = data.DataLoader(Doubled(np.ones((2, 1), np.int64)), 2)
    assert listed(loader) == listed(loader) == [[[2], [2]]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: data.DataLoader(iter([1])), "__len__"),
        (lambda: data.DataLoader([1], 0), "batch_size"),
        (lambda: data.DataLoader([1], workers=-1), "workers"),
        (lambda: data.DataLoader([1], processes="yes"), "processes must be True or False"),
        (lambda: data.DataLoader(data.MNIST), "__len__"),
        (lambda: data.DataLoader([1]).epoch(1, start=2), "start is 2, but an epoch has 1"),
        (lambda: data.DataLoader([1]).epoch(1, start=-1), "start must be at least 0"),
        (lambda: data.ArrayDataset([1, "one"]), "only numbers or only strings"),
        (lambda: data.ArrayDataset(np.zeros(2, "datetime64[D]")), "only numbers"),
        (lambda: data.DataLoader([1], device="tpu"), "tpu"),
        (lambda: data.DataLoader([1]).epoch(0), "at least 1"),
        (lambda: data.ArrayDataset(), "at least one"),
        (lambda: data.ArrayDataset([1, 2], [1]), r"\[2, 1\]"),
        (lambda: data.ArrayDataset([1, None]), "only numbers"),
        (lambda: data.ArrayDataset([1])[1], "no item 1"),
    ],
)
def test_a_wrong_argument_is_refused(build, message):
    with pytest.raises(singe.SingeError, match=message):
        build()
