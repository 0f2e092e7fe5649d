import numpy as np
import pandas as pd
import pytest

import singe
from singe.sklearn import MLPClassifier, MLPRegressor

TINY = {"hidden_layer_sizes": (8,), "n_estimators": 2, "max_iter": 2, "random_state": 0}
A, K = np.random.default_rng(0).standard_normal(60), np.arange(60) % 3
X, Y = np.c_[A, K], A + K


@pytest.fixture(autouse=True)
def _without_compiling(monkeypatch):
    monkeypatch.setattr("singe.backends.devices._default", None)
    monkeypatch.setenv("SINGE_DEVICE", "numpy")


@pytest.mark.parametrize("scale", [1e-170, 1e-30, 1e30, 1e160])
def test_the_rmse_is_in_the_targets_units(scale):
    def rmse(y):
        return MLPRegressor(**TINY).fit(X, y).history_[-1]["valid/rmse"]

    assert rmse(Y * scale) / scale == pytest.approx(rmse(Y), rel=1e-4)


def test_the_rmse_of_several_targets_weighs_each_by_its_spread():
    y = np.c_[Y, 1000 * A]
    settings = {"n_estimators": 1, "early_stopping": False, "dropout": 0}
    model = MLPRegressor(**TINY | settings, learning_rate_init=1e-12).fit(X, y)
    expected = np.sqrt(np.mean((model.predict(X) - y) ** 2))
    assert model.history_[-1]["train/rmse"] == pytest.approx(expected, rel=1e-4)


def test_columns_that_numbers_name_are_found_by_name():
    frame = pd.DataFrame(X, columns=[10, 20])
    model = MLPRegressor(**TINY).fit(frame, Y)
    np.testing.assert_array_equal(model.predict(frame[[20, 10]]), model.predict(X))
    with pytest.raises(singe.SingeError, match="lacks the column 20"):
        model.predict(frame.rename(columns={20: 30}))
    with pytest.raises(singe.SingeError, match="write '20'"):
        MLPRegressor(categorical_features=[20]).fit(frame, Y)


def test_after_a_fit_on_an_array_columns_are_taken_in_order():
    frame = pd.DataFrame(X)[[1, 0]]
    model = MLPRegressor(**TINY).fit(frame.to_numpy(), Y)
    np.testing.assert_array_equal(model.predict(frame), model.predict(frame.to_numpy()))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (K + 2**60, "Int64"),
        (K + 2**60, "category"),
        (K / 10 + 0.1, "float32"),
        (K.astype("m8[s]"), "m8[ms]"),
        (K.astype("m8[s]"), "object"),
    ],
)
def test_a_category_is_known_in_another_type_and_beside_a_blank(values, dtype):
    frame = pd.DataFrame({"a": A, "k": values}).round({"k": 1} if dtype == "float32" else {})
    model = MLPRegressor(**TINY, categorical_features=["k"]).fit(frame, Y)
    other = frame.astype({"k": dtype})
    other.loc[0, "k"] = None
    np.testing.assert_array_equal(model.predict(other)[1:], model.predict(frame)[1:])


@pytest.mark.parametrize("y", [pd.array(K, "Int64"), pd.Series(K, dtype=object), K.tolist()])
def test_whole_labels_stay_whole(y):
    assert MLPClassifier(**TINY).fit(X, y).predict(X).dtype == np.int64


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", np.nan] * 30, "missing label"),
        (["a", None] * 30, "missing label"),
        (pd.Series(["a", None] * 30, dtype="string"), "missing label"),
        (pd.Categorical(["a", None] * 30), "missing label"),
        (["a", 1] * 30, "both text and other labels"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(singe.SingeError, match=message):
        MLPClassifier(**TINY).fit(X, y)
