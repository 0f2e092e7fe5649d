import json
import math
import pathlib

import numpy as np
import pytest
from support.training import (
    Scalar,
    checkpoint_epochs,
    counter,
    learner,
    loaders,
    network,
    numbers,
    rows,
    values,
)

import singe
from singe import data, nn, optim, train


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
    assert rows() == [{**e, "step": 3 * e["epoch"], "lr": 0.1} for e in trainer.history]
    assert "epoch 6/6" in (folder / "train.log").read_text()


def test_compiled_and_uncompiled_runs_agree():
    runs = [learner(epochs=2, jit=jit, directory=f"run-{jit}") for jit in (False, True)]
    for run in runs:
        run.fit(*loaders())
    assert runs[0].history[-1] == pytest.approx(runs[1].history[-1], rel=1e-4)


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


class Precision(train.Metric):
    name = "precision"
    higher_is_better = True

    def measure(self, output):
        return {"right": output.extras.sum(), "predicted": len(output.extras)}

    def compute(self, sums):
        return sums["right"] / sums["predicted"]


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
        (
            lambda: counter(step=lambda m, _: m.w.item(), jit=True).fit(numbers([1])),
            "jit=False",
        ),
        (lambda: learner(accumulate=0), "accumulate must be at least 1"),
        (lambda: learner(checkpoint_every=0), "checkpoint_every must be at least 1"),
        (lambda: learner(patience=0), "patience must be at least 1"),
        (lambda: learner(directory=""), "empty name"),
        (lambda: learner(devices=["cpu", 0]), "each device must be a name"),
        (lambda: learner(devices=[]), "names 0 devices"),
        (lambda: learner(devices=["gpu"]), "unknown device"),
        (lambda: learner(metrics=train.Accuracy()), "metrics must be a list"),
        (lambda: learner(metrics=[train.GpuUsage(0), train.GpuUsage(1)]), "only one GpuUsage"),
        (lambda: learner().fit(*loaders(), restart="no"), "restart must be True or False"),
        (lambda: learner().fit(*loaders(), resume_from=2), "resume_from must be the path"),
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
