"""Whatever a release stored still opens whole. Each folder here was written by one release."""

import json
import pathlib
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import released

import singe

FOLDERS = sorted(path.parent for path in pathlib.Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=FOLDERS, ids=lambda path: path.name)
def folder(request):
    return request.param


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def assert_close(found, expected):
    """Up to rounding, since the release may have run on another CPU."""
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=1e-5, err_msg=key)


def assert_trains_on(model, optimizer, expected):
    assert model.param_ids() == expected["ids"]
    assert model[0].weight is model[3].weight
    assert model[5].weight.frozen
    assert optimizer.rule == released.rule()
    assert released.values([model, optimizer]) == expected["state"]
    assert_close(released.values(released.stepped(model, optimizer)), expected["next state"])


def described(tensors):
    return {name: (x.dtype, x.tolist()) for name, x in tensors.items()}


@pytest.mark.parametrize("name", released.RECORDS)
def test_a_record(folder, expected, name):
    model = released.network()
    like = {
        "model": model,
        "optimizer": released.rule().init(model),
        "tensors": {key: singe.zeros_like(x) for key, x in released.tensors().items()},
        "epoch": 0,
        "settings": released.Settings(),
    }
    state = singe.load(folder / name, like=like)
    assert (state["epoch"], state["settings"]) == (3, released.settings())
    assert described(state["tensors"]) == described(released.tensors())
    assert singe.load(folder / name).metadata == {"note": [1, "a"]}
    assert_trains_on(state["model"], state["optimizer"], expected)


@pytest.mark.parametrize("name", released.CONFIGS)
def test_a_config(folder, name):
    assert released.Settings.load(folder / name) == released.settings()


def test_pickled_tensors(folder):
    assert described(unpickled(folder, "tensor")) == described(released.tensors())


def test_a_pickled_model_and_optimizer(folder, expected):
    assert_trains_on(unpickled(folder, "model"), unpickled(folder, "optimizer"), expected)


def test_pickled_layers(folder, expected):
    answers = {name: released.answer(*case) for name, case in unpickled(folder, "layers").items()}
    assert_close(answers, expected["answers"])


def test_a_stopped_run_ends_as_the_unbroken_one_did(folder, expected, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    earlier = json.loads((run / "history.json").read_text())
    last, learner = released.fit(run)
    assert len(earlier) == 2
    assert learner.history[:2] == earlier
    assert_close(released.values(last), expected["last"])
    assert_close(released.values(learner.best()), expected["best"])
    for found, entry in zip(learner.history, expected["history"], strict=True):
        assert_close(found, entry)


def test_a_pickle_may_name_any_class_or_function_where_the_release_kept_it(folder):
    """In a new process, since importing an old module must leave the public names as they are."""
    source = """
import io, pickle, sys, singe
from singe._moved import stored_name
from support import public_api
before = public_api.lines()
for line in open(sys.argv[1]):
    module, name = line.split()
    found = pickle.Unpickler(io.BytesIO()).find_class(module, name)
    assert (stored_name(found) if isinstance(found, type) else found.__name__) == name, line
assert public_api.lines() == before
"""
    command = [sys.executable, "-c", source, folder / "names.txt"]
    subprocess.run(command, check=True, cwd=pathlib.Path(__file__).parents[1])
