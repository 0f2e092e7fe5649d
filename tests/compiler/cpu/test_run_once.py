"""What follows from weights alone is computed once, and is never out of date."""

import contextlib
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import singe
from singe import nn, optim
from singe.compiler import program_image
from singe.compiler.cpu import run_once

X = np.random.default_rng(0).standard_normal((24, 256), np.float32)
LAYER_BYTES = 256 * 256 * 4


def mlp():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).valid()


def forward(model, x):
    return model(x)


def assert_right(found, model, x=X):
    expected = model.to("numpy")(singe.tensor(x, device="numpy"))
    np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-4)


@pytest.fixture
def packs(monkeypatch):
    """The bytes of each part that has been computed."""
    sizes, run = [], program_image.Table.run_whole

    def counted(table, inputs, outputs):
        if all(y.dtype == np.uint8 for y in outputs):  # and not an uncompiled op's
            sizes.append(sum(y.nbytes for y in outputs))
        run(table, inputs, outputs)

    monkeypatch.setattr(program_image.Table, "run_whole", counted)
    return sizes


def convnet():
    norm = nn.BatchNorm2d(32).map(lambda _, p: p + singe.random.normal(p.shape))
    convolutions = nn.Conv2d(16, 32, 3), norm, nn.Conv2d(32, 64, 2, groups=2), nn.Conv2d(64, 40, 3)
    return nn.Sequential(*convolutions).valid()


@pytest.mark.parametrize("rounding", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(("build", "shape"), [(mlp, (24, 256)), (convnet, (1, 16, 10, 10))])
def test_the_bits_are_those_without_a_kept_copy(build, shape, rounding, packs, monkeypatch):
    monkeypatch.setenv("SINGE_BFLOAT16", "always")
    model, x = build(), singe.random.normal(shape)

    def function(model, x):
        with singe.autocast(singe.bfloat16) if rounding else contextlib.nullcontext():
            return model(x)

    compiled = singe.jit(function)
    results = [compiled(model, x).numpy().tobytes()]
    assert sum(packs) >= 4 * model.num_params() * (0.45 if rounding else 0.9)
    packs.clear()
    results += [compiled(model, x).numpy().tobytes() for _ in range(3)]
    assert not packs
    for _ in range(3):
        packs.clear()
        results.append(compiled(model.map(lambda _, p: p * 1), x).numpy().tobytes())
    assert not packs
    assert len(set(results)) == 1


def test_a_captured_model_and_free_axes(packs):
    model = mlp()
    compiled = singe.jit(lambda x: model(x), free_axes={"x": ("rows",)})
    for rows in (24, 3, 17, 24):
        assert_right(compiled(X[:rows]), model, X[:rows])
    assert len(packs) == 2
    model = mlp()
    assert_right(compiled(X), model)
    assert (len(packs), compiled.compilations) == (4, 1)


def test_programs_share_copies_and_only_a_changed_weight_is_packed_again(packs):
    model, compiled = mlp(), singe.jit(forward)
    for x in (X, np.tile(X, (2, 1))):
        assert_right(compiled(model.train().valid(), x), model, x)
    assert len(packs) == 2
    model = model.replace({"2.weight": model[2].weight * 2})
    assert_right(compiled(model, X), model)
    assert len(packs) == 3


def test_models_may_take_turns_on_several_threads(packs):
    models, compiled = [mlp() for _ in range(4)], singe.jit(forward)
    for model in models * 20:
        compiled(model, X)
    assert len(packs) == 8
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda model: compiled(model, X), models * 5))
    for found, model in zip(results, models * 5, strict=True):
        assert_right(found, model)
    assert len(packs) == 8


@pytest.mark.parametrize("donate", [(), "model"])
def test_weights_whose_memory_is_used_again(donate):
    """The pool gives the same arrays new values: in place, or when nobody holds them."""
    advance = singe.jit(lambda model: model.map(lambda _, p: p * 0.9 + 0.001), donate=donate)
    model, compiled, arrays = advance(mlp()), singe.jit(forward), set()
    for turn in range(12):
        for _ in range(1 if 4 <= turn < 9 else 2):
            assert_right(compiled(model, X), model)
        arrays.add(id(model[0].weight._data))
        model = advance(model)
    assert len(arrays) < 5


