import datetime
import decimal
import json
import math

import numpy as np
import pytest

from singe.tabular import Encoding, encoding

NAN = math.nan
NOON = datetime.datetime(1970, 1, 9, 12)


def encoded(cells, later=None, **options):
    found = Encoding.fit({"x": cells}, **options)
    found = Encoding.from_dict(json.loads(json.dumps(found.to_dict())))
    numbers, codes = found.encode({"x": cells if later is None else later}).matrices(slice(None))
    return found.columns[0].kind, numbers, codes


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, 2.5, None, True], [1, 2.5, NAN, 1]),
        ([np.float32(2), decimal.Decimal("0.5"), NAN, ""], [2, 0.5, NAN, NAN]),
        ([10**9 + 1, 2**60, -math.inf], [10**9 + 1, 2**60, -math.inf]),
        (np.array([True, False]), [1, 0]),
        (np.array([2, "NaT"], "timedelta64[m]"), [120, NAN]),
        ([datetime.timedelta(minutes=2), None], [120, NAN]),
    ],
)
def test_numbers(cells, expected):
    kind, numbers, codes = encoded(cells)
    assert kind == "number" and not codes.size
    np.testing.assert_array_equal(numbers[:, 0], expected)


@pytest.mark.parametrize(
    "cells",
    [
        [NOON, None],
        ["1970-01-09 12:00", ""],
        ["1970-01-09T14:00+02:00", NAN],
        [np.datetime64(NOON), np.datetime64("NaT", "s")],
        np.array([NOON, "NaT"], "datetime64[ns]"),
    ],
)
def test_a_time_gives_its_place_in_the_day_the_week_and_the_year(cells):
    kind, numbers, _ = encoded(cells)
    assert kind == "time"
    np.testing.assert_array_equal(numbers / 86_400, [[8.5, 0.5, 1.5, 8.5], [NAN] * 4])


def test_rare_and_new_categories_share_a_code_and_missing_ones_have_their_own():
    cells = ["b", "a", "b", "a", "rare", None, NAN]
    kind, numbers, codes = encoded(cells, ["a", "b", "rare", "new", "", None])
    assert kind == "category" and not numbers.size
    assert codes[:, 0].tolist() == [2, 3, 0, 0, 1, 1]


def test_a_category_keeps_its_code_when_its_ints_become_floats_or_text():
    for later in (np.array([7.0, NAN, 3.0]), ["7", None, 3]):
        _, _, codes = encoded(np.array([3, 7, 3, 7]), later, categorical=["x"])
        assert codes[:, 0].tolist() == [2, 0, 1]


def test_long_ids_stay_apart():
    assert encoded([2**60, 2**60 + 1] * 2, categorical=["x"])[2][:, 0].tolist() == [1, 2, 1, 2]


def test_numbers_among_text_are_read_as_both():
    kind, numbers, codes = encoded(["1.5", 2, "3", "?", "?"])
    assert kind == "mixed" and codes[:, 0].tolist() == [0, 0, 0, 1, 1]
    np.testing.assert_array_equal(numbers[:, 0], [1.5, 2, 3, NAN, NAN])


def test_cells_that_cannot_be_hashed_are_categories():
    assert encoded([[1], [1], {"a": 1}, None])[2][:, 0].tolist() == [1, 1, 0, 0]


def test_an_empty_column_takes_anything_later():
    assert np.isnan(encoded([None, NAN], ["text", 3])[1]).all()


def test_the_rarest_categories_go_first_at_the_limit(monkeypatch):
    monkeypatch.setattr(encoding, "_MOST_CATEGORIES", 2)
    found = Encoding.fit({"x": list("aaaabbccc"), "y": list("ddeeffggh")})
    assert [column.categories for column in found.columns] == [("a", "c"), ()]


def test_columns_are_found_by_name_and_share_no_code():
    found = Encoding.fit({"x": ["a", "a"], "y": ["a", "a"]})
    _, codes = found.encode({"z": [1], "y": ["new"], "x": ["a"]}).matrices(slice(None))
    assert codes.tolist() == [[1, 2]] and found.codes == 4
    with pytest.raises(ValueError, match="lacks the column 'y'"):
        found.encode({"x": ["a"]})


@pytest.mark.parametrize("cells", [[1.5, 2], [NOON, NOON]])
def test_text_among_numbers_or_times_is_refused(cells):
    with pytest.raises(ValueError, match=r"column 'x' held \w+ in training, but now holds 'n/a'"):
        encoded(cells, [None, "n/a"])
