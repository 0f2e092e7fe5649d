import concurrent.futures
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, inspection, metrics, model_selection, pipeline, preprocessing
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

import singe
from singe.sklearn import MLPClassifier, MLPRegressor
from singe.tabular import training
from singe.transforms.jit.function import Compiled

SMALL = {
    "hidden_layer_sizes": (32,),
    "n_estimators": 2,
    "batch_size": 32,
    "max_iter": 20,
    "learning_rate_init": 0.02,
    "random_state": 0,
}


def messy(rows=600, seed=0):
    """A raw table, and a target that depends on each of its first five columns."""
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((2, rows))
    town, is_blank = rng.integers(4, size=rows), rng.random(rows) < 0.3
    hours = rng.integers(24 * 900, size=rows)
    frame = pd.DataFrame(
        {
            "offset": 1e9 + a / 1000,
            "skewed": np.exp(3 * b),
            "town": np.array(["Ulm", "Aue", "Hof", None])[town],
            "blanks": pd.array(np.where(is_blank, None, rng.integers(3, size=rows)), "Int64"),
            "time": pd.to_datetime(hours, unit="h", utc=True),
            "flag": pd.array(rng.choice([True, False, None], rows), "boolean"),
            "grade": pd.Categorical(rng.integers(3, size=rows)),
            "id": [f"row {seed} {n}" for n in range(rows)],
            "constant": 7,
            "infinite": rng.choice([-np.inf, 0, np.inf], rows),
        }
    )
    return frame, a + b + np.array([2, -1, 0, 1])[town] + 2 * is_blank + 2 * (hours % 24 < 12)


@pytest.fixture(scope="module")
def regressor():
    return MLPRegressor(**SMALL).fit(*messy())


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_scikit_learns_checks(kind):
    plain = {"embedding_size": 0, "n_estimators": 1, "dropout": 0, "hidden_layer_sizes": ()}
    excused = {"check_sample_weight_equivalence_on_dense_data": "the batches differ"}
    estimator = kind(**SMALL | plain | {"learning_rate_init": 0.1, "batch_size": 16})
    check_estimator(estimator, expected_failed_checks=excused, on_skip=None)


def test_a_raw_table_is_learned(regressor):
    assert regressor.score(*messy(seed=1)) > 0.9
    kinds = [column.kind for column in regressor._predictor.encoding.columns]
    assert kinds[2:8] == ["category", "number", "time", "number", "category", "category"]


def test_the_defaults_beat_boosted_trees_on_a_smooth_function():
    x, y = datasets.make_friedman1(1_500, noise=1, random_state=0)
    ours, trees = (
        metrics.root_mean_squared_error(
            y[500:], kind(random_state=0).fit(x[:500], y[:500]).predict(x[500:])
        )
        for kind in (MLPRegressor, HistGradientBoostingRegressor)
    )
    assert ours < 0.9 * trees


def test_a_rows_prediction_depends_on_nothing_but_its_own_cells(regressor):
    x, _ = messy(300, seed=1)
    expected = regressor.predict(x)
    for rows in ([299], [5, 200, 131], range(299, -1, -1)):
        np.testing.assert_array_equal(regressor.predict(x.iloc[list(rows)]), expected[list(rows)])
    np.testing.assert_array_equal(regressor.predict(x.iloc[:, ::-1].assign(more=1)), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(x), expected)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        np.testing.assert_array_equal(regressor.predict(x.to_numpy().tolist()), expected)


def test_values_that_training_never_met(regressor):
    x, y = messy()
    usual = x.assign(skewed=x["skewed"].quantile(0.5, interpolation="lower"))
    np.testing.assert_array_equal(
        regressor.predict(x.assign(skewed=None)), regressor.predict(usual)
    )
    strange = regressor.predict(x.assign(town="Rom", offset=-1e308, grade=9, time=pd.NaT))
    assert (y.min() <= strange).all() and (strange <= y.max()).all()


def test_columns_that_cannot_be_matched_are_refused(regressor):
    x, _ = messy(5)
    with pytest.raises(ValueError, match=r"now missing:\n- town"):
        regressor.predict(x.drop(columns="town"))
    with pytest.raises(ValueError, match="several columns called 'town'"):
        regressor.predict(x.rename(columns={"id": "town"}))
    with pytest.raises(ValueError, match=r"'skewed' held numbers.*'high'"):
        regressor.predict(x.assign(skewed="high"))


