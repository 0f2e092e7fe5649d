import codecs
import csv
import gzip
import io
import math
import pickle
import random
import re

import pytest

import singe
from singe import data
from singe.core.errors import FormatError, SingeWarning
from singe.data.sources import compression
from singe.data.sources.tables import CSV, rows

CLEAN = 'id,name,price\n1,Zoë,1234.5\n2,"Roe, Ann",0.25\n3,Bo,\n'
SEMICOLONS = "id;name;price\n1;Zoë;1234.5\n2;Roe, Ann;0.25\n3;Bo;\n"
COMMAS = SEMICOLONS.replace(".", ",")
ROWS = [
    {"id": 1, "name": "Zoë", "price": 1234.5},
    {"id": 2, "name": "Roe, Ann", "price": 0.25},
    {"id": 3, "name": "Bo", "price": None},
]
FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "pipes": SEMICOLONS.replace(";", " | "),
    "sep-line": f"sep=;\n{SEMICOLONS}",
    "sep-line-of-a-rare-mark": f"sep=;\n{SEMICOLONS}".replace(";", "^"),
    "decimal-commas": COMMAS,
    "quoted-decimal-commas": CLEAN.replace("1234.5", '"1234,5"').replace("0.25", '"0,25"'),
    "thousands-commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands-points": COMMAS.replace("1234", "1.234"),
    "thousands-spaces": COMMAS.replace("1234", "1\u202f234"),
    "thousands-apostrophes": SEMICOLONS.replace("1234", "1'234"),
    "exponents": COMMAS.replace("1234,5", "1,2345E+03"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr-cr-lf": CLEAN.replace("\n", "\r\r\n"),
    "no-last-line-end": CLEAN[:-1],
    "ctrl-z": f"{CLEAN}\x1a",
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "title": f"Prices\n{CLEAN}",
    "titles-and-a-gap": f"Prices\nof May\n\n{CLEAN}",
    "padded-title": f"Prices;;\n;;\n{COMMAS}",
    "title-with-a-comma": f"Prices, net\n{COMMAS}",
    "title-with-a-stray-quote": f'"Net" prices\n{CLEAN}',
    "export-details": f"Shop,North\nRows,3\n\n{CLEAN}",
    "padded-export-details": f"Shop,North,\nRows,3,\n{CLEAN}",
    "comment": f"# made by a, b, c and d, in May\n{CLEAN}",
    "column-groups": f"Item,,Money\n{CLEAN}",
    "empty-rows": f"\n\n{CLEAN}".replace("\n2", "\n\n  \n,,\n2") + ",,\n\n",
    "empty-columns-after": CLEAN.replace("\n", ",,\n"),
    "empty-column-before": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "delimiter-after-rows-only": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "delimiter-after-header-only": CLEAN.replace("price", "price,"),
    "spaces": CLEAN.replace("1,Zoë,", " 1 , Zoë , ").replace('"Roe, Ann"', ' "Roe, Ann" '),
    "all-quoted": re.sub(r"([^;\n]*)([;\n])", r'"\1"\2', SEMICOLONS),
    "totals": f"{CLEAN}Total,,1234.75\n",
}


def typed(items):
    """So that 1 differs from 1.0."""
    return [[(name, type(value), value) for name, value in item.items()] for item in items]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_rows(write, form):
    table = CSV(write(FORMS[form]))
    assert typed(table) == typed(ROWS)
    assert table.types == {"id": int, "name": str, "price": float}


def test_windows_1252_is_read_with_a_warning_unless_it_is_given(write):
    path = write(CLEAN.encode("cp1252"))
    with pytest.warns(SingeWarning, match=r"table\.csv.*Windows-1252.*encoding=") as caught:
        assert typed(CSV(path)) == typed(ROWS)
    assert [warning.filename for warning in caught] == [__file__]
    assert typed(CSV(path, encoding="cp1252")) == typed(ROWS)


