import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from tokenizers.processors import TemplateProcessing

import singe
from singe import models, nn

SCRIPT = str(Path(__file__).parents[2] / "examples" / "lora_minilm.py")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "not", "very", "good", "bad", "film", "book"]


def run(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [SCRIPT, "reviews.csv", *arguments])
        return runpy.run_path(SCRIPT, run_name="__main__")


@pytest.fixture(autouse=True)
def _reviews_and_bert(tmp_path, monkeypatch):
    """A label is an exclusive or of two words, which a head on the untuned encoder cannot learn."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    lines = ["text,label"]
    for negated, bad, extra in rng.integers(0, [2, 2, 3], (400, 3)):
        words = ["not" if negated else "very", "bad" if bad else "good", *["film"] * extra]
        lines.append(f"{' '.join(words)},{'blame' if negated != bad else 'praise'}")
    Path("reviews.csv").write_text("\n".join(lines))

    config = models.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=16,
        initializer_range=0.2,  # the default suits a far wider model
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    singe.save(config.init(), "bert/model.safetensors")
    config.save("bert/config.json")
    tokenizer = Tokenizer(WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = Whitespace()
    tokenizer.post_processor = TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    tokenizer.save("bert/tokenizer.json")


def test_the_adapters_learn_what_the_frozen_encoder_cannot_and_are_saved(capsys):
    script = run("--model=bert", "--epochs=8", "--lr=0.01")
    output = capsys.readouterr().out
    tuned, frozen = map(float, re.findall(r"^  \D+([\d.]+)%$", output, re.MULTILINE))
    assert "80 held-out rows" in output and tuned > 95 and frozen < 85

    folder = Path(re.search(r"safetensors in (.*)", output)[1])
    metadata = singe.load(folder / "merged.safetensors").metadata
    assert metadata == {"classes": ["blame", "praise"], "base": "bert", "max_tokens": 48}
    base = script["Classifier"](models.pretrained("bert"), nn.Linear(16, 2)).valid()
    merged = singe.load(folder / "merged.safetensors", like=base)
    adapted = nn.add_lora(base, "*.query", "*.value").unfreeze("head")
    adapters = singe.load(folder / "adapters.safetensors", like=nn.lora_state(adapted))

    ids = singe.tensor([[2, 3, 5, 0, 0], [2, 3, 6, 7, 0]])  # "not good" and "not bad film"
    logits = merged((ids, ids > 0))
    assert logits.argmax(-1).tolist() == [0, 1]
    np.testing.assert_allclose(adapted.replace(adapters)((ids, ids > 0)), logits, atol=1e-3)
    np.testing.assert_allclose(merged((ids[:1, :3], ids[:1, :3] > 0)), logits[:1], atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model=./elsewhere"], "'./elsewhere' is neither a folder nor a name"),
        (["--model=bert", "--label=stars"], "reviews.csv has no column 'stars'"),
        (["--model=bert"], "cannot read the tokenizer.json of bert"),
    ],
    ids=["model", "column", "tokenizer"],
)
def test_bad_input_is_explained(arguments, message):
    Path("bert/tokenizer.json").unlink()
    with pytest.raises(SystemExit, match=message):
        run(*arguments)
