"""What `singe train` takes from a table, short of training on it."""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from singe.cli import settings
from singe.cli.tables import examples
from singe.cli.tables.table import Table

COUNT = 60
AMOUNTS = [f"{n * 37 % 101}.25" for n in range(COUNT)]
CLEAN = "x,kind,y\n" + "".join(f"{x},{'aé'[n % 2]},{n}.5\n" for n, x in enumerate(AMOUNTS))
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def taken(content, *flags, name="t.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    settings.add_arguments(parser := argparse.ArgumentParser())
    chosen = settings.chosen(parser.parse_args([name, "--target", "y", *flags]))
    return examples.take(Table(name, chosen), chosen)


def table(x=AMOUNTS, y=AMOUNTS):
    """Short lists of cells are repeated."""
    rows = zip((x * COUNT)[:COUNT], y * COUNT, strict=False)
    return "x,y\n" + "".join(f"{a},{b}\n" for a, b in rows)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (GERMAN, ""),
        (f"Report\n\n{GERMAN};;\n".replace("\n", "\r\n").encode("utf-16"), ""),
        (gzip.compress(CLEAN.replace(",", "\t").encode(), mtime=0), ""),
        (CLEAN.replace("é", "e\u0301"), ""),
        (CLEAN.encode("mac_roman"), "--encoding mac_roman"),
        (CLEAN.partition("\n")[2], "--columns x,kind,y"),
        (CLEAN.replace(",", ":"), "--delimiter :"),
        (CLEAN.replace(",", "\t"), r"--delimiter \t --quote none --skip 0 --decimal ."),
        (CLEAN.replace("\n", ",7,u\n").replace("y,7,u", 'y,"a,b",c'), "--ignore a,b --ignore c"),
        (CLEAN.replace("\n", ",7,u\n").replace("y,7,u", "y,a,b"), "--ignore a,b"),
        (CLEAN.replace("\n", ",\n").replace("y,", "y,empty"), ""),
        (CLEAN + "1.5,a,\n2.5,a,NA\noops,a,-999\n", "--missing -999"),
        (
            "".join(
                json.dumps({"x": float(x), "kind": "aé"[n % 2], "y": n + 0.5}) + "\n"
                for n, x in enumerate(AMOUNTS)
            ),
            "",
        ),
    ],
    ids=range(13),
)
def test_every_form_of_a_table_is_the_same_data(content, flags):
    found = taken(content, *flags.split())
    assert found.kinds == {"x": "number", "kind": "category"}
    assert found.features["x"].tolist() == list(map(float, AMOUNTS))
    assert found.features["kind"] == ["a", "é"] * 30
    assert found.targets.tolist() == [n + 0.5 for n in range(COUNT)]
    assert found.fingerprint() == taken(CLEAN).fingerprint()


@pytest.mark.parametrize(
    ("cells", "flags", "classes"),
    [
        (["007", "1.0", "NA", "true"], "", ("1.0", "007", "NA", "true")),
        (["yes", "no", "None"], "", ("no", "None", "yes")),
        (["10", "-1", "2.0", "NA"], "", ("-1", "2.0", "10")),
        (["1", "2", "NA"], "--categorical y", ("1", "2", "NA")),
        (["yes", "no", "NA"], "--missing NA", ("no", "yes")),
        (list(map(str, range(20))), "", tuple(map(str, range(20)))),
        (list(map(str, range(21))), "", None),
        (["0.5", "1.50"], "", None),
        (["0.5", "1.50"], "--task classify", ("0.5", "1.50")),
        (["1", "02"], "--task regress", None),
    ],
)
def test_the_task_follows_from_the_target_and_labels_keep_their_spelling(cells, flags, classes):
    found = taken(table(y=cells), *flags.split())
    assert found.classes == classes
    if classes is None:
        assert found.targets[: len(cells)].tolist() == list(map(float, cells))
    else:
        kept = [cell for cell in (cells * COUNT)[:COUNT] if cell in classes]
        assert [classes[label] for label in found.targets] == kept


