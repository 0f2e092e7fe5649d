import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import singe
from singe import data

SCRIPT = str(Path(__file__).parents[2] / "examples" / "classify_text.py")
TOPICS = {"1": ["goal", "match"], "2": ["bank", "stock"], "10": ["chip", "robot"]}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(lines, *arguments):
        monkeypatch.chdir(tmp_path)
        Path("news.csv").write_text("\n".join(lines))
        monkeypatch.setattr(sys, "argv", [SCRIPT, "news.csv", *arguments])
        runpy.run_path(SCRIPT, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_it_learns_from_a_sorted_file_with_no_header_and_some_blanks(run):
    rng = np.random.default_rng(0)
    lines = []
    for label, count in zip(TOPICS, (160, 80, 80), strict=True):
        for _ in range(count):
            words = [*rng.choice(TOPICS[label], 3), *["the"] * rng.integers(8)]
            lines.append(f'{label},Today,"{", ".join(rng.permutation(words))}"')
    lines += [",Today,goal", "2,,", "2,?,!"]
    output = run(lines, "--columns", "label", "title", "body", "--text", "title", "body")
    assert "320 of 323 rows" in output and "3 classes" in output and "64 held-out rows" in output
    transformer, bayes, majority = map(float, re.findall(r"^  \D+([\d.]+)%$", output, re.MULTILINE))
    _, _, test = data.split(range(320), [0.7, 0.1, 0.2])
    assert transformer > 95 and bayes > 95
    assert majority == pytest.approx(100 * np.mean([row < 160 for row in test]), abs=0.06)

    record = singe.load(re.search(r"Saved (.*), with", output)[1])
    words, classes = record.metadata["words"], record.metadata["classes"]
    fresh = runpy.run_path(SCRIPT)["Classifier"](len(words), len(classes))
    ids = singe.tensor([[words.index(word) for word in pair * 2] for pair in TOPICS.values()])
    found = singe.from_record(record, like=fresh).valid()(ids).argmax(-1).tolist()
    assert [classes[n] for n in found] == list(TOPICS)


def test_words_keep_their_marks_and_scripts_without_spaces_are_read_by_character():
    words = runpy.run_path(SCRIPT)["WORD"].findall("it's 2好看tv。 अच्छी फिल्म, ดี")
    assert words == ["it", "s", "2", "好", "看", "tv", "अच्छी", "फिल्म", "ด", "ี"]


def test_padding_changes_no_prediction():
    model = runpy.run_path(SCRIPT)["Classifier"](words=9, classes=3).valid()
    padded, bare = model(singe.tensor([[4, 1, 8, 0, 0]])), model(singe.tensor([[4, 1, 8]]))
    np.testing.assert_allclose(padded, bare, atol=1e-5)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["topic,text", "sport,goal"], "news.csv has no column 'label'"),
        (["1,goal", "2,bank"], "no header"),
        (["label,text", *["sport,goal"] * 30], r"'label' needs 2\+ classes"),
        (["label,text", *(f"row{n},goal" for n in range(30))], "10 rows per class"),
    ],
    ids=["column", "header", "one-class", "ids"],
)
def test_bad_input_is_explained(run, lines, message):
    with pytest.raises(SystemExit, match=message):
        run(lines)
