"""Stray quotes, and cells with runs of blanks between them."""

import pytest

from singe.core.errors import FormatError, SingeWarning
from singe.data.sources.tables import CSV


def cells(table):
    return [list(row.values()) for row in table]


def text_of(rows, mark):
    return "".join(f"{mark.join(map(str, row))}\n" for row in rows)


@pytest.mark.parametrize("mark", "\t,;|")
@pytest.mark.parametrize(
    "rows",
    [
        [["ham", '"Hello'], ["spam", "Win"]],
        [["ham", '"Hello" she said'], ["spam", "Win"]],
        [["ham", '"Hello'], ["spam", 'Say "yes" now']],
        [['"ham', 'Hello"'], ["spam", "Win"]],
        [["ham", '"Hello'], ['spam"', "Win"]],
    ],
)
def test_the_error_for_a_stray_quote_names_the_way_round(write, rows, mark):
    path = write(text_of([["label", "text"], ["ham", "Hi"], *rows], mark))
    with pytest.raises(FormatError, match=r"line 3.*quote=None"):
        CSV(path)
    assert cells(CSV(path, quote=None)) == [["ham", "Hi"], *rows]


@pytest.mark.parametrize("mark", "\t,;|")
@pytest.mark.parametrize(
    "rows",
    [
        [["ham", '"Hello'], ["spam", "Win"], ["ham", 'Bye"'], ["ham", "Hi"]],
        [['"Hello', 1], ["Win", 2], ['a nail of 5"', 3], ["Hi", 4]],
    ],
)
def test_rows_that_two_stray_quotes_merge_get_a_warning(write, rows, mark):
    path = write(text_of([["a", "b"], *rows], mark))
    with pytest.warns(SingeWarning, match=r"line 2: .* line 4.*quote=None"):
        assert len(CSV(path)) == 2
    assert cells(CSV(path, quote=None)) == rows
    assert len(CSV(path, quote='"')) == 2


@pytest.mark.parametrize(
    "content",
    [
        'id\ttext\n1\t"two\nlines"\n',
        'id,text\n1,"two\nlines,really"\n',
        'name,address\nAnn,"1 High St\nLondon, UK"\n',
        'text\n"two\nlines"\n',
    ],
)
def test_a_cell_with_line_breaks_gets_no_warning(write, content):
    assert cells(CSV(write(content)))[0][-1] == content.split('"')[1]


def test_another_character_may_be_the_quote(write):
    assert cells(CSV(write("a,b\n'it''s, ok',\"5\n"), quote="'")) == [["it's, ok", '"5']]


ALIGNED = "   x      y   n\n 1.5   -2.0   3\n10.25   3e2  40\n"
NUMBERS = [{"x": 1.5, "y": -2.0, "n": 3}, {"x": 10.25, "y": 300.0, "n": 40}]


@pytest.mark.parametrize("delimiter", [None, "whitespace"])
@pytest.mark.parametrize(
    "content",
    [
        ALIGNED,
        ALIGNED.replace("\n", "  \r\n\r\n"),
        "x y n\n1.5 -2.0 3\n10.25 300.0 40\n",
        ALIGNED.replace(".", ","),
        f"# by Ann, Bo and Cy\n{ALIGNED}",
        f"Results\n{ALIGNED}",
        f"Results of 2024 by far\n{ALIGNED}",
        f"Results of May\n\n{ALIGNED}",
        f"# by Ann\n# made in May 2024\n{ALIGNED}",
        ALIGNED.replace("x      y   n", '"x" "y" "n"'),
    ],
)
def test_numbers_with_blanks_between_them_are_read(write, content, delimiter):
    assert list(CSV(write(content), delimiter=delimiter)) == NUMBERS


@pytest.mark.parametrize("delimiter", [None, "whitespace"])
@pytest.mark.parametrize("above", ["", "# x y n\n", "Some results\n", "x y n\n"])
def test_lined_up_numbers_may_have_no_header(write, above, delimiter):
    path = write(above + ALIGNED.partition("\n")[2])
    assert list(CSV(path, columns=["x", "y", "n"], delimiter=delimiter)) == NUMBERS


def test_lined_up_numbers_are_not_taken_for_a_header(write):
    with pytest.raises(FormatError, match=r"line 1, column 1: .*columns="):
        CSV(write(ALIGNED.partition("\n")[2]))


def test_tabs_are_blanks_and_quotes_keep_blanks(write):
    path = write('mpg \t name\n18.0\t\t"chevy  malibu" \n  15   ""\n9 5"\n')
    assert cells(CSV(path, delimiter="whitespace")) == [
        [18, "chevy  malibu"],
        [15, None],
        [9, '5"'],
    ]
    path = write('a b\n"x y"\n')
    assert cells(CSV(path, delimiter="whitespace", quote=None)) == [['"x', 'y"']]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a  b\n1  2\n3\n4  5\n", {}),
        ("Ann Lee 31\nBo 32\nCy 33\n", {"columns": ["name", "age"]}),
        ("first name  town\nAnn  Rome\nBo  Oslo\n", {}),
        ('a b\n"x"y 1\n', {}),
    ],
)
def test_a_row_with_another_number_of_words_is_an_error(write, content, options):
    with pytest.raises(FormatError, match="line"):
        CSV(write(content), delimiter="whitespace", **options)


@pytest.mark.parametrize(
    "content",
    ["a b\n1 2\n3 4\n", "a b\n1 234\n5 678\n", "name age\nAnn 31\n", "a  b\n1  2\n3\n4  5\n"],
)
def test_a_column_that_may_be_several_gets_a_warning(write, content):
    with pytest.warns(SingeWarning, match="delimiter='whitespace'"):
        (name,) = CSV(write(content)).types
    assert CSV(write(content), types={name: str}).types == {name: str}


@pytest.mark.parametrize(
    "content",
    [
        "full name\nAnn  Lee\nBo Roe\n",
        "item\nNo 1\nNo 2\n",
        "n\n1 234\n5 678\n",
        "home\n12 High  Rd\n4 Low Rd\n",
    ],
)
def test_a_column_with_blanks_in_it_stays_one(write, content):
    assert list(CSV(write(content)).types) == [content.partition("\n")[0]]


def test_a_comma_between_digits_still_separates_cells(write):
    table = CSV(write("Item 1,5\nItem  2,7\n"), columns=["name", "n"])
    assert cells(table) == [["Item 1", 5], ["Item  2", 7]]
