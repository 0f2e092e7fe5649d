from typing import NamedTuple

import numpy as np
import pytest
from support.training import LABELS, POINTS, counter, learner, loaders, network, numbers

import singe
from singe import data, train


def test_predictions_are_the_models_in_the_loaders_order(mode):
    trainer = learner(jit=mode.compiled, ema=0.5, directory=False, metrics=[train.AUROC()])
    loader = data.DataLoader(data.ArrayDataset(POINTS, LABELS), 7)
    points = singe.tensor(POINTS)
    np.testing.assert_allclose(trainer.predict(loader), network().valid()(points), atol=1e-6)
    trainer.fit(*loaders())
    state, predicted = singe.random.state(), trainer.predict(loader)
    np.testing.assert_allclose(predicted, trainer.ema()(points), atol=1e-6)
    assert (predicted.device, predicted.tracked) == (points.device, False)
    assert singe.random.state() == state


@pytest.mark.parametrize("step", [train.classify, train.regress])
@pytest.mark.parametrize("devices", [None, ["cpu", "cpu"]], ids=str)
def test_the_built_in_steps_predict_without_labels(step, devices):
    trainer = learner(step=step, devices=devices, jit=devices is None)
    expected = network().valid()(singe.tensor(POINTS))
    for loader in (data.DataLoader(data.ArrayDataset(POINTS), 12), [POINTS[:12], POINTS[12:]]):
        np.testing.assert_allclose(trainer.predict(loader), expected, atol=1e-6)
    with pytest.raises(singe.SingeError, match="must be a pair"):
        trainer.predict([(POINTS, LABELS, LABELS)])


class Pair(NamedTuple):
    tokens: object
    absent: None = None


@pytest.mark.parametrize("devices", [None, ["cpu", "cpu"]], ids=str)
def test_nested_predictions_with_free_axes(devices):
    traces = []

    def step(model, batch):
        traces.append(1)
        ids = batch["ids"]
        parts = {"sums": [ids.sum(1), ids.max(1)], "pair": Pair(ids.reshape(-1))}
        return train.Output(model.w / 0, parts | {"names": batch["names"]})

    shapes = [(4, 3), (6, 5), (5, 2)]
    arrays = [np.arange(rows * length).reshape(rows, length) for rows, length in shapes]
    batches = [{"ids": ids, "names": list(map(str, ids))} for ids in arrays]
    options = {"free_axes": {"ids": ("batch", "length")}, "devices": devices, "jit": True}
    predicted = counter(step=step, **options).predict(batches)
    assert predicted["names"] == [str(row) for ids in arrays for row in ids]
    assert predicted["sums"][0].tolist() == [row.sum() for ids in arrays for row in ids]
    assert predicted["pair"].tokens.tolist() == [x for ids in arrays for x in ids.flat]
    assert predicted["pair"].absent is None
    assert len(traces) == len(devices or [1])


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        (lambda x: None, "the step gave no predictions"),
        (lambda x: {"mean": x.mean()}, "predictions.mean is one number for a batch"),
        (lambda x: x[None], r"predictions has rows of shape \(2,\) and \(1,\)"),
        (lambda x: [x, "text"], "predictions.1 cannot be joined from values of type str"),
        (lambda x: {len(x): x}, "same nesting"),
    ],
)
def test_predictions_that_cannot_be_joined_are_refused(predictions, message):
    trainer = counter(step=lambda model, batch: train.Output(model.w, predictions(batch[0])))
    with pytest.raises(singe.SingeError, match=message):
        trainer.predict(numbers([1, 2, 3], 2))
