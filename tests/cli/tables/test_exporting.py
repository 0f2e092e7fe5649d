"""`singe export` on a run of a table, against `singe predict`."""

import datetime
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.standalone import Failed, InC, compiled, run, run_in_node

import singe
from singe.cli import main

TIME = datetime.datetime(1969, 3, 4, 5, 6, tzinfo=datetime.UTC)
HEADER = "size,town,seen,age,shape"
NEW = f"{HEADER}\n2.5,Oslo,{TIME:%Y-%m-%d %H:%M},,flat\n-1,Atlantis,,40,round\n"


def export(format, out):
    assert main(["export", "run", "--format", format, "--out", out]) == 0


def train(*flags):
    rng, lines = np.random.default_rng(0), [f"{HEADER},kind"]
    for n in range(90):
        seen = TIME + datetime.timedelta(hours=int(rng.integers(-9000, 9000)))
        town, shape = rng.choice(["Oslo", "Bern", "Rome"]), rng.choice(["round", "flat"])
        kind = "ab"[(seen.hour < 12) ^ (town == "Oslo")]
        lines.append(f"{rng.normal():.2f},{town},{seen:%Y-%m-%d %H:%M},{n},{shape},{kind}")
    Path("t.csv").write_text("\n".join(lines))
    command = "train t.csv --target kind --epochs 4 --batch-size 16 --lr 0.02 --out run"
    assert main([*command.split(), *flags]) == 0


def test_each_format_takes_one_value_for_each_column(predicted):
    train()
    expected = np.array([row[1:] for row in predicted(NEW)[1:]], float)
    numbers = np.array([[2.5, TIME.timestamp(), np.nan], [-1, np.nan, 40]])
    categories = np.array([[1, 0], [-1, 1]], np.int32)

    export("onnx", "m.onnx")
    inputs = {"numbers": numbers, "categories": categories}
    (found,) = onnxruntime.InferenceSession("m.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(found, expected, atol=1e-5)

    export("c", ".")
    program, row = InC(None, "."), singe.tensor(numbers[0], singe.float64)
    found = program.bytes_for(row, singe.tensor(categories[0], singe.int32))
    np.testing.assert_allclose(np.frombuffer(found), expected[0], atol=1e-5)
    with pytest.raises(Failed, match="categories: N is no position"):
        program.bytes_for(row, singe.tensor([3, 0], singe.int32))
    source = """
        #include <stdio.h>
        #include "model.h"
        int main(void) {
            printf("%s %s ", model_number_columns(1), model_category_columns(1));
            printf("%s", model_categories(1, 0));
            return model_categories(1, 2) || model_categories(2, 0);
        }
    """
    assert run(*compiled(".", source), cwd=".") == b"seen shape flat"

    export("wasm", ".")
    script = """
        import { load } from "./model.mjs";
        const model = await load(), row = { size: -1, town: "Atlantis", age: 40, shape: "round" };
        const numbers = Float64Array.from(model.numberColumns, (name) => row[name]);
        const categories = Int32Array.from(
          model.categoryColumns, (name, n) => model.categories[n].indexOf(row[name]));
        console.log(JSON.stringify([model.classes, [...model.run(numbers, categories)]]));
    """
    classes, found = json.loads(run_in_node(".", script))
    assert classes == ["a", "b"]
    np.testing.assert_allclose(found, expected[1], atol=1e-5)


@pytest.mark.parametrize(
    ("ignored", "x"),
    [("town,shape,seen,age", np.array([2.5])), ("size,seen,age,shape", np.array([1], np.int32))],
)
def test_an_input_without_columns_is_left_out(predicted, ignored, x):
    train(*(word for name in ignored.split(",") for word in ("--ignore", name)))
    expected = np.array(predicted(NEW)[1][1:], float)
    export("c", ".")
    found = InC(None, ".").bytes_for(singe.tensor(x, getattr(singe, x.dtype.name)))
    np.testing.assert_allclose(np.frombuffer(found), expected, atol=1e-5)
    export("onnx", "m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    (given,) = session.get_inputs()
    found = session.run(None, {given.name: np.stack([x] * 3)})[0]
    np.testing.assert_allclose(found, [expected] * 3, atol=1e-5)


def test_a_regression_gives_the_targets_units(rents, predicted):
    expected = float(predicted("area,zone\n50,02\n")[1][0])
    export("c", ".")
    row = singe.tensor([50], singe.float64), singe.tensor([1], singe.int32)
    assert np.frombuffer(InC(None, ".").bytes_for(*row)) == pytest.approx([expected], 1e-5)


def test_cells_spelled_as_the_manual_says_give_the_same_prediction(predicted):
    rng = np.random.default_rng(0)
    choices = ["True", "False"], [" New  York", "Rome", ""], [1.5, 2.5, -999]
    rows = [",".join(str(rng.choice(x)) for x in choices) + f",{n % 7}" for n in range(90)]
    Path("t.csv").write_text("\n".join(["flag,city,x,y", *rows]))
    command = "train t.csv --target y --epochs 2 --missing=-999 --out run"
    assert main(command.split()) == 0
    expected = predicted("flag,city,x\nTRUE,New York ,-999\nFalse,,2.5\n")[1:]
    export("onnx", "m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    labels = session.get_modelmeta().custom_metadata_map
    assert json.loads(labels["missing"]) == ["-999"]
    assert json.loads(labels["categories"]) == [["false", "true"], ["", "New York", "Rome"]]
    inputs = {"numbers": [[np.nan], [2.5]], "categories": np.array([[1, 1], [0, 0]], np.int32)}
    np.testing.assert_allclose(session.run(None, inputs)[0], np.array(expected, float)[:, 1:], 1e-5)
