import collections
import dataclasses
import threading
import traceback

import numpy as np
import pytest

import singe
from singe import data


class Items:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def listed(batches):
    return [batch.tolist() for batch in batches]


def workers_alive():
    return [thread for thread in threading.enumerate() if thread.name.startswith("singe-data")]


def test_batches_cover_the_dataset_in_order():
    loader = data.DataLoader(range(7), 3)
    assert (len(loader), listed(loader)) == (3, [[0, 1, 2], [3, 4, 5], [6]])
    loader = data.DataLoader(range(7), 3, drop_last=True)
    assert (len(loader), listed(loader)) == (2, [[0, 1, 2], [3, 4, 5]])
    assert listed(data.DataLoader([], 3, workers=2)) == []


@pytest.mark.parametrize("workers", [2, 3, 5])
def test_a_slow_first_item_does_not_change_the_order(workers):
    last_was_read = threading.Event()

    def make(index):
        if index == 0:
            assert last_was_read.wait(30)
        if index == 6:
            last_was_read.set()
        return index

    assert listed(data.DataLoader(Items(7, make), 3, workers=workers)) == [
        [0, 1, 2],
        [3, 4, 5],
        [6],
    ]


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


@pytest.mark.parametrize(
    "draw",
    [lambda _: data.rng().random(), lambda _: singe.random.uniform(())],
    ids=["data.rng", "singe.random"],
)
def test_draws_are_the_same_at_every_worker_count(draw):
    def values(workers):
        loader = data.DataLoader(Items(8, draw), 2, workers=workers)
        return [x for _ in range(2) for batch in loader for x in batch.tolist()]

    before = singe.random.state()
    assert len(set(values(0))) == 16
    assert values(0) == values(1) == values(4)
    assert singe.random.state() == before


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


class OwnError(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code} {reason}")
        self.code = code


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        IndexError(),
        OwnError(3, "r"),
        FileNotFoundError(2, "gone", "a.png"),
        UnicodeDecodeError("ascii", b"\xff", 0, 1, "bad"),
        singe.SingeError("own"),
        StopIteration(),
        SystemExit(0),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_in_an_item_comes_in_its_turn_with_the_index(workers, error):
    def broken_item(index):
        if index == 5:
            raise error
        return index

    seen = []
    with pytest.raises(singe.SingeError, match="item 5 of Items") as caught:
        seen.extend(data.DataLoader(Items(8, broken_item), 2, workers=workers))
    assert listed(seen) == [[0, 1], [2, 3]]
    assert "broken_item" in "".join(traceback.format_exception(caught.value))
    assert isinstance(caught.value, type(error)) != isinstance(error, StopIteration | SystemExit)
    assert not workers_alive()


def test_an_error_in_a_batcher_names_the_items():
    with pytest.raises(ZeroDivisionError, match="items 0, 1"):
        list(data.DataLoader(range(4), 2, batcher=lambda items: 1 / 0))


def test_stopping_early_leaves_no_worker_and_little_was_read_ahead():
    read = []
    for _ in data.DataLoader(Items(1000, lambda i: read.append(i) or i), 1, workers=2):
        break
    assert len(read) <= 5
    assert not workers_alive()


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
        list("abcde"),
    )
    fast = data.DataLoader(dataset, 3, shuffle=True)
    slow = data.DataLoader(Items(5, dataset.__getitem__), 3, shuffle=True)
    for (*ours, our_text), (*theirs, their_text) in zip(fast, slow, strict=True):
        assert our_text == their_text
        assert [x.dtype for x in ours] == [singe.float32, singe.int32, singe.float64]
        for our, their in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(our.numpy(), their.numpy(), strict=True)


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
