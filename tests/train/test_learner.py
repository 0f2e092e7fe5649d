import errno
import json
import math
import os
import pathlib
import shutil

import numpy as np
import pytest

import singe
from singe import data, nn, optim, train

RNG = np.random.default_rng(0)
POINTS = RNG.standard_normal((24, 1, 2, 2)).astype(np.float32)
LABELS = (POINTS.sum((1, 2, 3)) > 0).astype(np.int64)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Jittered(data.ArrayDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + data.rng().normal(0, 0.05, x.shape), y


def network(seed=0, dropout=0.2):
    singe.seed(seed)
    return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(4, 2))


def loaders(batch_size=8, workers=0):
    return (
        data.DataLoader(Jittered(POINTS, LABELS), batch_size, shuffle=True, workers=workers),
        data.DataLoader(data.ArrayDataset(POINTS, LABELS), 12),
    )


def learner(model=None, rule=None, **options):
    defaults = {"step": train.classify, "directory": "run", "display": "none", "jit": False}
    return train.Learner(model or network(), rule or optim.Adam(lr=0.1), **(defaults | options))


def values(model):
    return {path: x.tolist() for path, x in model.tensors().items()}


def checkpoint_epochs(folder="run"):
    paths = pathlib.Path(folder, "checkpoints").glob("*.safetensors")
    return sorted(int(path.name.split("-")[1]) for path in paths)


class Scalar(nn.Module):
    def __init__(self):
        self.w = nn.Param(singe.zeros(()))


def count_steps(model, batch):
    """Under SGD at rate 1, w is the number of updates so far."""
    return train.Output(-model.w)


def numbers(items, batch_size=1):
    return data.DataLoader(data.ArrayDataset(np.array(items, np.float32)), batch_size)


def test_fit_learns_and_fills_the_folder():
    trainer = learner(epochs=6, metrics=[train.Accuracy()], jit=True)
    model = trainer.fit(*loaders())
    last = trainer.history[-1]
    assert not model.training
    assert list(last) == ["epoch", "train/loss", "train/accuracy", "valid/loss", "valid/accuracy"]
    assert last["valid/accuracy"] > 0.85
    assert trainer.evaluate(loaders()[1]).items() < last.items()
    assert values(singe.load("run/model.safetensors", like=network())) == values(model)
    folder = pathlib.Path("run")
    assert json.loads((folder / "history.json").read_text()) == trainer.history
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == trainer.history
    assert "epoch 6/6" in (folder / "train.log").read_text()


def test_compiled_and_uncompiled_runs_agree():
    runs = [learner(epochs=2, jit=jit, directory=f"run-{jit}") for jit in (False, True)]
    for run in runs:
        run.fit(*loaders())
    assert runs[0].history[-1] == pytest.approx(runs[1].history[-1], rel=1e-4)


@pytest.mark.parametrize("jit", [False, True])
def test_a_moved_and_resumed_run_equals_the_unbroken_one(jit, capsys):
    unbroken = learner(epochs=3, jit=jit, directory="unbroken")
    expected = unbroken.fit(*loaders())
    learner(epochs=1, jit=jit).fit(*loaders())
    shutil.move("run", "moved")
    resumed = learner(network(seed=9), epochs=3, jit=jit, directory="moved", display="plain")
    assert values(resumed.fit(*loaders(workers=2))) == values(expected)
    assert resumed.history == unbroken.history
    assert "Continuing the run in moved after epoch 1" in capsys.readouterr().out


def test_a_finished_run_warns_and_trains_no_further():
    def fit(epochs):
        trainer = learner(Scalar(), optim.SGD(lr=1), step=count_steps, epochs=epochs)
        return trainer.fit(numbers([0, 0, 0])).w.item()

    assert (fit(2), fit(4)) == (6, 12)
    with pytest.warns(singe.SingeWarning, match="already finished"):
        assert fit(4) == 12


