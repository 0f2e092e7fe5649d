import json
import pickle

import numpy as np
import pytest

import singe
from singe.tabular import Encoding, Predictor, Settings, Training, batches, recipe, steps
from singe.tabular.optimizer import StackedMuon

SMALL = Settings(hidden_layer_sizes=(16,), n_estimators=2, max_iter=6, batch_size=32)
X = np.random.default_rng(0).standard_normal(150)
TABLE = {"x": X, "kind": ["a", "b", "c"] * 50}


class Stop:
    def on_train_item(self, event):
        if event.step == 12:
            event.stop()


def test_a_run_on_disk_resumes_to_the_model_of_one_in_memory(tmp_path):
    def fit(**options):
        job = Training(TABLE, X > 0, SMALL, classes=2)
        return job.fit(job.learner(display="none", **options))

    expected = fit(directory=False).predict(TABLE)
    assert not np.array_equal(fit(directory=tmp_path, callbacks=[Stop()]).predict(TABLE), expected)
    resumed = fit(directory=tmp_path)
    np.testing.assert_array_equal(resumed.predict(TABLE), expected)

    blank = Predictor.untrained(json.loads(json.dumps(resumed.describe())))
    model = singe.loads(singe.dumps(resumed.model), like=blank.model)
    np.testing.assert_array_equal(Predictor(blank.encoding, model).predict(TABLE), expected)


def test_the_model_is_one_module_from_raw_numbers_on_any_device():
    job = Training(TABLE, 1e9 + X, SMALL)
    predictor = job.fit(job.learner(directory=False, display="none"))
    numbers, codes = predictor.encoding.encode(TABLE).matrices(slice(None))
    values = predictor.model.to("numpy")(
        singe.tensor(numbers, singe.float64, "numpy"), singe.tensor(codes, device="numpy")
    )
    np.testing.assert_allclose(values.numpy(), predictor.predict(TABLE), rtol=0, atol=1e-4)


def test_a_later_format_is_refused(monkeypatch):
    job = Training(TABLE, X, SMALL)
    with monkeypatch.context() as patch:
        patch.setattr("singe.tabular.predictor._VERSION", 2)
        stored = pickle.dumps(Predictor(job.encoding, job.model))
    with pytest.raises(singe.SingeError, match=r"format 2.*Upgrade singe"):
        pickle.loads(stored)


def test_members_hold_out_different_rows_with_the_classes_in_proportion():
    labels = np.repeat([0, 1, 2], [64, 16, 1])
    rows = batches.held_out(labels, Settings(n_estimators=8), np.random.default_rng(0))
    assert sorted(rows.ravel()) == list(range(80))
    assert labels[rows].sum(0).tolist() == [2] * 8


def test_held_out_rows_train_the_gains_and_no_member():
    job = Training(TABLE, X > 0, SMALL, classes=2)
    model = job.model.map(lambda _, x: x + 0.1)
    batch = next(iter(job.train_loader)) | {"is_held_out": singe.tensor([[True, False]] * 32)}
    grads = steps.training_step(model, batch).loss.backward()
    for param in model.members.parameters().values():
        assert not grads[param][0].numpy().any() and grads[param][1].numpy().any()
    held_out = {name: x for name in batch if (x := batch.get(batches.HELD_OUT + name)) is not None}
    alone = steps.validation_step(model, held_out).loss.backward()
    for gain in model.gains.parameters().values():
        assert grads[gain].numpy().any() and grads[gain].tolist() == alone[gain].tolist()


def test_muon_updates_each_member_on_its_own():
    param, grad = singe.random.normal((2, 3, 4, 5))
    options = {"lr": singe.tensor(0.1), "step": singe.tensor(1)}
    stacked, _ = StackedMuon().update(param, grad, 0 * param, **options)
    single, _ = singe.optim.Muon().update(param[1], grad[1], 0 * param[1], **options)
    np.testing.assert_allclose(stacked[1].numpy(), single.numpy(), atol=1e-5)


@pytest.mark.parametrize("columns", [1, 10, 100, 5_000])
def test_the_work_grows_far_more_slowly_than_the_table(columns):
    encoding = Encoding.fit({str(n): np.zeros(1) for n in range(columns)})
    sizes = recipe.architecture(Settings(), encoding, 1, False)
    small, large = (rows * recipe.epochs(Settings(), sizes, rows) for rows in (20_000, 1_000_000))
    assert small < large <= max(8 * small, 2_000_000)
