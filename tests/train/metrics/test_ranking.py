"""AUROC and the confusion matrix against scikit-learn's, and their way through a run."""

import json
import math
import pathlib

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as theirs
from support.training import at, checkpoints, contents, counter, learner, loaders, rows

import singe
from singe import data, train
from singe.cli import main
from singe.train.metrics import ranking


def judge(*metrics, **options):
    def step(model, batch):
        return train.Output(-model.w, *batch)

    return counter(step=step, metrics=metrics, **options)


def measured(metric, logits, labels, batch_size=700, **options):
    loader = data.DataLoader(data.ArrayDataset(logits, labels), batch_size)
    return judge(metric, **options).evaluate(loader)[f"valid/{metric.name}"]


def expected_area(logits, labels):
    if logits.ndim == 1:
        return theirs.roc_auc_score(labels, logits)
    scores = special.softmax(logits.astype(np.float64), 1)
    classes = [1] if logits.shape[1] == 2 else np.unique(labels)
    return np.mean([theirs.roc_auc_score(labels == n, scores[:, n]) for n in classes])


def sample(classes, count=2000, shares=None):
    rng = np.random.default_rng(0)
    labels = rng.choice(max(classes, 2), count, p=shares)
    logits = rng.standard_normal((count, max(classes, 2))) + np.eye(max(classes, 2))[labels]
    return logits if classes > 1 else logits[:, 1], labels


CHANGES = {
    "usual": lambda x: x,
    "confident": lambda x: 40 * x,
    "narrow": lambda x: 1e-5 * x + 3 * np.arange(x[0].size) - 4,
    "tied": np.round,
    "constant": np.zeros_like,
}


@pytest.mark.parametrize("classes", [1, 2, 5])
@pytest.mark.parametrize("change", CHANGES)
def test_the_area_is_exact(change, classes):
    logits, labels = sample(classes, shares=[0.5, 0, 0.4, 0.098, 0.002] if classes > 2 else None)
    logits = CHANGES[change](logits).astype(np.float32)
    expected = expected_area(logits, labels)
    assert measured(train.AUROC(), logits, labels) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("change", ["usual", "narrow", "tied"])
def test_quantiles_keep_the_area_of_a_long_drifting_pass(change, monkeypatch):
    monkeypatch.setattr(ranking, "EXACT_VALUES", 40_000)
    logits, labels = sample(3, 150_000, [0.7, 0.2999, 0.0001])
    logits[:, 0] += np.linspace(-2, 2, len(logits))
    logits = CHANGES[change](logits)
    scores = ranking.Scores(4, [])
    for part in np.array_split(np.column_stack([labels, logits]), 45):
        scores = scores.added(part)
    assert scores.area() == pytest.approx(expected_area(logits, labels), abs=4 / ranking.QUANTILES)
    assert sum(x.size for x in scores.arrays()) < logits.size / 2
    assert ranking.Scores.from_arrays(*scores.arrays()).area() == scores.area()
    spoilt = scores.added(np.array([[0, math.nan, 0, 0]])).added(np.zeros((20_000, 4)))
    assert math.isnan(spoilt.area())


def test_padding_and_a_class_axis_with_free_axes(mode):
    logits, labels = sample(3, 60)
    labels[-7:], logits[-7:] = -100, math.nan
    logits = logits.astype(np.float32)
    grid = logits.reshape(15, 4, 3).transpose(0, 2, 1), labels.reshape(15, 4)
    options = {"jit": mode.compiled, "free_axes": {0: ("batch", None, None), 1: ("batch", None)}}
    trainer = judge(train.AUROC(axis=1), train.ConfusionMatrix(axis=1), **options)
    results = trainer.evaluate(data.DataLoader(data.ArrayDataset(*grid), 6))
    logits, labels = logits[:-7], labels[:-7]
    assert results["valid/auroc"] == pytest.approx(expected_area(logits, labels), abs=1e-12)
    matrix = theirs.confusion_matrix(labels, logits.argmax(1)).tolist()
    assert json.dumps(results["valid/confusion_matrix"]) == json.dumps(matrix)