def test_a_category_survives_being_saved_by_a_spreadsheet():
    found = taken(table(x=["true", "TRUE", "a b", '" a\u00a0b"', "A b"]))
    assert found.features["x"][:5] == ["true", "true", "a b", "a b", "A b"]


def test_labels_in_json_keep_their_spelling():
    lines = (f'{{"x": {n}, "y": {y}}}\n' for n, y in enumerate(["1.50", "true", '"a"', "null"]))
    assert taken("".join(lines)).classes == ("1.50", "a", "true")


@pytest.mark.parametrize(
    ("cells", "flags", "kind", "note"),
    [
        ([*AMOUNTS[:30], "NA", "n/a", "?", "NaN", " "], "", "number", ""),
        ([*AMOUNTS[:30], "oops"], "--missing oops", "number", ""),
        ([*AMOUNTS[:30], "oops"], "--categorical x", "category", ""),
        ([*AMOUNTS[:30], "007.5"], "", "number", ""),
        (["0", "1", "3+"], "", "category", "line 4, column 'x': '3+' is not a number"),
        (["01", "11"], "", "category", ""),
        ([f"{n:02}" for n in range(30)], "", "category", "'00' has a leading zero"),
        (["01", "11"], "--numeric x", "number", ""),
        (["36 months", "60 months"], "", "category", ""),
        (["2024-02-29", "2025-01-01 10:30", "NA"], "", "time", ""),
        (["2024-02-29", "2025-02-29"], "", "category", "'2025-02-29' is not a date"),
        (["9 Jan 2024", "1-Feb-24"], "", "category", "'9 Jan 2024' is not a date"),
        (["1.2.3", "10.0.0.1", "555-12-3456"], "", "category", ""),
        (["01/02/2024", "03/04/2024"], "", "category", "'01/02/2024' is not a date"),
        ([f"id{n}" for n in range(COUNT)], "", "category", "nearly every row"),
        (list(map(str, range(COUNT))), "", "number", "counts the rows"),
    ],
)
def test_a_column_that_is_not_what_it_seems_gets_a_warning(capsys, cells, flags, kind, note):
    found = taken(table(x=cells), *flags.split())
    notes = capsys.readouterr().err
    assert found.kinds == {"x": kind} and note in notes and bool(notes) == bool(note)
    if kind == "number":
        expected = [float(cell) if cell[0].isdigit() else np.nan for cell in cells]
        np.testing.assert_array_equal(found.features["x"][: len(cells)], expected)


def test_classes_may_be_numbers_that_a_float_cannot_tell_apart():
    codes = [str(10**20 + n) for n in range(3)]
    assert taken(table(y=codes)).classes == tuple(codes)


SHUFFLED = [str(n * 7 % COUNT) for n in range(COUNT)]


