import math
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import singe

SCRIPT = str(Path(__file__).parents[2] / "examples" / "char_gpt.py")
WORDS = ["café", "mild", "boxy", "punk"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments])
        return runpy.run_path(SCRIPT, run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


def test_it_learns_to_spell_and_samples_with_one_program(run, capsys):
    # A length that gives whole batches, since each other shape is another program to compile.
    text = " ".join(np.random.default_rng(0).choice(WORDS, 2000))[:9104]
    Path("words.txt").write_text(text, encoding="utf-8")
    sizes = ["--width=16", "--layers=1", "--context=8", "--epochs=10"]
    names = run("words.txt", *sizes, "--prompt= bo", "--length=100", "--temperature=0.3")

    output = capsys.readouterr().out
    sample, results = output.split("\n\nHeld-out")
    *words, _ = sample.splitlines()[-1].split()
    assert words[0] == "boxy" and len(words) == 20 and set(words) == set(WORDS)
    assert names["advance"].compilations == 1
    # One character in five is a choice of four. Less would mean that the answer was seen.
    entropy = math.log(4) / 5
    gpt, ngram = map(float, re.findall(r"\d\.\d+", results))
    assert gpt == pytest.approx(entropy, abs=0.05) and ngram == pytest.approx(entropy, abs=0.02)


def test_a_run_is_not_continued_with_another_alphabet(run):
    singe.set_default_device("numpy")
    command = "text.txt", "--width=8", "--layers=1", "--context=4", "--epochs=1", "--out=run"
    Path("text.txt").write_text("abc" * 40)
    run(*command, "--length=1")
    Path("text.txt").write_text("abd" * 40)
    with pytest.raises(SystemExit, match="alphabet"):
        run(*command)


@pytest.mark.parametrize("ending", ["abracadab", "rrrab", "dd"])
def test_the_baseline_gives_a_distribution(ending):
    loss = runpy.run_path(SCRIPT)["ngram_loss"]
    known = "abracadabra" * 3 + ending
    chances = [math.exp(-loss(known + char, len(known))) for char in "abcdr"]
    assert sum(chances) == pytest.approx(1) and max(chances) > min(chances) > 0


@pytest.mark.parametrize(
    ("content", "option", "message"),
    [
        (None, "--epochs=1", "cannot read text.txt"),
        (b"caf\xe9 " * 200, "--epochs=1", "cannot read text.txt as UTF-8"),
        (b"short", "--epochs=1", "text.txt has 5 characters"),
        (b"ab" * 400, "--prompt=abc", "the prompt has 'c'"),
        (b"ab" * 400, "--temperature=0", "--temperature must be above 0"),
        (b"ab" * 400, "--width=20", "multiple of 8"),
    ],
    ids=["missing", "latin-1", "short", "prompt", "temperature", "width"],
)
def test_bad_input_is_named(run, capsys, content, option, message):
    if content:
        Path("text.txt").write_bytes(content)
    with pytest.raises(SystemExit):
        run("text.txt", option)
    assert message in capsys.readouterr().err
