"""Metrics against formulas written out in NumPy, on every device, compiled and not."""

import math

import numpy as np
import pytest
from support.modes import Mode

import singe
from singe import train
from singe.train.metrics import (
    F1,
    MAE,
    RMSE,
    Accuracy,
    Loss,
    Perplexity,
    Precision,
    Recall,
    TopKAccuracy,
)

NAN, INF = math.nan, math.inf
EAGER = Mode("numpy", False)


def measured(mode, metrics, *batches):
    """Each metric over batches of (predictions, targets), or of all of `Output`'s arguments."""

    def measure(predictions, targets, loss=0.0, count=None):
        output = train.Output(singe.zeros(()) + loss, predictions, targets, count)
        return [dict(metric.measure(output)) for metric in metrics]

    def as_tensor(x):
        return x if x is None or isinstance(x, singe.Tensor) else singe.tensor(x)

    run, totals = mode.wrap(measure), [{} for _ in metrics]
    for batch in batches:
        for total, sums in zip(totals, run(*map(as_tensor, batch)), strict=True):
            for name, value in sums.items():
                total[name] = total.get(name, 0) + np.asarray(value).astype(np.float64)
    return [metric.compute(total) for metric, total in zip(metrics, totals, strict=True)]


def close(*values):
    return pytest.approx(list(values), rel=1e-6, nan_ok=True)


def by_class(predicted, labels, label):
    """Precision, recall and F1."""
    right = np.sum((predicted == label) & (labels == label))
    if not right:
        return 0, 0, 0
    precision, recall = right / np.sum(predicted == label), right / np.sum(labels == label)
    return precision, recall, 2 * precision * recall / (precision + recall)


def test_metrics_of_scores_equal_those_of_the_whole_data(mode):
    rng = np.random.default_rng(0)
    scores = rng.integers(-2, 3, (2, 4, 9, 6)).astype(np.float32)  # with many ties
    labels = rng.choice([0, 0, 0, 1, 2, 3, -100], (2, 4, 9))  # 4 is only ever predicted
    scores[..., 5] = -INF  # and 5 never occurs
    labels[1, 1:] = -100  # so that the batches weigh differently
    metrics = [Accuracy(), TopKAccuracy(1), TopKAccuracy(3), Perplexity()]
    metrics += [kind(average=a) for a in (None, "micro") for kind in (Precision, Recall, F1)]
    found = measured(mode, metrics, *zip(scores, labels, strict=True))

    rows, labels = scores[labels >= 0].astype(np.float64), labels[labels >= 0]
    ranking = np.argsort(-rows, axis=1, kind="stable")
    accuracy, top3 = ((ranking[:, :k] == labels[:, None]).any(1).mean() for k in (1, 3))
    likelihoods = np.exp(rows[np.arange(len(rows)), labels]) / np.exp(rows).sum(1)
    perplexity = np.prod(likelihoods) ** (-1 / len(rows))
    macro = np.mean([by_class(ranking[:, 0], labels, label) for label in range(5)], axis=0)
    assert found == close(accuracy, accuracy, top3, perplexity, *macro, *[accuracy] * 3)


LOGITS = np.array([2.0, -1, 0.5, 0, 3, -2, -0.5])
TRUTH = np.array([1, 1, 0, 0, 1, 0, 1])
BINARY_FORMS = {
    "one logit": (LOGITS, TRUTH),
    "a column of logits": (LOGITS[:, None], TRUTH),
    "columns of floats": (LOGITS[:, None], TRUTH[:, None] * 1.0),
    "smoothed targets": (LOGITS, TRUTH * 0.8 + 0.1),
    "two classes": (np.stack([0 * LOGITS, LOGITS], 1), TRUTH),
    "one-hot targets": (np.stack([0 * LOGITS, LOGITS], 1), np.eye(2)[TRUTH]),
    "bools": (LOGITS > 0, TRUTH > 0),
    "bools against floats": (LOGITS > 0, TRUTH * 1.0),
    "narrow labels": ((LOGITS > 0).astype(np.int8), TRUTH.astype(np.uint8)),
    "labels against one-hot": ((LOGITS > 0) * 1, np.eye(2)[TRUTH]),
    "missing targets": (np.append(LOGITS, [1, 1]), np.append(TRUTH, [NAN, -100])),
}