@pytest.mark.parametrize(
    ("metric", "predictions", "targets", "expected"),
    [
        (train.AUROC(), [[1.0], [3.0], [2.0]], [0.0, 0.0, 1.0], 0.5),
        (train.AUROC(), [-math.inf, 0, math.inf], [False, True, True], 1),
        (train.AUROC(), [[0.0, 1], [1, 0]], [[0.2, 0.8], [0.9, 0.1]], 1),
        (train.AUROC(), [1.0, 2.0], [1, 1], math.nan),
        (train.AUROC(), [1.0, 2.0], [-100, -100], math.nan),
        (train.AUROC(), [1.0, 2.0, math.nan], [0, 1, 1], math.nan),
        (train.ConfusionMatrix(), [1.0, -1, 2, math.nan], [0, 0, 0, 1], [[1, 2], [0, 0]]),
        (train.ConfusionMatrix(threshold=0.5), [[0.4, 0.6]], [[1, 1]], [[0, 0], [1, 1]]),
        (train.ConfusionMatrix(num_classes=3), [2, 2], [0, 2], [[0, 0, 1], [0] * 3, [0, 0, 1]]),
    ],
)
def test_other_forms_of_input(metric, predictions, targets, expected):
    np.testing.assert_equal(measured(metric, np.array(predictions), np.array(targets)), expected)
    output = train.Output(singe.zeros(()), singe.tensor(predictions), singe.tensor(targets))
    np.testing.assert_equal(metric.compute(metric.measure(output)), expected)


@pytest.mark.parametrize(
    ("metric", "predictions", "targets", "message"),
    [
        (train.AUROC(), [0, 1], [0, 1], "expected a float tensor"),
        (train.AUROC(), [[0.0, 1]], [2], "label 2 is out of range"),
        (train.AUROC(), [[0.0, 1, 2]], [[1.0, 1, 0]], "a last axis of size 1"),
        (train.ConfusionMatrix(), [0, 2], [0, 1], "num_classes="),
        (train.ConfusionMatrix(), np.zeros((1, 1001)), [0], "the limit is 1,000"),
    ],
)
def test_a_mistake_is_named(metric, predictions, targets, message):
    with pytest.raises(singe.SingeError, match=message):
        measured(metric, np.array(predictions), np.array(targets))


@pytest.mark.parametrize("exact_values", [ranking.EXACT_VALUES, 20])
def test_both_resume_within_an_epoch(exact_values, monkeypatch):
    monkeypatch.setattr(ranking, "EXACT_VALUES", exact_values)
    monkeypatch.setattr(ranking, "QUANTILES", 4)
    for directory, callbacks in (("whole", []), ("run", [at(2, 5)]), ("run", [])):
        metrics = [train.AUROC(), train.ConfusionMatrix()]
        options = {"metrics": metrics, "monitor": "valid/auroc", "epochs": 3, "keep": 1}
        learner(directory=directory, callbacks=callbacks, **options).fit(*loaders(4))
    assert contents() == contents("whole")


def test_a_matrix_is_kept_where_it_fits_and_breaks_nothing_else(capsys, monkeypatch):
    monkeypatch.setattr("singe.train.loop.UPDATES_PER_ROW", 2)
    options = {"metrics": [train.ConfusionMatrix(), train.AUROC()], "display": "dashboard"}
    with pytest.raises(singe.SingeError, match="monitor must be one of"):
        learner(monitor="valid/confusion_matrix", **options)
    for epochs in (1, 2):
        trainer = learner(epochs=epochs, callbacks=[train.TensorBoard()], **options)
        trainer.fit(*loaders())
    trainer.history[-1]["valid/confusion_matrix"][0].clear()
    matrix = trainer.history[-1]["valid/confusion_matrix"]
    assert np.sum(matrix) == 24 and rows()[-1]["valid/confusion_matrix"] == matrix
    assert json.loads(pathlib.Path("run/history.json").read_text()) == trainer.history
    shown = capsys.readouterr().out
    assert "auroc" in shown and "confusion" not in shown
    assert main(["inspect", "run"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["1", *map(str, matrix[1])] in lines


def test_large_matrices_stay_out_of_a_checkpoints_header(monkeypatch):
    monkeypatch.setattr("singe.train.run.checkpoint._MOST_VALUES", 25)
    held = []

    def look(_event):
        trainer.best()  # waits for the writer
        held.append(len(singe.load(checkpoints()[-1]).metadata["history"]))

    trainer = learner(epochs=5, metrics=[train.ConfusionMatrix()], callbacks=[at(5, 1, look)])
    trainer.fit(*loaders())
    assert held == [2]
    assert singe.load(checkpoints()[-1]).metadata["history"] == trainer.history


def test_a_number_from_the_matrix_can_be_monitored():
    class Right(train.ConfusionMatrix):
        name = "right"

        def compute(self, sums):
            return np.trace(super().compute(sums))

    trainer = learner(metrics=[Right(), train.Accuracy()], monitor="valid/right")
    trainer.fit(*loaders())
    (entry,) = trainer.history
    assert entry["valid/right"] == pytest.approx(24 * entry["valid/accuracy"])