def test_fit_spoils_neither_its_model_nor_its_results_nor_the_random_state():
    model = network()
    before, state = values(model), singe.random.state()
    trainer = learner(model, epochs=2, jit=True)
    trained = trainer.fit(*loaders())
    assert (values(model), singe.random.state()) == (before, state)
    after = values(trained)
    learner(trained, directory="other", jit=True).fit(*loaders())
    assert values(trained) == after != before


def test_every_step_and_every_seed_draws_anew():
    def draws(seed):
        drawn = []

        def step(model, batch):
            drawn.append(singe.random.uniform(()).item())
            return train.Output(model.w)

        learner(Scalar(), step=step, epochs=2, seed=seed, directory=None).fit(numbers([0, 0]))
        return drawn

    assert len({*draws(0), *draws(1)}) == 8
    assert draws(0) == draws(0)
    assert len(list(pathlib.Path("runs").iterdir())) == 4


def test_the_best_and_the_last_checkpoints_are_kept_across_a_restart():
    def valid_step(model, batch):
        return train.Output(singe.tensor([0.7, 0.2, 0.5, 0.6][int(model.w.item()) - 1]))

    for epochs in (3, 4):
        options = {"step": count_steps, "valid_step": valid_step, "epochs": epochs, "keep": 1}
        trainer = learner(Scalar(), optim.SGD(lr=1), **options)
        trainer.fit(numbers([0]), numbers([0]))
    assert checkpoint_epochs() == [2, 4]
    assert trainer.best().w.item() == 2
    assert not trainer.best().training


class Precision(train.Metric):
    name = "precision"
    higher_is_better = True

    def measure(self, output):
        return {"right": output.extras.sum(), "predicted": len(output.extras)}

    def compute(self, sums):
        return sums["right"] / sums["predicted"]


@pytest.mark.parametrize("jit", [False, True])
def test_sums_are_carried_and_divided_once(jit):
    def step(model, batch):
        losses, right = batch
        return train.Output(losses.mean() + 0 * model.w, extras=right)

    loader = data.DataLoader(data.ArrayDataset([1.0, 1, 1, 1, 6], [1, 0, 0, 0, 1]), 4)
    trainer = learner(Scalar(), step=step, metrics=[Precision(), train.Loss()], jit=jit)
    trainer.fit(loader)
    assert trainer.history == [{"epoch": 1, "train/loss": 2, "train/precision": 0.4}]


def test_monitor_follows_the_direction_of_its_metric():
    def step(model, batch):
        return train.Output(-model.w, extras=-abs(model.w - 1).reshape(1))

    options = {"metrics": [Precision()], "monitor": "train/precision", "epochs": 4}
    trainer = learner(Scalar(), optim.SGD(lr=1), step=step, **options)
    trainer.fit(numbers([0]))
    assert trainer.best().w.item() == 2


def test_ignored_labels_count_in_neither_loss_nor_accuracy():
    logits = np.log(np.array([[0.8, 0.2], [0.5, 0.5], [0.6, 0.4], [0.9, 0.1]]))
    loader = data.DataLoader(data.ArrayDataset(logits, [0, -100, 1, 0]), 2)
    results = learner(nn.Sequential(nn.Flatten()), metrics=[train.Accuracy()]).evaluate(loader)
    expected = {"valid/loss": -math.log(0.8 * 0.4 * 0.9) / 3, "valid/accuracy": 2 / 3}
    assert results == pytest.approx(expected)


def test_regress_fits_a_line():
    x = np.linspace(-1, 1, 8)[:, None]
    trainer = learner(nn.Linear(1, 1), optim.SGD(lr=0.4), step=train.regress, epochs=4)
    model = trainer.fit(data.DataLoader(data.ArrayDataset(x, 3 * x + 1), 2, shuffle=True))
    assert (model.weight.item(), model.bias.item()) == pytest.approx((3, 1), abs=0.1)


def test_a_step_may_supply_its_own_gradients():
    def step(model, batch):
        return train.TrainOutput((-model.w).backward() * 3, train.Output(model.w))

    assert learner(Scalar(), optim.SGD(lr=1), step=step, jit=True).fit(numbers([0])).w.item() == 3
    with pytest.raises(singe.SingeError, match="valid_step="):
        learner(Scalar(), step=step, directory=None).fit(numbers([0]), numbers([0]))


