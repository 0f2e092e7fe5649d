import pickle

import numpy as np
import pytest
import torch
from data.helpers import Items, listed

import singe
from singe import data

TEN = list(range(10, 20))


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (data.map([1, 2], str), ["1", "2"]),
        (data.concat([1], [], range(2, 4), []), [1, 2, 3]),
        (data.concat([[1], range(2, 4)]), [1, 2, 3]),
        (data.concat([(1, 2), (3, 4)]), [(1, 2), (3, 4)]),
        (data.subset(TEN, [3, -1, 3]), [13, 19, 13]),
        (data.subset(TEN, range(2)), [10, 11]),
        (data.subset(TEN, slice(None, None, -4)), [19, 15, 11]),
        (data.subset(TEN, np.arange(10) > 7), [18, 19]),
        (data.subset(TEN, singe.tensor([2], singe.uint8)), [12]),
        (data.subset(range(300), np.array([-1], np.int8)), [299]),
        (data.subset([], []), []),
        (data.window(range(4), 3), [[0, 1, 2], [1, 2, 3]]),
        (data.window(range(7), 2, stride=3), [[0, 1], [3, 4]]),
        (data.window(range(2), 5), []),
        (data.window("abcd", 2, stride=2), ["ab", "cd"]),
        (data.sample([], 0), []),
    ],
)
def test_items(dataset, expected):
    assert list(dataset) == list(pickle.loads(pickle.dumps(dataset))) == expected
    assert [dataset[index] for index in range(-len(dataset), 0)] == expected
    with pytest.raises(IndexError, match=f"no item {len(expected)} among"):
        dataset[len(expected)]


def test_building_transforms_reads_nothing():
    unread = Items(10, lambda _: pytest.fail("an item was read"))
    first, _ = data.split(data.concat(unread, data.map(unread, str)), [0.5, 0.5])
    assert len(data.window(data.sample(data.subset(first, range(8)), 6), 2)) == 5


@pytest.mark.parametrize("error", [IndexError, StopIteration])
def test_an_error_in_a_function_does_not_end_iteration_quietly(error):
    def fail(_):
        raise error

    with pytest.raises((IndexError, RuntimeError)):
        list(data.map(range(3), fail))


def test_an_error_names_the_item_beneath_the_transforms():
    source = Items(5, lambda index: 1 / (index - 3))
    dataset = data.map(data.subset(data.concat(range(10), source), [0, 13]), float)
    with pytest.raises(ZeroDivisionError, match=r"item 1 of Mapped \(item 3 of Items\) raised"):
        list(data.DataLoader(dataset))


def test_an_error_names_the_line_of_a_table(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"a": 1}\n\n{"a": null}\n')
    rows = data.subset(data.JSONLines(tmp_path / "rows.jsonl"), [1])
    with pytest.raises(singe.SingeError, match=r"field a of item 0 \(.*rows.jsonl.*3\) is None"):
        list(data.DataLoader(rows))


@pytest.mark.parametrize("convert", [np.array, singe.tensor, list])
def test_windows_of_numbers_are_batched_as_rows(convert):
    windows = data.window(convert([0, 1, 2, 3, 4]), 3, stride=2)
    assert listed(data.DataLoader(windows, 2)) == [[[0, 1, 2], [2, 3, 4]]]


def test_a_window_may_be_changed_in_place():
    windows = data.window(np.arange(3), 2)
    windows[0][:] = 9
    assert windows[1].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("count", "fractions", "sizes"),
    [
        (10, [0.8, 0.2], [8, 2]),
        (100, [0.71, 0.29], [71, 29]),
        (10, [1 / 3] * 3, [4, 3, 3]),
        (10, [0.12, 0.88], [1, 9]),
        (10, [0.1] * 10, [1] * 10),
        (10, np.array([0.7, 0.3], np.float32), [7, 3]),
        (10, [7, 0, 3], [7, 0, 3]),
        (10, [1, 0], [10, 0]),
    ],
)
def test_a_split_holds_each_item_once(count, fractions, sizes):
    parts = data.split(range(count), fractions)
    assert [len(part) for part in parts] == sizes
    assert sorted(item for part in parts for item in part) == list(range(count))


def test_splits_and_samples_depend_on_the_seed_alone():
    def chosen(seed):
        singe.seed(np.random.randint(1000))
        return (
            list(data.split(range(50), [0.5, 0.5], seed=seed)[0]),
            list(data.sample(range(50), 25, seed=seed)),
            list(data.sample(range(50), 25, replace=True, seed=seed)),
        )

    assert chosen(0) == chosen(0)
    assert all(ours != other for ours, other in zip(chosen(0), chosen(1), strict=True))


def test_a_split_warns_of_a_part_that_rounds_to_nothing():
    with pytest.warns(singe.SingeWarning, match=r"3 items split into \[3, 0\]"):
        data.split(range(3), [0.9, 0.1])


def test_a_sample_repeats_items_only_if_asked():
    assert sorted(data.sample(TEN, 10)) == TEN
    assert set(data.sample(TEN, 500, replace=True)) == set(TEN)
    assert sorted(data.sample(TEN, 2, weights=[0] * 8 + [1e308, 1e-10])) == [18, 19]