@pytest.mark.parametrize(
    "content",
    [
        "a\nЖизнь\n".encode("cp1251"),
        "a\n北京\n".encode("gbk"),
        "a\né\n".encode() + b"\xe9\n",
        codecs.BOM_UTF8 + b"a\n\xe9\n",
    ],
)
def test_other_scripts_and_mixed_encodings_are_never_misread_silently(write, content):
    with pytest.warns(SingeWarning, match="encoding=.*'cp1251'"):
        CSV(write(content))


def test_null_and_na_are_text(write):
    table = CSV(write('\ufefftext,y\r\nnull,0\r\nNA,1\r\n"a,b",2\r\n'))
    (batch,) = data.DataLoader(table, batch_size=3)
    assert batch["text"] == ["null", "NA", "a,b"]
    assert (batch["y"].dtype, batch["y"].numpy().tolist()) == (singe.int64, [0, 1, 2])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", "+3", "\u22124", "0", ""], [1, -2, 3, -4, 0, None]),
        (["1", "2.", ".5", "1e3", "-inf"], [1.0, 2.0, 0.5, 1000.0, -math.inf]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (['"1,234"', '"1,234,567"'], [1234, 1234567]),
        (['"1,234"', '"0,125"'], [1.234, 0.125]),
        (["9" * 30, str(2**53 + 1)], [10**30 - 1, 2**53 + 1]),
        (["9" * 5000, "8" * 5000], None),
        (["01234", "98765"], None),
        (["cafe\u0301", "caf\xe9", "the\u0301"], ["caf\xe9", "caf\xe9", "the\u0301"]),
        (["Nan", "Inf"], None),
        (["1_000", "0x10", "٣", "true", "1e999", "2024-01-02"], None),
        (["10.100.200.250", "10.100.200.251"], None),
        (
            ['" a "', '"two\r\nlines"', '"5"" nail"', '5" nail'],
            [" a ", "two\nlines", *['5" nail'] * 2],
        ),
        (["x" * 1_000_000, '"' + "y,\n" * 300_000 + '"'], ["x" * 1_000_000, "y,\n" * 300_000]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_whole_column_has_one_type(write, cells, values):
    table = CSV(write("key,x\n" + "".join(f"k,{cell}\n" for cell in cells)))
    assert typed(table) == typed({"key": "k", "x": value} for value in values or cells)


def test_the_last_of_many_rows_counts_for_the_type(write):
    assert CSV(write("x,y\n" + "1,1\n" * 5000 + "0.5,007\n")).types == {"x": float, "y": str}


@pytest.mark.parametrize(
    ("content", "options", "columns"),
    [
        ("x\n1\n2\n", {}, {"x": [1, 2]}),
        ('"x"\n"1"\n""\n"2,000.5"\n', {}, {"x": [1.0, 2000.5]}),
        ('"x"\n"a"\n"b, c"\n', {}, {"x": ["a", "b, c"]}),
        ("# from\n# a shop\nx\n1\n", {}, {"x": [1]}),
        ("x\n1,5\n2,25\n", {}, {"x": [1.5, 2.25]}),
        ("x;\n1,5;\n2;\n", {}, {"x": [1.5, 2.0]}),
        ("Report\n\nx\n1\n2\n", {}, {"x": [1, 2]}),
        ("x\n\n1\n2\n", {}, {"x": [1, 2]}),
        ("x\nyes, please\nno\na; b\nmaybe\n", {}, {"x": ["yes, please", "no", "a; b", "maybe"]}),
        ("x\na, b\nc, d\n", {"skip": 0}, {"x": ["a, b", "c, d"]}),
        ("1,5\n2,5\n", {"columns": ["x"]}, {"x": [1.5, 2.5]}),
        ("a,b\n", {}, {"a": [], "b": []}),
        (",a\n0,x\n1,y\n", {}, {"column_1": [0, 1], "a": ["x", "y"]}),
        ("a,,c\n1,2,3\n", {}, {"a": [1], "column_2": [2], "c": [3]}),
        ("a,b,\n1,2,\n3,4,x\n", {}, {"a": [1, 3], "b": [2, 4], "column_3": [None, "x"]}),
        ("a,\n1,2\n3,4\n", {}, {"a": [1, 3], "column_2": [2, 4]}),
        ('"net\n price ",cafe\u0301\n1,2\n', {}, {"net price": [1], "café": [2]}),
        ("land,2019,2020\nPeru,5,6\n", {}, {"land": ["Peru"], "2019": [5], "2020": [6]}),
        ("0,1,2\n5,6,7\n", {}, {"0": [5], "1": [6], "2": [7]}),
        ("a,7\nx,5\n", {"skip": 0}, {"a": ["x"], "7": [5]}),
        ("net, EUR;n\n1,5;3\n2,5;4\n", {}, {"net, EUR": [1.5, 2.5], "n": [3, 4]}),
        ("a,b\nx;y;z,1\nu;v;w,2\n", {}, {"a": ["x;y;z", "u;v;w"], "b": [1, 2]}),
        ("a;b\n1.234;0,5\n", {}, {"a": [1234], "b": [0.5]}),
        ("a;b\n1,234;0,5\n", {}, {"a": [1.234], "b": [0.5]}),
        ("a;b\n1,234;x\n", {"decimal": ","}, {"a": [1.234], "b": ["x"]}),
        ("a;b\n1,234;x\n", {"decimal": "."}, {"a": [1234], "b": ["x"]}),
        ("a b\n1 2\n", {"delimiter": " "}, {"a": [1], "b": [2]}),
        ("a\x1fb\n1\x1f2\n", {"delimiter": "\x1f"}, {"a": [1], "b": [2]}),
        ("a\n1\n\x1a", {}, {"a": [1]}),
        ("MZ,rooftype\n1,2\n", {}, {"MZ": [1], "rooftype": [2]}),
        ("rooftype\n1\n", {}, {"rooftype": [1]}),
        ("x\nЖизнь\n".encode("cp1251"), {"encoding": "cp1251"}, {"x": ["Жизнь"]}),
        ("1,x\n2,y\n", {"columns": ["a", "b"]}, {"a": [1, 2], "b": ["x", "y"]}),
        ("Report\n1;x\n", {"columns": ["a", "b"]}, {"a": [1], "b": ["x"]}),
        ("x,\ny,2\n", {"columns": ["a", "b"]}, {"a": ["x", "y"], "b": [None, 2]}),
        ("A,B\n1,x\n", {"columns": ["a", "b"]}, {"a": [1], "b": ["x"]}),
        ("a,a\n1,2\n", {"columns": ["a", "b"], "skip": 1}, {"a": [1], "b": [2]}),
        (
            "a,b\nNA,NA\n,\n1,\n,x\n",
            {"missing": ["NA"]},
            {"a": [None, 1, None], "b": [None, "", "x"]},
        ),
        ("a,b\n007,1.0\n", {"types": {"a": int, "b": int}}, {"a": [7], "b": [1]}),
        ("a,b\n1,2\n", {"types": {"a": str, "b": float}}, {"a": ["1"], "b": [2.0]}),
        ("a,b\nx,1\ny,2\ntotal,9\n", {}, {"a": ["x", "y", "total"], "b": [1, 2, 9]}),
    ],
)
def test_layouts_and_options(write, content, options, columns):
    table = CSV(write(content), **options)
    assert list(table.types) == list(columns)
    expected = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    assert typed(table) == typed(expected)


def test_types_and_decimal_are_passed_on(write):
    train = CSV(write("zip;price;n\n01234;0,5;1\n"))
    test = CSV(write("zip;price;n\n98765;1,250;\n"), types=train.types, decimal=train.decimal)
    assert typed(test) == typed([{"zip": "98765", "price": 1.25, "n": None}])
    assert test.types == train.types


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('a,b\nx,7\ny,"1,234"\n', {}, "line 3, column 'b': '1,234' is 1234 if .* 1.234 if"),
        ("a;b\nx;1.234\n", {}, "line 2, column 'b': '1.234' .* decimal="),
        ('a,b\n1.234,"1,5"\n', {}, "line 2, column 'a': '1.234' .* decimal="),
        ("a;b\n1.5;2,5\n", {}, "column 'a' has '1.5', but .* column 'b' has '2,5'"),
        ("a,b,c\n1,2,3\n4,5\n", {}, "line 3, column 'c': .* after 2 of the 3 columns"),
        ("a,b,c\n1,2\n3,4\n5,6\n", {}, "line 2, column 'c'"),
        ("a,b\n1\n2\n3\n", {}, "line 2, column 'b'"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 2, column 3: '3' lies beyond the 2 columns"),
        ("a,b\nx,y,z\nu,v,w\n", {}, "line 2, column 3: 'z'"),
        ("a,b\nx,1\nu,v,w\ny,2\nz,3\n", {}, "line 3, column 3: 'w'"),
        ('a,b\n"1\n2",3\n\n4,5,6\n', {}, "line 5, column 3"),
        ("a,b,\n1,2\n3,4,5\n", {}, "line 2, column 3"),
        ("1,2,3\n", {"columns": ["a", "b"]}, "line 1, column 3: .* columns="),
        ('a,b\n1,"open\n2,x\n', {}, "line 2, column 2: the quote that opens '\"open'"),
        ('a,b\n1,"big" dog\n', {}, "line 2, column 2: the quote"),
        ("a,b,a\n1,2,3\n", {}, "line 1, column 3: an earlier column is called 'a' too"),
        ("3,news\n4,sport\n", {}, r"line 1, column 1: '3' looks like a value.*columns=\["),
        ("1\n2\n3\n", {}, "line 1, column 1: '1' looks like a value"),
        ("Report\n\nname\nAnn\n", {}, "line 1: 'Report' may be .* skip=0 or skip=2"),
        ("text\nyes\nno\na, b\nc, d\n", {}, "line 1: 'text' may be"),
        ("text\nhello, you\nbye, you\nsee, you\n", {}, "line 1: 'text' may be"),
        ("a,b;c\nx,y;z\n", {}, "line 1: cells may be separated by ';' or by ','"),
        ("title\n" * 60 + "a,b\n" + "1,2\n" * 200, {}, "no header in its first 50 rows"),
        ("a\n1\n1.5\n", {"types": {"a": int}}, "line 3, column 'a': '1.5' is not an int"),
        ("a\n1\nx\n", {"types": {"a": float}}, "line 3, column 'a': 'x' is not a number"),
        (f"a\n1.5\n{'9' * 400}\n", {}, "line 3, column 'a': .* range of a float"),
        ("Price\n1\n", {"types": {"prize": int}}, "no column 'prize'.* Did you mean 'Price'"),
        ("a\n1\n", {"skip": 2}, "no rows after line 2"),
        (",,\n,,\n", {}, "no rows"),
        ("", {}, "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", {}, "is empty"),
        (b"a\n\xc3\xa9\n\xe9\n", {"encoding": "utf-8"}, "line 3: .* 0xe9 is not valid utf-8"),
        (codecs.BOM_UTF8 + b"a\n\xe9\n", {"encoding": "utf-8-sig"}, "line 2: the byte 0xe9"),
        ("a\nb\n".encode("utf-16")[:-1], {}, "line 2: .* utf-16"),
        ("a\nあ、\n".encode("shift_jis"), {}, "line 2: .* encoding="),
        (b"PK\x03\x04", {}, "spreadsheet"),
        ("<!DOCTYPE html>\n<p>Not found", {}, "HTML"),
        (bytes(range(1, 256)), {}, "not a text file"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-5], {}, "incomplete gzip"),
        ("a," * 1_000_001, {}, "line 1 has over 1,000,000 columns"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_wrong_or_unclear_is_named(write, content, options, message):
    with pytest.raises(FormatError, match=rf"table\.csv.*{message}"):
        CSV(write(content), **options)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "n/a", "n/a"], "line 3, column 'x': 'n/a' is not a number"),
        (["1", "1", "(2)"], r"line 4, column 'x': '\(2\)' is not a number"),
        (["1,5", "?"], r"line 3, column 'x': '\?' is not a number"),
        (["1", "2-", "3-"], "line 3, column 'x': '2-' is not a plain number"),
        (["1.5", "2,5"], "line 3, column 'x': '2,5' is not a number"),
        (["1.5 kg", "2 kg"], "line 2, column 'x': '1.5 kg' is not a plain number"),
        (["$1", "$2.50"], r"line 2, column 'x': '\$1' is not a plain number"),
    ],
)
def test_numbers_that_end_up_as_text_get_a_warning(write, cells, message):
    path = write("key;x\n" + "".join(f"k;{cell}\n" for cell in cells))
    with pytest.warns(SingeWarning, match=message):
        assert [row["x"] for row in CSV(path)] == cells
    assert [row["x"] for row in CSV(path, types={"x": str})] == cells