def test_a_fit_repeats_on_any_thread_and_leaves_no_trace(regressor, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    x, y = messy()
    before = singe.random.state(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    again = MLPRegressor(**SMALL).fit(x, y)
    other = MLPRegressor(**SMALL | {"random_state": 1}).fit(x, y)
    assert (
        singe.random.state(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    ) == before
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        threaded = list(pool.map(lambda _: MLPRegressor(**SMALL).fit(x, y), range(2)))
    for model in (again, *threaded):
        np.testing.assert_array_equal(model.predict(x), regressor.predict(x))
    assert not np.array_equal(other.predict(x), regressor.predict(x))
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_a_rank_of_a_launcher_fits_on_its_own(regressor, monkeypatch):
    monkeypatch.setattr("singe.train.distributed.group.launchers._group", None)
    monkeypatch.setenv("PMI_SIZE", "unreadable")  # which a Learner that joined would refuse
    assert MLPRegressor(**SMALL).fit(*messy()).loss_curve_ == regressor.loss_curve_


def test_folds_and_rates_share_their_programs(monkeypatch):
    x, y = messy()
    MLPRegressor(**SMALL).fit(x, y).predict(x)
    compiled = []
    monkeypatch.setattr(Compiled, "_count", lambda self, *_: compiled.append(self))
    for rows, rate in [(599, 0.02), (450, 0.01), (530, 0.03)]:
        x, y = messy(rows, seed=rows)
        x = x.assign(skewed=x["skewed"].round(), town=[f"t{n % (rows // 20)}" for n in range(rows)])
        MLPRegressor(**SMALL | {"learning_rate_init": rate}).fit(x, y).predict(x[: rows // 7])
    assert not compiled
    singe.jit(singe.exp)(singe.ones(1))
    assert len(compiled) == 1


def test_shared_programs_keep_no_earlier_rate_or_schedule():
    x, y = messy(100)

    def predicted(**settings):
        return MLPRegressor(**SMALL | settings).fit(x, y).predict(x)

    predicted(learning_rate_init=0.1, max_iter=2)
    shared = predicted(max_iter=3)
    training._programs.cache_clear()
    np.testing.assert_array_equal(shared, predicted(max_iter=3))


def test_early_stopping_keeps_the_best_epoch():
    x, _ = messy()
    noise = np.random.default_rng(5).standard_normal(len(x))
    model = MLPRegressor(**SMALL | {"n_iter_no_change": 3}).fit(x, noise)
    losses = [entry["valid/loss"] for entry in model.history_]
    assert model.n_iter_ == len(model.loss_curve_) == np.argmin(losses) + 4 < 20
    overfitted = MLPRegressor(**SMALL | {"n_iter_no_change": 20}).fit(x, noise)
    assert overfitted.n_iter_ == 20 and overfitted.loss_curve_[-1] < model.loss_curve_[-1]
    np.testing.assert_array_equal(overfitted.predict(x), model.predict(x))


def test_several_targets_of_different_scales():
    x = np.random.default_rng(0).standard_normal((400, 2))
    y = np.c_[1e9 + x[:, 0], 1e-9 * x[:, 1], np.full(400, 3)]
    predicted = MLPRegressor(**SMALL).fit(x, y).predict(x)
    assert (metrics.r2_score(y, predicted, multioutput="raw_values") > 0.95).all()


def coin_flips(rows=2_000, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 2))
    chance = 1 / (1 + np.exp(1 - 2 * x[:, 0]))
    return x, np.where(rng.random(rows) < chance, "yes", "no"), chance


def test_probabilities_are_calibrated():
    model = MLPClassifier(**SMALL).fit(*coin_flips()[:2])
    x, _, chance = coin_flips(seed=1)
    assert model.classes_.tolist() == ["no", "yes"]
    assert abs(model.predict_proba(x)[:, 1] - chance).mean() < 0.04


def test_weights_shift_the_odds():
    x, y, chance = coin_flips()
    by_class = MLPClassifier(**SMALL, class_weight={"yes": 4}).fit(x, y).predict_proba(x)
    by_row = MLPClassifier(**SMALL).fit(x, y, np.where(y == "yes", 4, 1)).predict_proba(x)
    np.testing.assert_array_equal(by_class, by_row)
    assert abs(by_row[:, 1] - 4 * chance / (1 + 3 * chance)).mean() < 0.05
    balanced = MLPClassifier(**SMALL, class_weight="balanced").fit(0 * x, y)
    assert abs(balanced.predict_proba(x) - 0.5).max() < 0.05


def test_rows_of_weight_zero_are_as_if_absent(regressor):
    x, y = messy()
    more, weights = pd.concat([x, messy(50, 1)[0]]), np.r_[np.ones(600), np.zeros(50)]
    model = MLPRegressor(**SMALL).fit(more, np.r_[y, np.full(50, 1e9)], weights)
    np.testing.assert_array_equal(model.predict(x), regressor.predict(x))


def test_in_a_pipeline_under_a_parallel_search():
    x, y, _ = coin_flips(600)
    steps = pipeline.make_pipeline(preprocessing.MinMaxScaler(), MLPClassifier(**SMALL))
    grid = {"mlpclassifier__learning_rate_init": np.array([1e-7, 0.02])}
    search = model_selection.GridSearchCV(steps, grid, cv=2, n_jobs=2, error_score="raise")
    assert search.fit(x, y).best_index_ == 1
    found = inspection.permutation_importance(search, x, y, n_repeats=2, random_state=0)
    assert found.importances_mean[0] > 0.1 > found.importances_mean[1]


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({"dropout": 1}, None, "dropout must be from 0 to below 1"),
        ({"hidden_layer_sizes": (8, 0)}, None, "hidden_layer_sizes must be 1 or more"),
        ({"activation": "step"}, None, "activation"),
        ({"categorical_features": ["zip"]}, None, "'zip', which is no column"),
        ({}, [1, -1], "not negative"),
    ],
)
def test_bad_arguments(settings, weights, message):
    model = MLPRegressor(**settings)
    with pytest.raises(singe.SingeError, match=message):
        model.fit([[1], [2]], [1, 2], weights)
    with pytest.raises(NotFittedError):
        model.predict([[1]])


def test_scikit_learn_is_imported_on_first_use_and_its_absence_explained():
    script = """
import sys, singe, singe.tabular
assert not {"sklearn", "pandas"} & set(sys.modules)
sys.modules["sklearn"] = None
singe.sklearn
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Install singe's sklearn extra" in done.stderr.splitlines()[-1]
