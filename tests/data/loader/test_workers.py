"""What holds for threads and processes alike."""

import errno
import multiprocessing
import sys
import threading
import traceback
from xml.etree.ElementTree import ParseError

import pytest
from data.helpers import Items, listed, workers_alive

import singe
from singe import data
from singe.data.loader import prefetch

FORKS = pytest.mark.skipif(sys.platform != "linux", reason="closures need a fork")
PATIENCE = 60


@pytest.fixture(params=[False, pytest.param(True, marks=FORKS)], ids=["threads", "processes"])
def processes(request):
    yield request.param
    assert not workers_alive()


@pytest.fixture
def shared(processes):
    """Where to get events and semaphores that workers can see."""
    return multiprocessing.get_context("fork") if processes else threading


@pytest.mark.parametrize("workers", range(6))
def test_a_slow_first_item_does_not_change_the_order(workers, processes, shared):
    last_was_read = shared.Event()

    def make(index):
        if index == 0 and workers > 1:
            assert last_was_read.wait(PATIENCE)
        if index == 6:
            last_was_read.set()
        return index

    loader = data.DataLoader(Items(7, make), 3, workers=workers, processes=processes)
    assert listed(loader) == [[0, 1, 2], [3, 4, 5], [6]]


@pytest.mark.parametrize(
    "draw",
    [lambda _: data.rng().random(), lambda _: singe.random.uniform(())],
    ids=["data.rng", "singe.random"],
)
def test_draws_are_the_same_at_every_worker_count(draw, processes):
    def values(workers):
        loader = data.DataLoader(data.map(range(8), draw), 2, workers=workers, processes=processes)
        return [x for _ in range(2) for batch in loader for x in batch.tolist()]

    before = singe.random.state()
    assert len(set(values(0))) == 16
    assert values(0) == values(1) == values(4)
    assert singe.random.state() == before


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_starts_anywhere_without_reading_what_it_skips(workers, processes):
    skipped = set()

    def make(index):
        assert index not in skipped
        return [index, data.rng().integers(2**30)]

    loader = data.DataLoader(Items(7, make), 2, shuffle=True, workers=workers, processes=processes)
    whole = listed(loader.epoch(2))
    for start in range(5):
        skipped.update(index for batch in whole[:start] for index, _ in batch)
        assert listed(loader.epoch(2, start=start)) == whole[start:]


class TwoArguments(ValueError):
    """Pickles, but cannot be unpickled."""

    def __init__(self, code, reason):
        super().__init__(f"{code} {reason}")
        self.code = code


class HoldsALock(KeyError):
    def __init__(self):
        self.lock, self.code = threading.Lock(), 3


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def failing_at_5(error, **options):
    def broken_item(index):
        if index == 5:
            raise error
        return index

    return data.DataLoader(Items(8, broken_item), 2, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("error", "keeps_class"),
    [
        (KeyError("k"), True),
        (IndexError(), True),
        (EOFError(), True),
        (BrokenPipeError(), True),
        (TwoArguments(3, "r"), True),
        (HoldsALock(), True),
        (Unprintable(), True),
        (ParseError("no element"), True),
        (UnicodeDecodeError("ascii", b"\xff", 0, 1, "bad"), True),
        (singe.SingeError("own"), True),
        (ExceptionGroup("several", [ValueError()]), False),
        (StopIteration(), False),
        (GeneratorExit(), False),
        (SystemExit(0), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_error_in_an_item_comes_in_its_turn(workers, processes, error, keeps_class):
    seen = []
    with pytest.raises(singe.SingeError, match="item 5 of Items raised") as caught:
        seen.extend(failing_at_5(error, workers=workers, processes=processes))
    assert listed(seen) == [[0, 1], [2, 3]]
    assert "broken_item" in "".join(traceback.format_exception(caught.value))
    assert "item 5" in "".join(traceback.format_exception_only(caught.value))
    assert isinstance(caught.value, type(error)) == keeps_class
    assert not workers_alive()


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (HoldsALock(), {"code": 3}),
        (OSError(errno.ENOENT, "gone", "a.png"), {"errno": errno.ENOENT, "filename": "a.png"}),
    ],
)
def test_an_error_keeps_its_attributes(processes, error, attributes):
    with pytest.raises(type(error)) as caught:
        list(failing_at_5(error, workers=1, processes=processes))
    assert {name: getattr(caught.value, name) for name in attributes} == attributes


def test_an_error_of_a_local_class_is_caught_by_its_base(processes):
    class Local(LookupError):
        pass

    with pytest.raises(LookupError, match="item 5 of Items raised Local: lost"):
        list(failing_at_5(Local("lost"), workers=1, processes=processes))


def test_an_error_keeps_its_class_through_a_loader_inside_a_dataset(processes):
    inner = failing_at_5(KeyError("k"), workers=1, processes=processes)
    outer = data.DataLoader(Items(1, lambda _: list(inner)), workers=1, processes=processes)
    with pytest.raises(KeyError, match=r"item 0 of Items raised KeyError: item 5"):
        list(outer)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_a_batcher_names_the_items(workers, processes):
    loader = data.DataLoader(
        range(4), 2, batcher=lambda _: 1 / 0, workers=workers, processes=processes
    )
    with pytest.raises(ZeroDivisionError, match="items 0, 1"):
        list(loader)


def test_items_that_cannot_be_stacked_are_named(processes):
    with pytest.raises(ValueError, match=r"item 0 has shape \(1,\), but item 1 has \(2,\)"):
        list(data.DataLoader([[1], [1, 2]], 2, workers=1, processes=processes))


def test_workers_read_two_batches_each_ahead_and_no_more(processes, shared):
    reads = shared.Semaphore(0)
    dataset = Items(1000, lambda index: reads.release() or index)
    for _ in data.DataLoader(dataset, workers=2, processes=processes):
        assert all(reads.acquire(timeout=PATIENCE) for _ in range(5))
        break
    assert not workers_alive()
    assert not reads.acquire(False)


def test_an_error_in_the_consumer_leaves_no_worker(processes):
    with pytest.raises(ZeroDivisionError):
        for batch in data.DataLoader(range(100), workers=2, processes=processes):
            1 / batch.item()
    assert not workers_alive()


def test_two_epochs_can_be_read_side_by_side(processes):
    loader = data.DataLoader(range(9), 2, shuffle=True, workers=2, processes=processes)
    first, second = zip(*zip(loader.epoch(1), loader.epoch(2), strict=True), strict=True)
    assert (listed(first), listed(second)) == (listed(loader), listed(loader))


def test_an_epoch_outlives_the_thread_that_began_it(processes):
    batches = data.DataLoader(range(50), workers=2, processes=processes).epoch(1)
    thread = threading.Thread(target=next, args=(batches,))
    thread.start()
    thread.join()
    assert listed(batches) == [[index] for index in range(1, 50)]


def test_a_stuck_thread_is_left_behind_and_reads_no_further_item(monkeypatch):
    monkeypatch.setattr(prefetch, "_SECONDS_TO_FINISH_AN_ITEM", 0)
    stuck, released, read = threading.Event(), threading.Event(), []

    def make(index):
        read.append(index)
        if index == 3:
            stuck.set()
            released.wait()
        return index

    batches = data.DataLoader(Items(30, make), 3, workers=1).epoch(1)
    next(batches)
    assert stuck.wait(PATIENCE)
    batches.close()
    (thread,) = workers_alive()
    released.set()
    thread.join()
    assert read == [0, 1, 2, 3]
