import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from singe import data

SCRIPT = str(Path(__file__).parents[2] / "examples" / "fine_tune_hub.py")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "not", "very", "good", "bad", "film"]


def run(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [SCRIPT, "reviews.csv", "--model=bert", *arguments])
        runpy.run_path(SCRIPT, run_name="__main__")


@pytest.fixture(autouse=True)
def _reviews_and_bert(tmp_path, monkeypatch):
    """Counting words cannot tell that "not bad" is praise."""
    monkeypatch.chdir(tmp_path)
    draws = np.random.default_rng(1).integers(0, [2, 2, 4], (900, 3))
    rows = [f"{WORDS[5 + a]} {WORDS[7 + b]}{' film' * n},{'ab'[a ^ b]}\n" for a, b, n in draws]
    Path("reviews.csv").write_text("text,label\n" + "".join(rows))
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "initializer_range": 0.2}
    config = transformers.DistilBertConfig(vocab_size=len(WORDS), dropout=0.0, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained("bert")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained("bert")


def test_a_broken_run_ends_with_the_same_folder_and_beats_naive_bayes(capsys, monkeypatch):
    options, epoch = ("--epochs=15", "--lr=0.01"), data.DataLoader.epoch
    run(*options, "--out=whole")
    tuned, bayes = map(float, re.findall(r"^  \D+([\d.]+)%$", capsys.readouterr().out, re.M))
    assert tuned > 95 and bayes < 80

    def breaking(self, number, **start):
        return epoch(self, number, **start) if number < 3 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(data.DataLoader, "epoch", breaking)
        run(*options, "--out=broken")
    capsys.readouterr()
    run(*options, "--out=broken")
    assert re.search(r"^epoch (\d+)/", capsys.readouterr().out, re.M)[1] == "3"
    files = [Path(out, "model", "model.safetensors").read_bytes() for out in ("whole", "broken")]
    assert files[0] == files[1]


def test_a_missing_column_is_explained():
    with pytest.raises(SystemExit, match="has no column 'stars'"):
        run("--label=stars")
