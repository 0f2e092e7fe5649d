import json
import pathlib
import shutil

import pytest
from support.training import (
    Scalar,
    checkpoint_epochs,
    checkpoints,
    count_steps,
    counter,
    learner,
    loaders,
    network,
    numbers,
    values,
)

import singe
from singe import data, nn, optim, train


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


def test_the_best_and_the_last_checkpoints_are_kept_across_a_restart(mode):
    def valid_step(model, batch):
        return train.Output(singe.tensor([0.7, 0.2, 0.5, 0.6])[model.w.astype(singe.int64) - 1])

    for epochs in (3, 4):
        trainer = counter(valid_step=valid_step, epochs=epochs, keep=1, jit=mode.compiled)
        trainer.fit(numbers([0]), numbers([0]))
    assert checkpoint_epochs() == [2, 4]
    assert trainer.best().w.item() == 2
    assert not trainer.best().training
    assert singe.load("run/best.safetensors").metadata["valid/loss"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: learner(rule=optim.Adam(lr=0.5)).fit(*loaders()), "rule.lr was 0.1 and is now"),
        (lambda: learner(rule=optim.SGD(lr=0.1)).fit(*loaders()), "was Adam and is now SGD"),
        (lambda: learner(accumulate=2).fit(*loaders()), "accumulate was 1 and is now 2"),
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
        ("metrics.jsonl", "precious", "no checkpoint"),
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


def test_a_tilde_means_the_home_folder_in_every_path(monkeypatch):
    home = pathlib.Path("home").absolute()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    model = counter(directory="~/a").fit(numbers([1]))
    (checkpoint,) = (home / "a" / "checkpoints").iterdir()
    later = counter(directory="~/b", epochs=2, callbacks=[train.TensorBoard("~/board")])
    assert later.fit(numbers([1]), resume_from=f"~/a/checkpoints/{checkpoint.name}").w.item() == 2
    singe.save(model, "~/model.json")
    assert singe.load("~/model.json")["w"].item() == 1
    optim.SGD(lr=2).save("~/rule.toml")
    assert optim.SGD.load("~/rule.toml").lr == 2
    (home / "idx").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 1, 7]))
    assert data.read_idx("~/idx").tolist() == [7]
    assert [path.name for path in pathlib.Path().iterdir()] == ["home"]
    assert (home / "board").is_dir()


class Pair(nn.Module):
    def __init__(self, tied=False, limit=None):
        self.w = nn.Param(singe.zeros(()))
        self.v = self.w if tied else nn.Param(singe.zeros(()))
        self.limit = limit


def pair_learner(model, **options):
    rule = optim.SGD(lr=1, momentum=0.5)
    return learner(model, rule, step=lambda m, _: train.Output(-m.w - m.v), **options)


@pytest.mark.parametrize(
    ("before", "after", "difference"),
    [
        ({}, {"tied": True}, "model_ties.v was absent and is now w"),
        ({"tied": True}, {}, "model_ties.v was w and is now absent"),
        ({}, {"limit": 2}, "limit was None and is now 2"),
        ({"limit": 2}, {}, "limit was 2 and is now None"),
    ],
)
def test_a_changed_tie_or_optional_setting_is_refused(before, after, difference):
    pair_learner(Pair(**before)).fit(numbers([1]))
    with pytest.raises(singe.SingeError, match=difference):
        pair_learner(Pair(**after), epochs=2).fit(numbers([1]))


@pytest.mark.parametrize("jit", [False, True])
def test_a_run_from_a_checkpoint_may_freeze_and_unfreeze(jit):
    def second_epoch(first, second, name):
        pair_learner(first, directory=name).fit(numbers([1]))
        later = pair_learner(second, directory=f"{name}-later", epochs=2, jit=jit)
        return values(later.fit(numbers([1]), resume_from=checkpoints(name)[0]))

    # With its momentum kept, w moves by 1 and then 1.5. A new state moves v by 1.
    assert second_epoch(Pair().freeze("v"), Pair(), "thaw") == {"w": 2.5, "v": 1}
    assert second_epoch(Pair(), Pair().freeze("v"), "freeze") == {"w": 2.5, "v": 1}
    assert second_epoch(Pair().freeze("v"), Pair().freeze("w"), "swap") == {"w": 1, "v": 1}


def test_a_run_from_the_checkpoint_of_another_model_is_refused():
    counter().fit(numbers([1]))
    with pytest.raises(singe.SingeError, match=r"missing: model\.v"):
        pair_learner(Pair(), directory="other").fit(numbers([1]), resume_from=checkpoints()[0])
