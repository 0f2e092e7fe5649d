"""Models that transformers writes or publishes give its results."""

import json

import numpy as np
import pytest
import torch
from models.helpers import BERT, GPT2, IDS, LEFT, RIGHT, assert_close, saved
from support.hub import folder_or_skip
from tokenizers import Tokenizer

import singe
from singe import models

TEXTS = ["The ferry leaves at dawn, unless the fog stays over the harbour.", "My name is"]
BERT_VARIANT = {"hidden_act": "relu", "layer_norm_eps": 0.1, "type_vocab_size": 3}
GPT2_VARIANT = {
    "activation_function": "silu",
    "layer_norm_epsilon": 0.1,
    "n_inner": 20,
    "scale_attn_by_inverse_layer_idx": True,
    "scale_attn_weights": False,
    "tie_word_embeddings": False,
}


@pytest.fixture
def transformers():
    import transformers

    return transformers


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def run(theirs, ids, **inputs):
    return theirs(torch.tensor(ids), **{key: torch.tensor(x) for key, x in inputs.items()})


def their_greedy(theirs, ids, mask, count, **options):
    ids, mask = torch.tensor(ids), torch.tensor(mask)
    return theirs.generate(
        ids, attention_mask=mask, max_new_tokens=count, do_sample=False, **options
    ).tolist()


def tokenized(folder, side):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(direction=side)
    rows = tokenizer.encode_batch(TEXTS)
    mask = np.array([row.attention_mask for row in rows])
    assert not mask.all()
    return np.array([row.ids for row in rows]), mask


@pytest.mark.parametrize("changes", [{}, BERT_VARIANT], ids=["usual", "variant"])
def test_bert(transformers, tmp_path, changes):
    theirs = saved(transformers.BertModel, BERT | changes, tmp_path, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = models.pretrained(tmp_path)
    assert_close(model(IDS), run(theirs, IDS).last_hidden_state)
    types = IDS % model.config.type_vocab_size
    for mask in (RIGHT, LEFT):
        expected = run(theirs, IDS, attention_mask=mask, token_type_ids=types)
        states = model(IDS, mask, types)
        assert_close(states, expected.last_hidden_state)
        assert_close(model.pooler(states), expected.pooler_output)


def test_heads_of_pre_training_go_quietly_and_those_of_tasks_warn(transformers, tmp_path):
    theirs = saved(transformers.BertForMaskedLM, BERT, tmp_path / "masked")
    model = models.pretrained(tmp_path / "masked")
    assert model.pooler is None
    assert_close(model(IDS), run(theirs.bert, IDS).last_hidden_state)

    saved(transformers.BertForSequenceClassification, BERT, tmp_path / "tuned")
    with pytest.warns(singe.SingeWarning, match="left out: classifier.bias, classifier.weight"):
        assert models.pretrained(tmp_path / "tuned").pooler is not None

    theirs = saved(transformers.GPT2ForSequenceClassification, GPT2, tmp_path / "scored")
    with pytest.warns(singe.SingeWarning, match=r"model\.safetensors .* out: score\.weight"):
        model = models.pretrained(tmp_path / "scored")
    assert_close(model.features(IDS), run(theirs.transformer, IDS).last_hidden_state)


@pytest.mark.parametrize("changes", [{}, GPT2_VARIANT], ids=["usual", "variant"])
def test_gpt2(transformers, tmp_path, changes):
    theirs = saved(transformers.GPT2LMHeadModel, GPT2 | changes, tmp_path)
    model = models.pretrained(tmp_path, device="numpy")
    assert_close(model(IDS), run(theirs, IDS).logits)
    for mask in (RIGHT, LEFT):
        assert_close(model(IDS, mask), run(theirs, IDS, attention_mask=mask).logits, mask == 1)
    positions = (LEFT.cumsum(1) - 1).clip(0)
    expected = run(theirs, IDS, attention_mask=LEFT, position_ids=positions).logits
    assert_close(model(IDS, LEFT, position_ids=positions), expected, LEFT == 1)

    endless = model.generate(IDS, 12, attention_mask=LEFT).tolist()
    assert endless == their_greedy(theirs, IDS, LEFT, 12, pad_token_id=0)
    end = endless[0][9]
    ended = model.generate(IDS, 12, attention_mask=LEFT, eos_token_id=end).tolist()
    assert ended == their_greedy(theirs, IDS, LEFT, 12, eos_token_id=end, pad_token_id=end)


def test_every_activation(transformers):
    from singe.models.transformer_parts import ACTIVATIONS

    x = torch.linspace(-5, 5, 41)
    for name, make in ACTIVATIONS.items():
        assert_close(make()(singe.tensor(x)), transformers.activations.ACT2FN[name](x), atol=2e-6)


def test_the_defaults_of_the_configs(transformers):
    names = {"Gpt2": "GPT2", "Vit": "ViT"}
    for name in ("Bert", "DistilBert", "Gpt2", "Llama", "ResNet", "Roberta", "Vit"):
        ours = getattr(models, f"{name}Config")().to_dict()
        theirs = json.loads(
            getattr(transformers, f"{names.get(name, name)}Config")().to_json_string(False)
        )
        theirs |= theirs.get("rope_parameters", {})
        given = {key: value for key, value in ours.items() if value is not None}
        assert given == {key: theirs[key] for key in given}


def test_other_names_for_gpt2s_sizes(transformers, tmp_path):
    saved(transformers.GPT2LMHeadModel, GPT2, tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_attention_heads": 4}))
    theirs = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert theirs.config.n_head == 4
    assert_close(models.pretrained(tmp_path)(IDS), run(theirs, IDS).logits)


def test_published_minilm(transformers):
    folder = folder_or_skip("sentence-transformers/all-MiniLM-L6-v2")
    theirs, model = transformers.BertModel.from_pretrained(folder), models.pretrained(folder)
    ids, mask = tokenized(folder, "right")
    expected = run(theirs, ids, attention_mask=mask).last_hidden_state
    compiled = singe.jit(lambda model, *inputs: model(*inputs))
    assert_close(compiled(model, ids, mask), expected, atol=1e-3)
    assert_close(model.to("numpy")(ids[:1]), expected[:1], atol=1e-3)


def test_published_distilgpt2(transformers):
    folder = folder_or_skip("distilbert/distilgpt2")
    theirs, model = transformers.GPT2LMHeadModel.from_pretrained(folder), models.pretrained(folder)
    compiled = singe.jit(lambda model, *inputs: model(*inputs))
    for side in ("right", "left"):
        ids, mask = tokenized(folder, side)
        expected = run(theirs, ids, attention_mask=mask).logits
        assert_close(compiled(model, ids, mask), expected, mask == 1, atol=1e-3)
    expected = their_greedy(theirs, ids, mask, 5, pad_token_id=50256)
    assert model.generate(ids, 5, attention_mask=mask).tolist() == expected
