import gzip
import pickle

import pytest

from singe import data
from singe.core.errors import FormatError, SingeWarning
from singe.data.sources.tables import JSONLines

CLEAN = '{"text": "Zoë", "ids": [1, 2]}\n{"text": "b", "ids": [3, 4]}\n'
ROWS = [{"text": "Zoë", "ids": [1, 2]}, {"text": "b", "ids": [3, 4]}]
FORMS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank-lines": f"\n{CLEAN}".replace("\n", "\n \n"),
    "no-last-line-end": CLEAN[:-1],
    "joined-files": "".join(f"\ufeff{line}\n" for line in CLEAN.splitlines()),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-be")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_items(write, form):
    assert list(JSONLines(write(FORMS[form]))) == ROWS


def test_windows_1252_is_read_with_a_warning_unless_it_is_given(write):
    path = write(CLEAN.encode("cp1252"))
    with pytest.warns(SingeWarning, match="Windows-1252.*encoding="):
        assert list(JSONLines(path)) == ROWS
    assert list(JSONLines(path, encoding="cp1252")) == ROWS


def test_any_value_is_kept_exactly(write):
    lines = ['"a\u2028b\x85"', str(10**30), "-Infinity", "null", f'"{"[" * 500}"', str([[]] * 500)]
    values = ["a\u2028b\x85", 10**30, float("-inf"), None, "[" * 500, [[]] * 500]
    assert list(JSONLines(write("\n".join(lines)))) == values


def test_items_are_copies_and_load_in_batches(write):
    items = JSONLines(write(CLEAN))
    items[0]["ids"].append(9)
    (batch,) = data.DataLoader(pickle.loads(pickle.dumps(items)), batch_size=2, workers=2)
    assert (batch["text"], batch["ids"].numpy().tolist()) == (["Zoë", "b"], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{CLEAN}\n{{'a': 1}}", "line 4, column 2: not valid JSON"),
        (CLEAN[:-10], "line 2, column 20: not valid JSON"),
        (CLEAN.replace("\n", ",\n"), "line 1, column 31: .* no commas between"),
        ('[\n  {"a": 1}\n]', "line 1, column 2: .* one whole value on each line"),
        ('[{"a": 1}, {"a": 2}]', "holds one JSON array"),
        ('{"a": {"b": 1, "b": 2}}', "line 1: the key 'b' is given twice"),
        ("[" * 65 + "]" * 65, "line 1: the value nests deeper than 64"),
        ("[" * 1_000_000, "line 1: the value nests deeper than 64"),
        ("9" * 5000, "line 1: .* 5000 digits"),
        ("\n", "is empty"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_wrong_is_named_at_once(write, content, message):
    with pytest.raises(FormatError, match=rf"rows\.jsonl.*{message}"):
        JSONLines(write(content, "rows.jsonl"))
