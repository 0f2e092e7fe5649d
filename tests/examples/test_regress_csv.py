import contextlib
import csv
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import singe
from singe import data

SCRIPT = str(Path(__file__).parents[2] / "examples" / "regress_csv.py")
PREMIUMS = {"01067": 0, "20095": 300, "80331": 600}


def rent(size, postcode):
    return 1000 + 400 * size**2 + PREMIUMS[postcode]


def run(*arguments):
    output = io.StringIO()
    with mock.patch("sys.argv", [SCRIPT, *map(str, arguments)]), contextlib.redirect_stdout(output):
        runpy.run_path(SCRIPT, run_name="__main__")
    return output.getvalue()


def predictions(output):
    return [float(row["predicted_rent"]) for row in csv.DictReader(output.splitlines())]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder and the output of training on a table with every kind of awkward column."""
    rng = np.random.default_rng(0)
    lines = ["id,size,rent,postcode,floor,constant,empty"]
    for number in range(600):
        size, postcode = rng.uniform(-2, 2), rng.choice(list(PREMIUMS), p=[0.3, 0.4, 0.3])
        target = rent(size, postcode) if number % 20 else ["", "NA", "inf"][number % 3]
        floor = rng.integers(9) if number % 7 else ""
        lines.append(f"flat-{number},{size},{target},{postcode},{floor},0.1,")
    folder = tmp_path_factory.mktemp("trained")
    (folder / "flats.csv").write_text("\n".join(lines))
    with contextlib.chdir(folder):
        return folder, run("train", "flats.csv", "--target=rent", "--epochs=40")


@pytest.fixture
def predict(trained, tmp_path):
    def predict(text):
        (tmp_path / "new.csv").write_text(text)
        return run("predict", tmp_path / "new.csv", f"--model={trained[0]}/regression.safetensors")

    return predict


def test_it_beats_both_baselines_in_the_units_of_the_target(trained):
    _, output = trained
    assert "blank target: 30" in output and "114 held-out rows" in output
    network, linear, mean = map(float, re.findall(r"^  \D+([\d.]+)$", output, re.MULTILINE))
    # The square, which no line can follow, has a deviation of 477; with the premium it is 531.
    assert linear == pytest.approx(477, rel=0.15) and mean == pytest.approx(531, rel=0.15)
    assert network < 60 and linear < mean


def test_the_encoding_is_fitted_on_the_training_rows_alone(trained):
    folder, _ = trained
    table = data.CSV(folder / "flats.csv", missing=["", "NA", "inf"])
    training, _, _ = data.split([row for row in table if row["rent"]], [0.7, 0.1, 0.2])
    means = singe.load(folder / "regression.safetensors").metadata["mean"]
    expected = [np.mean([row[name] for row in training]) for name in ("size", "rent")]
    assert [means[0], means[-1]] == pytest.approx(expected)


def test_another_process_predicts_from_reordered_columns_without_the_target(trained, tmp_path):
    # Without a leading zero among them, these postcodes look like numbers.
    lines = ["empty,constant,floor,postcode,size,note", ",0.1,2.5,80331,1.5,x", ",0.1,3,20095,0,y"]
    (tmp_path / "new.csv").write_text("\n".join(lines))
    command = [sys.executable, SCRIPT, "predict", tmp_path / "new.csv"]
    output = subprocess.check_output(command, cwd=trained[0], text=True)
    assert [line.rpartition(",")[0] for line in output.splitlines()] == lines
    assert predictions(output) == pytest.approx([rent(1.5, "80331"), rent(0, "20095")], abs=100)


def test_what_training_never_saw_counts_as_typical(predict):
    usual, new_constants, new_postcode, no_postcode, no_size = predictions(
        predict(
            "size,postcode,floor,constant,empty,rent\n"
            "1,01067,3,0.1,,5\n1,01067,3,9000,text,\n1,99999,3,0.1,,\n1,,3,,,\n,20095,3,0.1,,\n"
        )
    )
    assert usual == new_constants == pytest.approx(rent(1, "01067"), abs=100)
    assert new_postcode == no_postcode == pytest.approx(rent(1, "20095"), abs=100)
    assert no_size == pytest.approx(rent(0, "20095"), abs=100)


def test_it_says_how_each_column_was_used(trained):
    assert "numbers: ['size', 'floor', 'constant']. Of categories: ['postcode'," in trained[1]
    assert "Columns left out: ['id']" in trained[1]


def test_other_blanks_and_the_decimal_mark_are_kept_for_predicting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    singe.set_default_device("numpy")
    cells = [*(f"{n},470" for n in range(1, 40)), "NULL", "#N/A", "-", "unknown"]
    Path("t.csv").write_text("size;rent\n" + "".join(f"{c};{n}\n" for n, c in enumerate(cells)))
    options = "--target=rent", "--epochs=1", "--missing=unknown", "--decimal=."
    assert "Columns of numbers: ['size']" in run("train", "t.csv", *options)
    assert singe.load("regression.safetensors").metadata["mean"][0] > 10_000
    blanks = predictions(run("predict", "t.csv"))[-4:]
    assert blanks == pytest.approx([blanks[0]] * 4)


def test_earlier_predictions_are_replaced(predict):
    output = predict("size,postcode,floor,constant,empty\n1,01067,3,0.1,")
    assert predict(output) == output


def test_a_file_without_rows_gives_only_a_header(predict):
    header = "size,postcode,floor,constant,empty"
    assert predict(header) == f"{header},predicted_rent\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("postcode,floor,constant,empty\n01067,3,0.1,", "new.csv has no column 'size'"),
        ("size,postcode,floor,constant,empty\nbig,01067,3,0.1,", "line 2.*'big' is not a number"),
    ],
    ids=["column", "cell"],
)
def test_a_file_that_does_not_fit_the_model_is_refused(predict, text, message):
    with pytest.raises(SystemExit, match=message):
        predict(text)


@pytest.mark.parametrize(
    ("rows", "target", "message"),
    [
        (30, "z", r"no column of numbers called 'z', only \['x', 'same'\]"),
        (30, "name", "no column of numbers called 'name'"),
        (30, "same", "must vary"),
        (30, "x", "must vary"),
        (5, "x", "has 5 rows with a target"),
    ],
)
def test_a_table_that_cannot_be_learned_is_refused(tmp_path, monkeypatch, rows, target, message):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text("x,same,name\n" + "".join(f"{n},0.1,n{n}\n" for n in range(rows)))
    with pytest.raises(SystemExit, match=message):
        run("train", "t.csv", "--target", target)


def test_a_missing_or_foreign_model_is_named(tmp_path):
    path = tmp_path / "other.safetensors"
    with pytest.raises(SystemExit, match=r"other\.safetensors"):
        run("predict", "new.csv", "--model", path)
    singe.save({"weight": singe.ones(1)}, path)
    with pytest.raises(SystemExit, match=r"other\.safetensors is not a model"):
        run("predict", "new.csv", "--model", path)