def test_divergence_names_the_step_and_keeps_the_earlier_epoch():
    def step(model, batch):
        return train.Output(singe.where(model.w < 4, -model.w, math.nan))

    trainer = learner(Scalar(), optim.SGD(lr=1), step=step, epochs=3, jit=True)
    with pytest.raises(train.Diverged, match="nan at step 5, in epoch 2"):
        trainer.fit(numbers([0, 0, 0]))
    assert (checkpoint_epochs(), len(trainer.history)) == ([1], 1)
    assert trainer.evaluate(numbers([0])) == {"valid/loss": -3}


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: learner(rule=optim.Adam(lr=0.5)).fit(*loaders()), "rule.lr was 0.1 and is now"),
        (lambda: learner(rule=optim.SGD(lr=0.1)).fit(*loaders()), "was Adam and is now SGD"),
        (lambda: learner(seed=1).fit(*loaders()), "seed was 0 and is now 1"),
        (lambda: learner(network(dropout=0.5)).fit(*loaders()), "0.2 and is now 0.5"),
        (lambda: learner(network().freeze("3.bias")).fit(*loaders()), "3.bias was trainable"),
        (lambda: learner().fit(*loaders(batch_size=4)), "train_loader.batch_size was 8"),
        (lambda: learner().fit(loaders()[0]), "valid_loader was given and is now absent"),
    ],
)
def test_a_changed_set_up_is_refused(fit, message):
    learner().fit(*loaders())
    with pytest.raises(singe.SingeError, match=f"{message}.*restart=True"):
        fit()


def test_settings_that_an_older_version_did_not_record_are_no_change():
    learner().fit(*loaders())
    path = pathlib.Path("run/config.json")
    stored = json.loads(path.read_text())
    del stored["rule"]["eps"], stored["model_settings"]["2.p"]
    path.write_text(json.dumps(stored))
    learner(epochs=2).fit(*loaders())
    assert checkpoint_epochs() == [1, 2]


def test_restart_moves_the_old_run_aside_and_leaves_other_files():
    learner(epochs=2).fit(*loaders())
    pathlib.Path("run/notes.txt").write_text("mine")
    for seed in (1, 2):
        learner(seed=seed).fit(*loaders(), restart=True)
    folders = ("run-old", "run-old-2", "run")
    assert [checkpoint_epochs(folder) for folder in folders] == [[1, 2], [1], [1]]
    assert pathlib.Path("run/notes.txt").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"hidden_size": 8}', "does not belong to a singe run"),
        ("config.json", '{"singe_run_format": 2}', "Upgrade"),
        ("model.safetensors", "precious", "no checkpoint"),
    ],
)
def test_files_of_others_are_never_overwritten(name, text, message):
    path = pathlib.Path("run", name)
    path.parent.mkdir()
    path.write_text(text)
    with pytest.raises(singe.SingeError, match=message):
        learner().fit(*loaders())
    assert path.read_text() == text


def test_a_folder_in_use_is_refused():
    def step(model, batch):
        with pytest.raises(singe.SingeError, match="run is in use"):
            learner().fit(*loaders())
        return train.Output(-model.w)

    assert learner(Scalar(), optim.SGD(lr=1), step=step).fit(numbers([0])).w.item() == 1


def test_a_damaged_checkpoint_is_passed_over_with_a_warning():
    expected = values(learner(epochs=2).fit(*loaders()))
    paths = sorted(pathlib.Path("run/checkpoints").iterdir())
    paths[-1].write_bytes(paths[-1].read_bytes()[:-1])
    with pytest.warns(singe.SingeWarning, match="damaged.*checkpoint of epoch 1"):
        assert values(learner(epochs=2).fit(*loaders())) == expected
    for path in paths:
        path.write_bytes(b"")
    with pytest.raises(singe.SingeError, match=r"no checkpoint .* is whole"):
        learner(epochs=2).fit(*loaders())