def test_weights_set_the_chances():
    weights = [1, 0, 3, 4]
    with_repeats = data.sample(range(4), 2000, replace=True, weights=weights)
    firsts = [data.sample(range(4), 2, weights=weights, seed=seed)[0] for seed in range(2000)]
    for drawn in (list(with_repeats), firsts):
        assert 1 not in drawn
        # Four standard deviations.
        np.testing.assert_allclose(np.bincount(drawn) / 2000, np.divide(weights, 8), atol=0.045)


@pytest.mark.parametrize(
    ("items", "value", "multiple_of", "expected", "dtype"),
    [
        ([[1, 2], [3]], 0, 1, [[1, 2], [3, 0]], singe.int64),
        ([[], (1, 2, 3)], -100, 4, [[-100] * 4, [1, 2, 3, -100]], singe.int64),
        ([[1, 2]], 0, 2, [[1, 2]], singe.int64),
        ([[], []], 0, 8, [[], []], singe.int64),
        ([[1], [0.5, 2]], -np.inf, 1, [[1, -np.inf], [0.5, 2]], singe.float32),
        ([[True], []], False, 1, [[True], [False]], singe.bool),
        ([np.ones((1, 2)), []], 0, 1, [[[1, 1]], [[0, 0]]], singe.float32),
        ([np.array([65535], np.uint16)], 0.0, 2, [[65535, 0]], singe.int32),
        ([torch.ones(1, dtype=torch.int8)], 0, 2, [[1, 0]], singe.int8),
        ([singe.ones(1, dtype=singe.float64)], 0, 2, [[1, 0]], singe.float64),
        ([singe.ones(1, dtype=singe.bfloat16)], 0, 2, [[1, 0]], singe.bfloat16),
    ],
)
def test_pad(items, value, multiple_of, expected, dtype):
    padded = data.pad(items, value, multiple_of=multiple_of)
    assert (padded.tolist(), padded.dtype) == (expected, dtype)


def test_padding_to_a_multiple_gives_a_compiled_step_few_shapes():
    total = singe.jit(singe.sum)
    sequences = [[1] * length for length in range(1, 17)]
    loader = data.DataLoader(sequences, 2, batcher=lambda items: data.pad(items, 0, multiple_of=8))
    assert (sum(total(batch).item() for batch in loader), total.compilations) == (136, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: data.map(str, TEN), "dataset comes first"),
        (lambda: data.map(iter(TEN), str), "__len__"),
        (lambda: data.map(TEN, 3), "expected a function"),
        (lambda: data.map(TEN, str)[1:], "index must be an int"),
        (lambda: data.concat(), "at least one"),
        (lambda: data.concat(TEN, 3), "int lacks"),
        (lambda: data.subset(TEN, [10]), "no item 10 among 10"),
        (lambda: data.subset(TEN, [-11]), "no item -11"),
        (lambda: data.subset(TEN, [1.5]), "list of ints"),
        (lambda: data.subset(TEN, 3), "list of ints"),
        (lambda: data.subset(TEN, [[1], [1, 2]]), "list of ints"),
        (lambda: data.subset(TEN, [True]), "10 items, but 1 entries in the mask"),
        (lambda: data.split(TEN, 0.8), r"as \[0.9, 0.1\]"),
        (lambda: data.split(TEN, [0.5, 0.4]), "sum to 0.9"),
        (lambda: data.split(TEN, [80, 20]), "sum to 100.*the 10 items"),
        (lambda: data.split(TEN, [1.5, -0.5]), "not negative"),
        (lambda: data.split(TEN, []), "sum to 0"),
        (lambda: data.sample(TEN, 11), "11 of 10.*replace=True"),
        (lambda: data.sample(TEN, 0.5), "count must be an int"),
        (lambda: data.sample([], 1, replace=True), "1 of 0 items"),
        (lambda: data.sample(TEN, 1, replace=True, weights=[0] * 10), "0 items that have a weight"),
        (lambda: data.sample(TEN, 1, weights=[1]), "1 entries in weights"),
        (lambda: data.sample(TEN, 1, weights=[np.nan] * 10), "finite"),
        (lambda: data.window(TEN, 0), "size must be at least 1"),
        (lambda: data.window(TEN, 2, stride=0), "stride"),
        (lambda: data.pad([], 0), "no sequences"),
        (lambda: data.pad(3, 0), "list of sequences"),
        (lambda: data.pad([1, 2], 0), "item 0 is not a sequence"),
        (lambda: data.pad([[1], "text"], 0), "item 1 is not a sequence"),
        (lambda: data.pad([([1, 2], 0)], 0), "one field at a time"),
        (lambda: data.pad([np.ones((1, 2)), np.ones((1, 3))], 0), r"sequence 1 has \(1, 3\)"),
        (lambda: data.pad([[1]], 0.5), "0.5 does not fit"),
        (lambda: data.pad([[1]], np.nan), "nan does not fit"),
        (lambda: data.pad([np.ones(1, np.uint8)], -100), "-100 does not fit.*uint8"),
        (lambda: data.pad([[1]], None), "expected a number"),
        (lambda: data.pad([[1]], 0, multiple_of=0), "multiple_of"),
    ],
)
def test_a_wrong_argument_is_refused(build, message):
    with pytest.raises(singe.SingeError, match=message):
        build()
