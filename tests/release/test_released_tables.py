"""Stored models of tables still open. Each archive here has one version of their formats.

It holds `flats.csv`, a run on it that finished and one that stopped in its second epoch, pickled
estimators, and what they all predicted. The tensors are mostly zeros, and so they are zipped.
"""

import json
import pathlib
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

from singe.cli import main

ARCHIVES = sorted(pathlib.Path(__file__).parent.glob("tables-*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem, autouse=True)
def _unpacked(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(pathlib.Path(path).read_text())


def assert_predicts_as_stored(run):
    assert main(["predict", run, "flats.csv", "--out", "now.csv"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv("predicted.csv"), rtol=1e-4)


def test_a_finished_run_predicts():
    assert_predicts_as_stored("finished")


def test_a_stopped_run_ends_as_the_unbroken_one_did():
    earlier = read("stopped/history.json")
    command = "train flats.csv --target rent --epochs 3 --batch-size 16 --out stopped"
    assert main(command.split()) == 0
    history = read("stopped/history.json")
    assert history[:1] == earlier
    for found, entry in zip(history, read("finished/history.json"), strict=True):
        assert found == pytest.approx(entry, rel=1e-4)
    assert_predicts_as_stored("stopped")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickled_estimators_predict():
    classifier, regressor = pickle.loads(pathlib.Path("estimators.pickle").read_bytes())
    flats, expected = pd.read_csv("flats.csv"), read("estimators.json")
    assert classifier.predict(flats).tolist() == expected["labels"]
    np.testing.assert_allclose(classifier.predict_proba(flats), expected["probabilities"], 1e-4)
    np.testing.assert_allclose(regressor.predict(flats), expected["rents"], 1e-4)
