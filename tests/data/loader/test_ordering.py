"""Weighted draws and batches by length."""

import pickle

import numpy as np
import pytest
import torch
from data.helpers import Items, listed

import singe
from singe import data

RNG = np.random.default_rng(0)
LENGTHS = {
    "tokens": RNG.integers(1, 200, 1003),
    "skewed": RNG.lognormal(4, 0.8, 1003).astype(int) + 1,
    "seconds": RNG.uniform(1, 20, 1024),
    "close": RNG.uniform(1000, 1050, 1024),
}


def flat(loader, epoch=1):
    return [index for batch in listed(loader.epoch(epoch)) for index in batch]


def indices(count, batch_size, **options):
    return data.DataLoader(range(count), batch_size, **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_items_are_drawn_in_proportion_to_their_weights(shuffle):
    weights = np.tile([0, 1, 2, 5, 0], 800)
    loader = indices(4000, 512, weights=weights, shuffle=shuffle)
    drawn = np.array(flat(loader))
    assert (len(loader), len(drawn)) == (8, 4000)
    counts, expected = np.bincount(drawn % 5, minlength=5), np.array([500, 1000, 2500])
    assert counts[0] == counts[4] == 0
    assert ((counts[1:4] - expected) ** 2 / expected).sum() < 13.8  # chi-squared, p = 0.001
    assert abs(np.corrcoef(drawn, range(4000))[0, 1]) < 0.06


def test_a_draw_depends_on_seed_and_epoch_and_not_on_the_scale_or_class_of_the_weights():
    def draw(weights, epoch=1, seed=0):
        return flat(indices(12, 5, weights=weights, seed=seed), epoch)

    weights = np.arange(12)
    assert len({tuple(draw(weights, *pair)) for pair in [(1, 0), (2, 0), (1, 1)]}) == 3
    alike = [weights.tolist(), weights * 1e307, weights * 1e-310, weights / weights.sum()]
    for same in (*alike, singe.tensor(weights), torch.tensor(weights)):
        assert draw(same) == draw(weights)
    assert set(draw(weights == 7)) == {7}


def test_a_seed_gives_the_same_draws_and_groups_in_every_version():
    assert flat(indices(8, 8, weights=range(8))) == [5, 5, 3, 5, 5, 6, 5, 4]
    assert listed(indices(8, 3, shuffle=True, lengths=[5, 6, 7, 8] * 2)) == [
        [4, 0, 1],
        [5, 6, 2],
        [7, 3],
    ]


def test_loaders_without_weights_or_lengths_draw_as_they_were_released():
    drawn = Items(4, lambda index: [index, int(data.rng().bit_generator.random_raw() % 1000)])
    loader = data.DataLoader(drawn, 3, shuffle=True, seed=5, drop_last=True)
    assert listed(loader.epoch(2)) == [[[2, 591], [3, 286], [0, 477]]]
    assert list(loader._settings()) == ["items", "batch_size", "shuffle", "seed", "drop_last"]


def test_a_loader_pickled_without_them_and_a_subclass_with_their_names_work_as_before():
    class Own(data.DataLoader):
        weights, lengths = [1, 0, 0, 0], [4, 3, 2, 1]

    released = {"dataset": range(4), "batch_size": 4, "shuffle": False, "seed": 0, "batcher": None}
    released |= {"workers": 0, "processes": False, "drop_last": False, "device": None}
    loader = object.__new__(data.DataLoader)
    vars(loader).update(released, _finished_epochs=0)
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(Own(range(4), 4)) == [0, 1, 2, 3]


def test_an_item_that_is_drawn_twice_gets_other_numbers():
    dataset = Items(8, lambda _: data.rng().integers(2**62))
    loader = data.DataLoader(dataset, 3, weights=[0] * 7 + [1])
    assert len({*flat(loader, 1), *flat(loader, 2)}) == 16


def test_the_loader_keeps_copies():
    weights, lengths = np.ones(6), np.arange(6.0)
    loader = indices(6, 2, weights=weights, lengths=lengths)
    before = flat(loader)
    weights[:3], lengths[:] = 0, lengths[::-1]
    assert flat(loader) == before


@pytest.mark.parametrize("kind", LENGTHS)
def test_shuffled_batches_need_little_padding_and_change_with_the_epoch(kind):
    lengths = LENGTHS[kind]

    def padding(batches):
        return sum((lengths[batch].max() - lengths[batch]).sum() for batch in batches)

    loader = indices(len(lengths), 16, shuffle=True, lengths=lengths)
    first, second = listed(loader.epoch(1)), listed(loader.epoch(2))
    assert sorted(flat(loader)) == list(range(len(lengths)))
    assert padding(first) < 2 * padding(listed(indices(len(lengths), 16, lengths=lengths)))
    assert padding(first) < 0.1 * padding(listed(indices(len(lengths), 16, shuffle=True)))
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5
    assert abs(np.corrcoef([lengths[b].mean() for b in first], range(len(first)))[0, 1]) < 0.4


def test_short_items_stay_apart_from_long_ones():
    lengths = np.tile([10, 11, 500, 520], 8)
    loader = indices(32, 8, shuffle=True, lengths=lengths)
    for epoch in range(1, 20):
        assert all(np.ptp(lengths[batch]) <= 20 for batch in listed(loader.epoch(epoch)))


def test_without_shuffle_the_shortest_come_first_in_every_epoch():
    loader = indices(5, 2, lengths=[3, 0, 3, 1, 2])
    assert listed(loader.epoch(1)) == listed(loader.epoch(2)) == [[1, 3], [4, 0], [2]]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("order", ["plain", "shuffled", "weighted"])
@pytest.mark.parametrize("count", [0, 1, 4, 12, 14])
def test_lengths_only_regroup_an_epoch(count, order, drop_last):
    options = {"shuffle": order == "shuffled", "drop_last": drop_last}
    options["weights"] = np.arange(count) % 3 + 1 if order == "weighted" else None
    plain = indices(count, 4, **options)
    grouped = indices(count, 4, lengths=np.arange(count)[::-1], **options)
    assert len(grouped) == len(plain)
    for epoch in (1, 2, 3):
        assert sorted(flat(grouped, epoch)) == sorted(flat(plain, epoch))
        assert [len(b) for b in grouped.epoch(epoch)] == [len(b) for b in plain.epoch(epoch)]


def test_a_batch_may_be_larger_than_any_array():
    assert sorted(flat(indices(3, 2**63 - 1, shuffle=True, lengths=[3, 1, 2]))) == [0, 1, 2]


def test_the_short_batch_is_not_always_the_longest_items():
    loader = indices(10, 3, shuffle=True, lengths=2 ** np.arange(10))
    assert {flat(loader, epoch)[-1] for epoch in range(1, 40)} == {0, 3, 6, 9}


def test_a_weighted_draw_is_grouped_and_in_random_order_without_shuffle():
    lengths = LENGTHS["tokens"]
    batches = listed(indices(1003, 16, weights=lengths % 2, lengths=lengths))
    assert all((lengths[batch] % 2).all() and np.ptp(lengths[batch]) < 20 for batch in batches)
    assert abs(np.corrcoef([lengths[b].mean() for b in batches], range(63))[0, 1]) < 0.4


@pytest.mark.parametrize("role", ["weights", "lengths"])
@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ([1, 2], "3 items, but 2 entries in {}. Give one for each item"),
        ([1, -1, 1], "{} must be finite and not negative, got -1.0 at index 1"),
        ([1, 1, np.nan], "{} must be finite.*nan at index 2"),
        ([np.inf, 1, 1], "{} must be finite"),
        ([[1], [2], [3]], "{} must be a list of numbers"),
        ([1, None, 2], "{} must be a list of numbers"),
        (["1", "2", "3"], "{} must be a list of numbers"),
        ({0: 1, 1: 1, 2: 1}, "{} must be a list of numbers"),
        (len, "{} must be a list of numbers"),
    ],
)
def test_bad_numbers_are_refused(role, numbers, message):
    with pytest.raises(singe.SingeError, match="DataLoader: .*" + message.format(role)):
        indices(3, 2, **{role: numbers})


def test_weights_that_are_all_zero_are_refused():
    with pytest.raises(ValueError, match="weights are all 0"):
        indices(3, 2, weights=[0, 0, 0])


@pytest.mark.parametrize("role", ["weights", "lengths"])
def test_a_dataset_that_has_grown_is_refused(role):
    dataset = [1, 2]
    loader = data.DataLoader(dataset, **{role: [1, 1]})
    dataset.append(3)
    with pytest.raises(ValueError, match=f"3 items, but 2 entries in {role}"):
        list(loader)