@pytest.mark.parametrize(
    ("header", "cells", "flags", "kept"),
    [
        ("", SHUFFLED, "", None),
        ("", SHUFFLED[:30] * 2, "", None),
        ('""', [f'"car {n}"' for n in SHUFFLED], "", None),
        ("Unnamed: 0", SHUFFLED, "", None),
        ("", SHUFFLED, "--numeric column_1", "number"),
        ("column_1", SHUFFLED, "", "number"),
        ("", AMOUNTS, "", "number"),
        ("", ["a", "b"] * 30, "", "category"),
        ("", [f"{1960 + n}-01-01" for n in range(COUNT)], "", "time"),
    ],
)
def test_row_labels_are_no_feature(capsys, header, cells, flags, kept):
    rows = zip([header, *cells], table().splitlines(), strict=True)
    found = taken("".join(f"{label},{row}\n" for label, row in rows), *flags.split())
    assert found.kinds == ({"column_1": kept} if kept else {}) | {"x": "number"}
    assert ("seems to label the rows" in capsys.readouterr().err) == (kept is None)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (table(y=["1", "", "NA", "2"]), "30 rows without a value of 'y' will be left out."),
        (table(y=["1", "2", "NA"]), "t.csv, line 4, which has 'NA'."),
        (table(y=["yes", "no", "Yes"]), "'Yes' and 'yes' are different classes"),
        (table(y=["1", "2", "1.0"]), "'1' and '1.0' are different classes"),
        (CLEAN.encode("cp1252"), "as in --encoding 'cp1252', 'cp1251'"),
        (f"{CLEAN},Total,1800.0\n", "line 62 has totals, and is left out"),
        ('x\ty\n"a\t1\nb"\t2\nc\t3\n', "If they are one row, give --quote '\"'."),
    ],
    ids=range(7),
)
def test_what_is_left_out_or_in_doubt_is_noted(capsys, content, note):
    taken(content)
    assert note in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (CLEAN, "--target knid", "no column 'knid', which --target names. Did you mean 'kind'?"),
        (CLEAN, "--target price", "Its header has 'x', 'kind', 'y'."),
        (CLEAN, "--ignore x,Kind", "no column 'Kind', which --ignore names. Did you mean 'kind'?"),
        (CLEAN, "--ignore y", "which is the target"),
        (CLEAN, "--ignore x --numeric x", "both --ignore and --numeric name 'x'"),
        (CLEAN, "--ignore x,kind", "no column to learn from"),
        (CLEAN, "--categorical y --task regress", "the target of a regression"),
        (CLEAN, "--target kind --task regress", "line 2, column 'kind': 'a' is not a finite"),
        (CLEAN, "--task classify", "60 different values"),
        (CLEAN, "--model mlp", "--model applies only to images"),
        (CLEAN, "--image-size 8", "--image-size applies only to images"),
        (CLEAN, "--pretrained", "--pretrained applies only to images"),
        (CLEAN, "--delimiter ab", "delimiter must be"),
        (CLEAN.replace(",", ":"), "", "Give --delimiter"),
        (CLEAN.partition("\n")[2], "", "with --columns NAME,NAME,.... If this line is the header"),
        (table(x=[*AMOUNTS[:30], "skip=1"]), "", "line 32, column 'x': 'skip=1' is not a number"),
        (table(x=[*AMOUNTS[:30], "inf"]), "", "'inf' is not a number like the rest"),
        (table(y=[*AMOUNTS[:30], "12k"]), "", "column 'y': '12k' is not a number like the rest"),
        (table(x=[f"${x}" for x in AMOUNTS]), "", "'$0.25' is not a plain number"),
        ("x;y\n1,234;a\n", "", "Give --decimal '.' or --decimal ','"),
        ("x,y\n1,2, skip=3\n", "", "'skip=3' lies beyond the 2 columns"),
        ("x,y\n" + "\x01," * 9, "", "as in --encoding 'cp1252'"),
        (table(y=["7"]), "", "is '7' in every row"),
        (table(y=[""]), "", "no values in the target"),
        ("x,y\n", "", "has a header, but no rows"),
        ('{"x": 1, "y": 2}\n[3]\n', "", "line 2: a row of a table must be an object"),
        ('{"x": 1, "y": 2}\n', "--skip 1", "--skip does not apply"),
        ("".join(f'{{"k{n}": 1}}\n' for n in range(999)), "", "too few keys in common"),
    ],
    ids=range(28),
)
def test_a_table_that_cannot_be_used_gets_one_line(failure, content, flags, cause):
    Path("t.csv").write_bytes(content.encode())
    assert cause in failure(["train", "t.csv", "--target", "y", *flags.split()])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("t.csv", "name the column to predict with --target"),
        ("--target y", "--target needs a table"),
        (". --target y", "leave --target out to train on images"),
        ("mnist --target y", "mnist is not a table"),
        ("gone.csv --target y", "cannot read gone.csv"),
        (". --ignore id", "--ignore applies only to a table"),
    ],
)
def test_tables_and_images_are_not_confused(failure, arguments, cause):
    Path("t.csv").write_text(table())
    assert cause in failure(["train", *arguments.split()])
