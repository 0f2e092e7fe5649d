"""`set_default_dtype`, from one tensor to a whole run."""

import multiprocessing

import numpy as np
import pytest
from tensor.ops.op_table import CASES

import singe
from singe import data, nn, optim, train

f32, f64 = singe.float32, singe.float64


def made_by_default(ints, t, array):
    return [
        *(make(3) for make in (singe.zeros, singe.ones, singe.empty, singe.eye)),
        *(draw(3) for draw in (singe.random.uniform, singe.random.normal)),
        *map(singe.tensor, (0.1, [t], array)),
        singe.full(3, t),
        singe.arange(0.5, 3),
        singe.linspace(0, t, 3),
        singe.add(0.1, 0.2),
        singe.where(ints > 0, t, 0),
        ints / 3,
        ints * t,
        ints.mean(),
        ints.std(),
        singe.exp(ints),
        ints.astype(float),
    ]


def test_the_default_is_the_type_of_all_unnamed_floats_and_picks_the_program(mode):
    function = mode.wrap(made_by_default)
    for dtype in (f32, f64, f32):
        singe.set_default_dtype(dtype)
        results = function(singe.arange(3), 0.1, np.array([0.1]))
        assert [(type(y), y.dtype) for y in results] == [(singe.Tensor, dtype)] * len(results)
        assert {y.item() for y in results[6:9]} == {float(dtype.numpy.type(0.1))}
    assert not mode.compiled or function.compilations == 2


def test_float32_stays_float32_under_a_float64_default():
    rng = np.random.default_rng(0)
    for case in (case for case in CASES if case.shapes and case.kinds[0] == "f"):
        arrays, types = case.arrays(rng), []
        for dtype in (f32, f64):
            singe.set_default_dtype(dtype)
            result = case.op(*map(singe.tensor, arrays))
            types.append(
                [y.dtype for y in (result if isinstance(result, tuple | list) else [result])]
            )
        assert types[0] == types[1], case


@pytest.mark.parametrize("dtype", [singe.int64, singe.float16, "double", None])
def test_other_defaults_are_refused(dtype):
    with pytest.raises(singe.SingeError, match="float64"):
        singe.set_default_dtype(dtype)
    assert singe.zeros(1).dtype is f32


@pytest.mark.parametrize("workers", ["none", "threads", "spawned"])
def test_a_loader_gives_float_batches_the_default_type(workers, monkeypatch):
    singe.set_default_dtype(f64)
    if workers == "spawned":
        monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    columns = np.full(2, 0.1), np.full(2, 0.5, np.float32), singe.ones(2, dtype=f32)
    options = {"workers": int(workers != "none"), "processes": workers == "spawned"}
    datasets = [data.ArrayDataset(*columns), list(zip([0.1, 0.1], *columns[1:], strict=True))]
    for dataset in datasets[workers == "spawned" :]:
        (batch,) = data.DataLoader(dataset, 2, **options)
        assert [x.dtype for x in batch] == [f64, f64, f32]
        assert batch[0].tolist() == [0.1, 0.1]


@pytest.mark.parametrize(
    "options",
    [{}, {"jit": False}, {"accumulate": 2}, {"devices": ["cpu", "numpy"]}],
    ids=["compiled", "uncompiled", "accumulated", "shared"],
)
def test_a_resumed_run_is_float64_throughout(options, tmp_path):
    singe.set_default_dtype(f64)
    x, y = np.random.default_rng(0).normal(size=(2, 6, 1))
    start, schedule = nn.Linear(1, 1, bias=False), optim.Cosine(initial=0.1, total=4)
    loader = data.DataLoader(data.ArrayDataset(x, y), 6 // options.get("accumulate", 1))
    for epochs in (1, 3):
        learner = train.Learner(
            start,
            optim.SGD(lr=schedule, momentum=0.9),
            step=train.regress,
            epochs=epochs,
            metrics=[train.MAE()],
            directory=tmp_path,
            display="none",
            **options,
        )
        model = learner.fit(loader)

    weight, velocity = start.weight.item(), 0
    for epoch, entry in enumerate(learner.history):
        errors = weight * x - y
        assert entry["train/loss"] == pytest.approx((errors**2).mean(), rel=1e-13)
        assert entry["train/mae"] == pytest.approx(abs(errors).mean(), rel=1e-13)
        velocity = 0.9 * velocity + 2 * (errors * x).mean()
        weight -= 0.05 * (1 + np.cos(np.pi * epoch / 4)) * velocity
    assert model.weight.item() == pytest.approx(weight, rel=1e-13)