@pytest.mark.parametrize("form", BINARY_FORMS)
def test_every_form_of_a_binary_problem_gives_the_same(mode, form):
    found = measured(mode, [Accuracy(), Precision(), Recall(), F1()], BINARY_FORMS[form])
    assert found == close(4 / 7, 2 / 3, 2 / 4, 4 / 7)


def test_sums_are_divided_once(mode):
    first, second = ([1.0, -1, -1, -1], [1, 0, 0, 0], 1.0, 4), ([1.0] * 4, [1, 0, 0, 0], 6.0, 1)
    assert measured(mode, [Loss(), Precision()], first, second) == close(2, 0.4)


def test_a_threshold_decides_each_element(mode):
    batch = [[0.9, 0.6, 0.1], [0.4, 0.7, 0.5]], [[1.0, 1, 0], [1, 0, 0]]
    metrics = [Accuracy(threshold=0.5), Recall(threshold=0.5), Precision(threshold=0.8)]
    assert measured(mode, metrics, batch) == close(4 / 6, 2 / 3, 1)


def test_two_classes_can_be_averaged_too(mode):
    expected = np.mean([by_class(LOGITS > 0, TRUTH, label)[0] for label in (0, 1)])
    assert measured(mode, [Precision(average="macro")], (LOGITS, TRUTH)) == close(expected)


def test_labels_of_many_classes(mode):
    batch = [0, 2, 2, 1, 7], [0, 2, 1, 1, 9]
    metrics = [Accuracy(ignore_index=9), Recall(num_classes=4, ignore_index=9)]
    assert measured(mode, metrics, batch) == close(3 / 4, (1 + 0.5 + 1) / 3)


def test_classes_may_lie_along_another_axis(mode):
    rng = np.random.default_rng(1)
    scores, labels = rng.standard_normal((2, 3, 3, 3)), rng.integers(3, size=(2, 3, 3))
    metrics = [Accuracy(axis=1), TopKAccuracy(2, axis=1)]
    expected = (scores.argmax(1) == labels).mean(), (scores.argmin(1) != labels).mean()
    assert measured(mode, metrics, (scores, labels)) == close(*expected)
    logits, masks = scores[:, :1], labels % 2
    expected = ((logits[:, 0] > 0) == masks).mean()
    assert measured(mode, [Accuracy(axis=1)], (logits, masks)) == close(expected)


def test_nan_is_never_right(mode):
    scores = [[NAN, 0, 0], [5, NAN, 0], [INF, 0, -INF], [-INF, -INF, -INF]]
    metrics = [Accuracy(), TopKAccuracy(3), Precision(), Recall(), Perplexity()]
    assert measured(mode, metrics, (scores, [0, 0, 0, 0])) == close(0.5, 0.5, 1, 0.5, NAN)
    assert measured(mode, [Accuracy(), Recall()], ([NAN, NAN, 1], [0, 1, 1])) == close(1 / 3, 0.5)
    assert measured(mode, [MAE(), RMSE()], ([NAN, 1], [0.0, 1])) == close(NAN, NAN)


@pytest.mark.parametrize(
    "targets", [[-100, -100], np.zeros((2, 2)), np.zeros(0, np.int64)], ids=["ignored", "0", "none"]
)
def test_nothing_counted_gives_nan(mode, targets):
    metrics = [Accuracy(), TopKAccuracy(1), Precision(), Recall(average="micro"), F1()]
    assert measured(mode, metrics, (np.ones((len(targets), 2)), targets)) == close(*[NAN] * 5)


def test_a_class_that_is_never_predicted_scores_zero(mode):
    assert measured(mode, [Precision(), Recall(), F1()], ([-1.0, -1], [0, 1])) == [0, 0, 0]


def test_errors_of_numbers(mode):
    rng = np.random.default_rng(2)
    x, y = rng.standard_normal((2, 7, 3)).astype(np.float32)
    found = measured(mode, [MAE(), RMSE()], (x[:6], y[:6]), (x[6:], y[6:]))
    assert found == close(np.abs(x - y).mean(), np.sqrt(np.square(x - y).mean()))


@pytest.mark.parametrize(("dtype", "size"), [(np.uint8, 200), (np.float16, 60000)])
def test_narrow_types_neither_wrap_nor_overflow(mode, dtype, size):
    batch = np.array([0, size], dtype), np.array([size, 0], dtype)
    assert measured(mode, [MAE(), RMSE()], batch) == close(size, size)


