"""What `Bert` and `Gpt2` have in common."""

import numpy as np
import pytest
from models.helpers import BERT, GPT2, IDS, RIGHT, assert_close, bert, gpt2

import singe
from singe import models, nn, optim

both = pytest.mark.parametrize("make", [bert, gpt2])


@both
def test_padding_changes_nothing_however_the_mask_is_given(make):
    model = make()
    padded = model(singe.tensor(IDS), singe.tensor(RIGHT))
    assert_close(padded[1:2, :4], model(IDS[1:2, :4]))
    for mask in (RIGHT == 1, RIGHT.tolist(), RIGHT.astype(np.float32), RIGHT.astype(np.uint8)):
        assert_close(model(IDS.tolist(), mask), padded, atol=0)
    assert_close(model(IDS.astype(np.uint16), RIGHT), padded, atol=0)
    assert np.isfinite(model(IDS, RIGHT * 0).numpy()).all()


@both
@pytest.mark.parametrize("device", ["numpy", "torch"])
def test_arrays_go_to_the_models_device(make, device):
    model = make()
    assert_close(model.to(device)(IDS, RIGHT), model(IDS, RIGHT))


@both
def test_it_learns_compiled(make):
    @singe.jit
    def step(model, optimizer, ids, mask):
        loss = nn.cross_entropy(model(ids, mask), ids % 16, axis=-1)
        return *optimizer.step(model, loss.backward()), loss

    start = model = make(**{"n_layer" if make is gpt2 else "num_hidden_layers": 1}).config.init()
    optimizer, losses = optim.Adam(lr=0.03).init(model), []
    for _ in range(30):
        model, optimizer, loss = step(model, optimizer, IDS, RIGHT)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2 and step.compilations == 1
    before = start.parameters()
    unmoved = [path for path, x in model.parameters().items() if (x == before[path]).all()]
    assert [path for path in unmoved if not path.startswith("pooler.")] == []


@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (bert, ["hidden_dropout_prob", "attention_probs_dropout_prob"]),
        (gpt2, ["resid_pdrop", "embd_pdrop", "attn_pdrop"]),
    ],
    ids=["bert", "gpt2"],
)
def test_each_dropout_acts_in_training_alone(make, rates):
    none = dict.fromkeys(rates, 0.0)
    steady = make(**none)
    assert_close(steady.train()(IDS), steady(IDS))
    for rate in rates:
        model = make(**none | {rate: 0.5})
        assert (model(IDS) == model(IDS)).all()
        for noisy in (model.train(), model.with_mode(training=True, only=nn.Dropout)):
            assert (noisy(IDS) != noisy(IDS)).any()


def test_initial_weights():
    model = models.Gpt2Config(**GPT2 | {"n_embd": 64}).init()
    block = model.h[0]
    assert model.training and not block.attn.c_attn.bias.any()
    for weight, std in [(model.wpe, 0.02), (block.attn.c_attn, 0.02), (block.mlp.c_proj, 0.01)]:
        assert weight.weight.std().item() == pytest.approx(std, rel=0.05)
    table = models.Bert(models.BertConfig(**BERT)).embeddings.word_embeddings.weight
    assert not table[0].any() and table[1:].std().item() == pytest.approx(0.02, rel=0.1)


@both
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((IDS[0],), r"\[batch, length\].*pass \[ids\]"),
        ((IDS[:, :0],), "a token or more"),
        ((np.ones((1, 151), int),), r"151 tokens are more than its \d+ positions"),
        ((IDS * 1.0,), "ids must be ints"),
        (([[1, 40]],), "from 0 to 39, got 40. Is the tokenizer"),
        (([[1, -100]],), "got -100"),
        (([[1, 2], [3]],), "Pad them"),
        ((["a text"],), "numbers that a tokenizer gives"),
        (({"input_ids": IDS},), "numbers that a tokenizer gives"),
        ((IDS, RIGHT[:1]), r"attention_mask has shape \(1, 7\), and ids \(3, 7\)"),
        ((IDS, np.where(RIGHT, 0, -np.inf)), "only 1 at real tokens and 0 at padding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_inputs(make, inputs, message):
    with pytest.raises(singe.SingeError, match=message):
        make()(*inputs)


def test_bad_types_and_positions():
    with pytest.raises(IndexError, match="token_type_ids must be from 0 to 1, got 2"):
        bert()(IDS, token_type_ids=RIGHT * 2)
    with pytest.raises(IndexError, match="position_ids must be from 0 to 149, got -1"):
        gpt2()(IDS, position_ids=RIGHT - 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: models.BertConfig(hidden_size=100), "num_attention_heads=12 must divide"),
        (lambda: models.BertConfig(vocab_size=5, pad_token_id=5), "pad_token_id"),
        (lambda: models.Gpt2Config(n_head=0), "n_head"),
        (lambda: models.Gpt2Config(attn_pdrop=2), "attn_pdrop"),
        (lambda: models.Bert({"hidden_size": 8}), "expected a models.BertConfig"),
        (lambda: models.Gpt2("gpt2"), "use models.pretrained"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_configs(build, message):
    with pytest.raises(singe.SingeError, match=message):
        build()