def test_weights_whose_id_is_used_again():
    compiled = singe.jit(forward)
    for _ in range(10):
        model = mlp()
        for _ in range(2):
            assert_right(compiled(model, X), model)
        del model


def test_an_array_that_the_function_reads_may_change():
    weight = np.ones((256, 256), np.float32)
    read, given = singe.jit(lambda x: x @ singe.tensor(weight).T), singe.jit(lambda x, w: x @ w.T)
    for _ in range(2):
        for found in [y for _ in range(3) for y in (read(X), given(X, weight))]:
            np.testing.assert_allclose(found, X @ weight.T, atol=1e-3)
        weight[3] += 1


def test_weights_that_change_at_every_call_are_not_copied_until_they_settle(packs):
    model, compiled = mlp(), singe.jit(forward)
    for _ in range(30):
        compiled(model := model.map(lambda _, p: p * 0.99), X)
    assert len(packs) == 4
    for _ in range(10):
        assert_right(compiled(model, X), model)
    assert (len(packs), compiled.compilations) == (6, 1)


@pytest.mark.parametrize(("frozen", "count"), [((), 0), (("0.*",), 1)])
def test_a_training_step_keeps_copies_of_its_frozen_layers_alone(frozen, count, packs):
    def step(model, optimizer, x):
        return optimizer.step(model, (model(x) ** 2).mean().backward())

    expected = mlp().train().freeze(*frozen) if frozen else mlp().train()
    theirs = optim.SGD(lr=1).init(expected)
    model, ours = expected.to("cpu"), optim.SGD(lr=1).init(expected)
    compiled = singe.jit(step, donate=("model", "optimizer"))
    for _ in range(5):
        model, ours = compiled(model, ours, X)
        expected, theirs = step(expected, theirs, singe.tensor(X))
    assert len(packs) == count
    assert_right(model(singe.tensor(X)), expected)


@pytest.mark.parametrize("first", ["model", "compiled"])
def test_copies_are_freed_with_their_weights_or_their_function(first):
    held = {"model": mlp(), "compiled": singe.jit(forward)}
    held["compiled"](mlp(), X)
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(3):
            held["compiled"](held["model"], X)
        before = tracemalloc.get_traced_memory()[0]
        del held[first]
        freed = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert freed >= 2 * LAYER_BYTES


def test_a_program_keeps_no_more_than_its_limit(packs, monkeypatch):
    monkeypatch.setattr(run_once, "MOST_BYTES", LAYER_BYTES * 3 // 2)
    monkeypatch.setattr(program_image, "load", lambda key: None)
    monkeypatch.setattr(program_image, "save", lambda key, image: None)
    model = mlp()
    assert_right(singe.jit(forward)(model, X), model)
    assert len(packs) == 1


def test_a_transposed_weight_is_made_dense_once():
    layer = nn.Linear(256, 256).valid()
    layer = layer.replace({"weight": layer.weight.T})
    compiled = singe.jit(forward)
    assert_right(compiled(layer, X[:1]), layer, X[:1])
    tracemalloc.start()
    compiled(layer, X[:1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < LAYER_BYTES


def test_a_check_of_weights_alone_raises_at_every_call():
    class Picking(nn.Module):
        def __init__(self):
            self.layer, self.rows = nn.Linear(256, 256), nn.Constant(singe.tensor([1, 99]))

        def forward(self, x):
            return singe.take(self.layer(x), self.rows, axis=0)

    model, compiled = Picking().valid(), singe.jit(forward)
    assert "when the weights have changed" in compiled.explain(model, X)
    for _ in range(3):
        with pytest.raises(IndexError, match="99"):
            compiled(model, X)


def test_a_loop_reads_a_kept_copy_and_packs_nothing_itself(packs):
    model, x = nn.GRU(256, 256).valid(), singe.random.normal((8, 5, 256))
    compiled = singe.jit(lambda model, x: model(x)[0], free_axes={"x": (None, "length")})
    assert "pack" not in compiled.explain(model, x).partition("at every call")[2]
    for length in (5, 3, 5):
        expected = model.to("numpy")(x[:, :length].to("numpy"))[0]
        np.testing.assert_allclose(compiled(model, x[:, :length]), expected, atol=1e-5)
    assert 6 * LAYER_BYTES <= sum(packs) < 7 * LAYER_BYTES