def test_perplexity_without_logits_comes_from_the_loss(mode):
    batches = (None, None, math.log(2), 3), (None, None, math.log(32), 1)
    assert measured(mode, [Perplexity()], *batches) == close(4)
    assert measured(mode, [Perplexity()], (None, None, 1000.0, 1)) == [INF]


@pytest.mark.parametrize(
    ("metric", "batch", "message"),
    [
        (Accuracy(), (np.eye(3), [0, 3, 1]), "label 3 is out of range for 3 classes"),
        (TopKAccuracy(2), (np.eye(3), [0, -1, 1]), "label -1 .* ignore_index="),
        (Precision(), ([0, 2], [0, 1]), "label 2 .* num_classes="),
        (Recall(), ([0.5, 0.5], [0.0, 1.2]), "label 2 is out of range for 2 classes"),
        (F1(), (np.eye(3), np.ones((3, 3))), "adds up to about 3.* threshold=0"),
    ],
)
def test_impossible_targets_raise(mode, metric, batch, message):
    with pytest.raises(singe.SingeError, match=message):
        measured(mode, [metric], batch)


@pytest.mark.parametrize(
    ("metric", "batch", "message"),
    [
        (MAE(), (np.ones((3, 1)), np.ones(3)), r"\(3, 1\).*\(3,\).*never broadcasts"),
        (RMSE(), (np.ones(3), 1.0), r"\(3,\).*\(\)"),
        (Accuracy(), (np.ones(3), [[0], [1], [0]]), r"\(3,\).*\(3, 1\)"),
        (Accuracy(), ([0, 1, 0], [[0], [1], [0]]), r"\(3,\).*\(3, 1\)"),
        (Accuracy(), (np.ones((3, 2)), [[0], [1], [0]]), r"\(3, 2\).*\(3, 1\).*axis=-1"),
        (Accuracy(), (np.ones((2, 2)), [[0, 1], [1, 1]]), "threshold=0"),
        (Accuracy(), (np.ones((2, 3)), [0.0, 1.0]), "labels must be ints"),
        (Accuracy(), (None, [0]), "predictions must be a tensor"),
        (Accuracy(threshold=0.5), ([0, 1], [0, 1]), "threshold"),
        (Accuracy(axis=2), (np.ones((2, 3)), [0, 1]), "axis 2 is out of range"),
        (Perplexity(), (np.ones((2, 4, 3)), np.ones((2, 3), np.int64)), r"\(2, 4\), got \(2, 3\)"),
        (TopKAccuracy(5), (np.eye(3), [0, 1, 2]), "at least 5 classes"),
        (TopKAccuracy(1), ([0, 1], [0, 1]), "float"),
        (F1(average="binary"), (np.eye(3), [0, 1, 2]), "'binary'.* 3 classes"),
        (F1(num_classes=4), (np.eye(3), [0, 1, 2]), "num_classes=4.* 3 classes"),
    ],
)
def test_an_output_that_does_not_fit_is_named(metric, batch, message):
    with pytest.raises(singe.SingeError, match=message):
        measured(EAGER, [metric], batch)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TopKAccuracy(0), "k must be at least 1"),
        (lambda: F1(average="weighted"), "average must be one of"),
        (lambda: Recall(num_classes=1), "at least 2"),
        (lambda: Accuracy(threshold=NAN), "threshold"),
        (lambda: Accuracy(ignore_index=None), "ignore_index must be an int"),
        (lambda: MAE(name=""), "name must not be empty"),
        (lambda: MAE(name=3), "name must be a string"),
    ],
)
def test_a_wrong_argument_is_named(build, message):
    with pytest.raises(singe.SingeError, match=message):
        build()


def test_names_and_directions():
    higher = [Accuracy(), TopKAccuracy(), Precision(), Recall(), F1(), F1(name="f1_micro")]
    lower = [Loss(), MAE(), RMSE(), Perplexity()]
    assert " ".join(m.name for m in higher) == "accuracy top5_accuracy precision recall f1 f1_micro"
    assert " ".join(m.name for m in lower) == "loss mae rmse perplexity"
    assert [m.higher_is_better for m in higher + lower] == [True] * 6 + [False] * 4