@pytest.mark.filterwarnings("ignore:the run in .* has already finished")
def test_a_run_survives_a_failure_at_each_write(monkeypatch):
    def fit(folder):
        trainer = learner(
            Scalar(), optim.SGD(lr=1), step=count_steps, epochs=2, keep=1, directory=folder
        )
        last = trainer.fit(numbers([0]))
        written = singe.load(f"{folder}/model.safetensors", like=Scalar())
        history = json.loads(pathlib.Path(folder, "history.json").read_text())
        return last.w.item(), written.w.item(), trainer.best().w.item(), history

    def sync(_descriptor):
        nonlocal syncs
        syncs += 1
        if syncs == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    syncs, failing = 0, None
    expected = fit("unbroken")
    for failing in range(1, syncs + 1):
        syncs = 0
        with pytest.raises(singe.SingeError, match="No space"):
            fit(f"run-{failing}")
        assert fit(f"run-{failing}") == expected


def test_a_pipe_gets_plain_lines_and_none_gets_nothing(capsys):
    learner(display="none", directory="quiet").fit(*loaders())
    assert capsys.readouterr() == ("", "")
    learner(display="auto", epochs=2).fit(*loaders())
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("  ")[0] for line in lines[1:]] == ["epoch 1/2", "epoch 2/2"]
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learner(rule=optim.Adam().init(network())), "before init"),
        (lambda: learner(epochs=0), "epochs must be at least 1"),
        (lambda: learner(keep=0), "keep must be at least 1"),
        (lambda: learner(display="loud"), "display must be one of"),
        (lambda: learner(metrics=[train.Accuracy]), "the class Accuracy"),
        (lambda: learner(metrics=[train.Accuracy(), train.Accuracy()]), "two metrics"),
        (lambda: learner(monitor="accuracy"), "one of valid/loss, train/loss"),
        (lambda: learner(monitor="valid/loss").fit(loaders()[0]), "needs a valid_loader"),
        (lambda: learner().fit([(POINTS, LABELS)]), "DataLoader"),
        (lambda: learner().fit(data.DataLoader([1], 2, drop_last=True)), "no batch"),
        (lambda: learner().fit(numbers([1])), r"pair \(x, y\)"),
        (lambda: learner().best(), "Call fit first"),
        (lambda: learner(Scalar(), step=lambda m, _: m.w).fit(numbers([1])), "train.Output"),
        (lambda: train.Output(singe.ones(2)), "one number"),
        (lambda: train.Accuracy().measure(train.Output(singe.ones(()))), "predictions"),
        (
            lambda: train.Accuracy().measure(
                train.Output(singe.ones(()), singe.ones((3, 2)), singe.tensor([[0], [1], [0]]))
            ),
            r"\(3, 2\).*\(3, 1\)",
        ),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(singe.SingeError, match=message):
        call()


def test_weights_spoilt_by_the_last_step_are_not_saved(tmp_path):
    def step(model, batch):
        return train.Output((model.weight * 0).sqrt().sum())

    with pytest.raises(train.Diverged, match="weight is no longer finite after step 1"):
        train.Learner(nn.Linear(1, 1), optim.SGD(), step=step, directory="run").fit(numbers([1.0]))
    assert not (tmp_path / "run/model.safetensors").exists()


class Width(singe.Config):
    heads: int = 2


@pytest.mark.parametrize(
    ("before", "after"), [(Width(), Width(heads=4)), ("relu", "gelu"), (nn.relu, nn.gelu)]
)
def test_a_changed_config_name_or_function_in_the_model_is_refused(before, after):
    class Net(nn.Module):
        def __init__(self, setting):
            self.setting = setting
            self.w = nn.Param(singe.ones(1))

    def fit(setting, epochs):
        step = lambda model, batch: train.Output(model.w.sum())  # noqa: E731
        train.Learner(Net(setting), optim.SGD(), step=step, epochs=epochs, directory="run").fit(
            numbers([1.0])
        )

    fit(before, 1)
    fit(before, 2)
    with pytest.raises(singe.SingeError, match=r"setting.* was .* and is now"):
        fit(after, 3)
