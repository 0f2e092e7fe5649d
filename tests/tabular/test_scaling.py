import numpy as np
import pytest

import singe
from singe.tabular.scaling import Scaler


def scaled(column, later=None, bins=4):
    scaler = Scaler(1, bins).fitted([np.array(column)], np.random.default_rng(0))
    numbers = np.array(column if later is None else later, np.float64)[:, None]
    return [x.numpy()[:, 0] for x in scaler(singe.tensor(numbers, singe.float64))]


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (2**-10, 1e9), (1e-200, 0), (1e200, 0)])
def test_units_and_offsets_change_nothing(unit, offset):
    values, ranks = scaled(np.array([0, 1, 2, 3, 10]) * unit + offset)
    z = np.array([-1, -0.5, 0, 0.5, 4])
    np.testing.assert_allclose(values, z / np.sqrt(1 + z**2 / 9), atol=1e-12)
    np.testing.assert_allclose(ranks, [0, 0.25, 0.5, 0.75, 1], atol=1e-12)


def test_missing_and_infinite_values():
    values, ranks = scaled([0, 1, 2, np.inf, np.nan], [np.nan, np.inf, -1e308, 0.5])
    np.testing.assert_allclose(values[:3], [np.nan, 3, -3])
    assert ranks.tolist() == [0.5, 1, 0, 0.25]


@pytest.mark.parametrize("column", [[5, 5, 5], [np.nan, np.inf]])
def test_a_column_that_never_varied_has_no_effect(column):
    assert not np.any(scaled(column, [-np.inf, 0, 5, 7]))


def test_a_frequent_value_leaves_the_bins_to_the_others():
    _, ranks = scaled(np.r_[np.zeros(9_000), 1:1_001], [250, 500, 750], bins=32)
    np.testing.assert_allclose(ranks, [0.25, 0.5, 0.75], atol=0.05)