@pytest.mark.parametrize(
    "options",
    [
        {"columns": "abc"},
        {"columns": ["a", "a", "b"]},
        {"columns": {"a", "b", "c"}},
        {"columns": []},
        {"types": [int]},
        {"types": {"id": bool}},
        {"missing": "NA"},
        {"missing": [-1]},
        {"delimiter": "::"},
        {"delimiter": "'", "quote": "'"},
        {"quote": ""},
        {"quote": False},
        {"decimal": ";"},
        {"encoding": "klingon"},
        {"skip": -1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_wrong_argument_is_named(write, options):
    with pytest.raises(singe.SingeError, match=next(iter(options))):
        CSV(write(CLEAN), **options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(OSError, match=r"cannot read .*gone\.csv"):
        CSV(tmp_path / "gone.csv")


def test_gzip_may_not_unpack_without_bound(write, monkeypatch):
    monkeypatch.setattr(compression, "ALWAYS_UNPACKED", 1000)
    with pytest.raises(FormatError, match="unpacks to over 100 times"):
        CSV(write(gzip.compress(b"a\n" * 1_000_000)))


def test_items_are_copies_and_the_file_is_not_needed_again(write):
    path = write(CLEAN)
    table = CSV(path)
    path.unlink()
    table[0]["id"] = 9
    assert list(pickle.loads(pickle.dumps(table))) == ROWS
    assert table[-1] == ROWS[2]
    batches = data.DataLoader(table, batcher=lambda items: items[0]["name"], workers=3)
    assert list(batches) == [row["name"] for row in ROWS]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_cells_are_split_as_the_standard_library_wrote_them(delimiter):
    rng = random.Random(0)
    written = [
        ["a" + "".join(rng.choices('b ,;\t|"\n\\é', k=rng.randrange(6))) + rng.choice('z"')] * 3
        for _ in range(500)
    ]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(written)
    assert [row.cells for row in rows.split(file.getvalue(), delimiter, "file")] == written


@pytest.mark.parametrize("above", ["Prices\n", "# by Ann\n# in May\n", "Prices\nof May\n\n"])
@pytest.mark.parametrize("mark", ",;\t")
def test_a_title_above_a_header_with_no_rows_is_not_taken_for_a_column(write, above, mark):
    path, skip = write(f"{above}id{mark}name\n"), above.count("\n")
    with pytest.raises(FormatError, match=f"line 1: .* Give skip=0 or skip={skip}"):
        CSV(path)
    assert (list(CSV(path, skip=skip).types), len(CSV(path, skip=skip))) == (["id", "name"], 0)
    assert list(CSV(path, skip=0)[-1].values()) == [f"id{mark}name"]


@pytest.mark.parametrize("last", ["Roe, Ann", '"Roe,Ann"', "Bo\nRoe,Ann", "1,5"])
def test_a_single_column_may_end_with_a_comma_in_it(write, last):
    assert list(CSV(write(f"name\n{last}\n")).types) == ["name"]


def test_a_column_that_the_file_lacks_is_shown_beside_its_header(write):
    with pytest.raises(FormatError, match=r"no column 'price'.* has 'a', 'b'\.$"):
        CSV(write("a,b\n1,2\n"), types={"price": float})
    with pytest.raises(FormatError, match=r"has 'a', .* 'j' and more\.$"):
        CSV(write(",".join("abcdefghijk") + "\n" + ",".join("1" * 11)), types={"price": float})
