import csv
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from singe.cli import main, trained
from singe.cli.tables import output
from singe.cli.tables.options import Reading
from singe.cli.tables.table import Table

NEW = "area,zone\n30.5,01\n80.25,NA\n50,02\n"


def train(flags):
    assert main(["train", "t.csv", *flags.split(), "--out", "run"]) == 0


def assert_close(rows, expected):
    """NumPy's matmul rounds a row differently in another place."""
    assert rows[0] == expected[0]
    np.testing.assert_allclose(np.array(rows[1:], float), np.array(expected[1:], float), 1e-5)


def test_predictions_are_in_the_targets_units_and_the_rows_order(rents, predicted):
    header, *rows = predicted(NEW)
    assert (header, predicted.notes) == (["rent"], "")
    np.testing.assert_allclose(np.array(rows, float)[:, 0], [305, 1402.5, 800], atol=150)
    columns = {"area": [30.5, 80.25, 50], "zone": ["01", "NA", "02"]}
    assert np.array(rows, float).tolist() == trained.load(rents).model.predict(columns).tolist()


@pytest.mark.parametrize(
    "content",
    [
        'id,zone,rent,area\n1,01,?,30.5\n2,NA,"1,5",80.25\n3,02,x,50\n\n\n',
        "Flats;\n;\n AREA ;Zone\n30,5;01\n80,25;NA\n50;02\n".encode("utf-16"),
        gzip.compress(NEW.replace(",", "\t").encode(), mtime=0),
        '{"zone": "01", "area": 30.5}\n{"area": "80.25", "zone": "NA", "z": []}\n\n'
        '{"area": 5e1, "zone": "02"}',
    ],
    ids=range(4),
)
def test_columns_are_found_by_name_in_any_form_of_table(rents, predicted, content):
    assert predicted(content) == predicted(NEW)


def test_blank_rows_keep_their_places(rents, predicted):
    header, first, second, _ = predicted(NEW)
    _, blank = predicted("area,zone\nNA,\n")
    rows = predicted('area,zone\n,\n30.5,01\n\n  \n"",""\n80.25,NA\n,\n\n')
    assert_close(rows, [header, blank, first, blank, blank, blank, second, blank])
    assert "missing in 5 rows" in predicted.notes and "line 2" in predicted.notes
    assert_close(predicted(",\n30.5,01\n", "--columns", "area,zone"), [header, blank, first])
    assert predicted("area,zone\n") == [header]


def test_types_come_from_the_run(rents, predicted):
    header, _, _, last = predicted(NEW)
    assert_close(predicted("area,zone\n050,02\n"), [header, last])
    assert predicted("area,zone\n50,moon\n") == predicted("area,zone\n50,3\n") != [header, last]
    assert "such as '3', in 1 of 1 row" in predicted.notes
    assert predicted("area,zone\n,02\n") == predicted("area,zone\n-,02\n")
    assert predicted("area,zone\n,02\n") == predicted("area,zone\nx,02\n", "--missing", "x")


def test_a_respelled_code_is_matched_unless_it_is_ambiguous(predicted):
    codes = ["00", "01", "2", "3.0", "4", "04"]
    Path("t.csv").write_text("c,y\n" + "".join(f"{x},{n}.5\n" for n, x in enumerate(codes)) * 20)
    train("--target y --epochs 1 --categorical c")
    wanted = predicted("c\n00\n01\n2\n3.0\n4\n04\nnew\nnew\n")
    assert len({x for (x,) in wanted[1:]}) == 7
    assert predicted("c\n0\n1\n2.0\n3\n4\n04\n4.0\n2.5\n") == wanted
    assert "'0' is read as '00'" in predicted.notes and "'4.0', in 2 of 8" in predicted.notes


def test_the_training_table_settles_a_doubtful_number_only_in_a_file_like_it(predicted, failure):
    Path("t.csv").write_text("x;z;y\n0,5;a;0,5\n1,5;a;1,5\n2000;b;9,5\n-1;b;2,5\n")
    train("--target y --epochs 1 --missing -1")
    small, large = predicted("x,z\n1.25,a\n"), predicted("x,z\n1250,a\n")
    assert predicted("x;z\n1,250;a\n") == predicted("x,z\n1.250,a\n") == small != large
    assert predicted("x;z\n1.250;a\n") == large
    assert predicted("x;z\n-1;a\n") == predicted("x;z\n;a\n")
    Path("tabs.csv").write_text("x\tz\n1,250\ta\n")
    assert "--decimal" in failure(["predict", "run", "tabs.csv"])


