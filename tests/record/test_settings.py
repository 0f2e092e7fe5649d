"""`float_dtype` and `int_dtype`."""

import math

import numpy as np
import pytest
from record.samples import ENDINGS, Net, values

import singe
from singe import nn, optim


@pytest.mark.parametrize("ending", ENDINGS)
def test_tensors_are_stored_in_the_chosen_types_and_nothing_else_changes(tmp_path, ending):
    singe.seed(2**62 + 1)
    saved = {
        "floats": singe.tensor([0.1, 65504, 1e-9, math.inf]),
        "array": np.array([math.nan]),
        "ints": singe.tensor([-128, 127]),
        "bools": singe.tensor([True]),
        "plain": (singe.random.state(), 1e300, 1000),
    }
    path = tmp_path / f"r{ending}"
    singe.save(saved, path, float_dtype=singe.float16, int_dtype=singe.int8)
    stored = [str(x.dtype) for x in singe.load(path).values()]
    assert stored == ["float16", "float16", "int8", "bool"]
    loaded = singe.load(path, like=saved | {"plain": (type(saved["plain"][0])(0, 0), 0.0, 0)})
    assert loaded["floats"].tolist() == [0.0999755859375, 65504, 0, math.inf]
    assert (loaded["floats"].dtype, loaded["ints"].dtype) == (singe.float32, singe.int64)
    assert loaded["ints"].tolist() == [-128, 127] and math.isnan(loaded["array"][0])
    assert loaded["plain"] == ((2**62 + 1, 0), 1e300, 1000)


def test_ties_and_ids_survive_a_change_of_type():
    model = Net()
    loaded = singe.loads(singe.dumps(model, float_dtype=singe.bfloat16), like=Net())
    assert loaded.again is loaded.first.weight and loaded.param_ids() == model.param_ids()
    assert values(loaded) == values(model.astype(singe.bfloat16))


def test_one_half_type_becomes_the_other():
    for source, target in [(singe.float16, singe.bfloat16), (singe.bfloat16, singe.float16)]:
        stored = singe.loads(singe.dumps([singe.tensor([1.5], source)], float_dtype=target))["0"]
        assert (stored.dtype, stored.tolist()) == (target, [1.5])


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("number", "setting"),
    [
        (np.float32(-70000), {"float_dtype": singe.float16}),
        (np.float64(1e39), {"float_dtype": singe.float32}),
        (np.float64(1e39), {"float_dtype": singe.bfloat16}),
        (np.int64(128), {"int_dtype": singe.int8}),
        (np.int8(-1), {"int_dtype": singe.uint8}),
        (np.uint8(255), {"int_dtype": singe.int8}),
    ],
    ids=str,
)
def test_a_value_that_does_not_fit_is_refused_and_the_old_file_stays(
    tmp_path, ending, number, setting
):
    path, array = tmp_path / f"r{ending}", np.zeros(40_000, number.dtype)
    singe.save("old", path)
    array[-1] = number
    with pytest.raises(singe.SingeError) as caught:
        singe.save({"block": [array]}, path, **setting)
    assert f"'block.0' holds {number!s}, which does not fit {next(iter(setting))}" in str(
        caught.value
    )
    assert singe.load(path, like="") == "old" and list(tmp_path.iterdir()) == [path]


def trained(gradient, steps=1):
    model = nn.Linear(1, 1)
    optimizer = optim.Adam().init(model)
    grads = (model(singe.ones((1, 1))).sum() * gradient).backward()
    for _ in range(steps):
        model, optimizer = optimizer.step(model, grads)
    return optimizer


def test_an_optimizers_moments_are_never_rounded_to_zero():
    optimizer = trained(1e-4)
    for saved in (optimizer, {"run": [optimizer]}, singe.to_record(optimizer)):
        with pytest.raises(singe.SingeError, match=r"state\.bias\.state.*would become 0"):
            singe.dumps(saved, float_dtype=singe.float16)
    record = singe.loads(singe.dumps(optimizer, float_dtype=singe.bfloat16))
    assert all(x.item() > 0 for x in record.values())


def test_step_counts_come_back_exactly_or_are_refused():
    optimizer = trained(1.0, steps=130)
    loaded = singe.loads(singe.dumps(optimizer, int_dtype=singe.uint8), like=trained(1.0))
    assert (values(loaded), loaded.updates.dtype) == (values(optimizer), singe.int64)
    with pytest.raises(singe.SingeError, match="holds 130, which does not fit int_dtype=int8"):
        singe.dumps(optimizer, int_dtype=singe.int8)