def test_one_feature_with_dates_and_gaps(predicted):
    days = (f"2024-01-{n:02},{n}.5\n" for n in range(1, 9))
    Path("t.csv").write_text("day,y\n" + "".join(days))
    train("--target y --epochs 9 --lr 0.05")
    header, blank, first, same, other, last = predicted(
        'day\n\n2024/01/02\n2024-01-02T00:00Z\n2024-01-07\n""\n'
    )
    assert_close([header, first, blank], [header, same, last])
    assert len({blank[0][:5], first[0][:5], other[0][:5]}) == 3


def test_a_cell_is_not_taken_for_the_header():
    Path("t.csv").write_text('a\nx\n"a, b"\na, b\n')
    assert Table("t.csv", Reading(), expected=["a"]).cells == {"a": ("x", "a, b", "a, b")}


def test_classes_come_with_probabilities_and_stay_text(predicted):
    labels = ["-1", "007", "=1+1", "\x1b[2Jé", 'a,"b"\nc']
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["x", "@y"], *[(f"k{n}", y) for n, y in enumerate(labels)] * 4])
    train("--target @y --epochs 30 --lr 0.05")
    header, *rows = predicted("x\nk0\nk1\nk2\nk3\nk4\n")
    assert [row[0] for row in rows] == ["-1", "007", "'=1+1", r"\x1b[2Jé", labels[4]]
    assert header[:3] == ["'@y", "probability_-1", "probability_007"] and len(header) == 6
    assert "\x1b" not in predicted.text
    for row in rows:
        chances = np.array(row[1:], float)
        assert chances.sum() == pytest.approx(1)
        assert header[1 + chances.argmax()] == f"probability_{row[0].lstrip(chr(39))}"

    done = subprocess.run(
        [sys.executable, "-m", "singe", "predict", "run", "new.txt"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert (done.stdout, done.stderr) == (predicted.text.encode(), b"")


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *[(text, text) for text in ("-3", "-1.5e-3", "+2", "a=b", "'a", "a\u00a0b", "007")],
        *[(text, f"'{text}") for text in ("=A1", "+a", "-", "-1+2", "@x", "'=A1", "\uff1d1")],
        ("\tx", '"\'\tx"'),
        ("\rx", r"'\rx"),
        (" =1", "' =1"),
        ("a;=1", '"a;=1"'),
        ("a ", '"a "'),
        ("\x9b\u202e\ud800", r"\x9b\u202e\ud800"),
    ],
    ids=ascii,
)
def test_a_cell_is_harmless(text, cell):
    assert output.cell(text) == cell


def test_out_is_written_whole_and_never_over_an_input(rents, predicted, failure, monkeypatch):
    predicted(NEW)
    expected, command = predicted.text, ["predict", "run", "new.txt", "--out"]
    assert predicted(NEW, "--out", "sub/out.csv") == []
    assert Path("sub/out.csv").read_text() == expected
    assert main(["train", "flats.csv", "--target", "rent", "--epochs", "1", "--out", "here"]) == 0
    os.link("new.txt", "link.csv")
    for name in ("sub/../new.txt", "link.csv", "flats.csv", "here/best.safetensors"):
        assert "would be lost" in failure(["predict", "here", *command[2:], name])
    assert "is not a file" in failure([*command, "sub"])

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("singe.core.files.sync", full_disk)
    Path("new.txt").write_text("area,zone\n1,01\n")
    assert "cannot write" in failure([*command, "sub/out.csv"])
    assert [path.read_text() for path in Path("sub").iterdir()] == [expected]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("areas,zone\n1,01\n", "1 column that the model was trained on: 'area'. Is 'areas' meant"),
        ("AREA,Area,zone\n1,2,01\n", "1 column that the model was trained on: 'area'."),
        ("a,b\n1,2\n", "2 columns that the model was trained on: 'area', 'zone'."),
        ("area,zone\n1,01\nbig,01\n", "line 3, column 'area': 'big' is not a finite number"),
        ("area,zone\n1,01\n2\n", "line 3"),
        ("", "is empty"),
    ],
)
def test_a_table_that_does_not_fit_gets_one_line(rents, failure, content, cause):
    Path("new.csv").write_text(content)
    assert cause in failure(["predict", "run", "new.csv"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"singe_predictor_format": 2}, "Upgrade singe"),
        ({"features": {"area": "colour"}}, "predictor.json is damaged"),
        ({"classes": ["a", "b"]}, "predictor.json cannot be used"),
        ({"model": {"version": 1}}, "predictor.json cannot be used"),
    ],
)
def test_a_damaged_description_gets_one_line(rents, failure, change, cause):
    path = rents / "predictor.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in failure(["predict", "run", "flats.csv"])


def test_a_table_run_takes_one_table(rents, failure):
    assert "takes one table" in failure(["predict", "run", "flats.csv", "flats.csv"])
