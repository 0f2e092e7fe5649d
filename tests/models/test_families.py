"""Every architecture and head: transformers' results, the way back, and singe's other features."""

import json
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from export.onnx.exported import Exported
from models import helpers
from models.helpers import IDS, IMAGES, LEFT, RIGHT, assert_close, loaded_whole, saved

import singe
from singe import models, nn, optim, train

NAMES = {"id2label": {0: "c", 1: "a", 2: "b"}}
TEXT = {
    "Bert": helpers.BERT,
    "DistilBert": helpers.DISTILBERT,
    "Roberta": helpers.ROBERTA,
    "XLMRoberta": helpers.ROBERTA | {"pad_token_id": 3, "type_vocab_size": 1},
    "GPT2": helpers.GPT2 | {"pad_token_id": 0},
    "Llama": helpers.LLAMA | {"pad_token_id": 0},
}
SIZES = TEXT | {"ViT": helpers.VIT, "ResNet": helpers.RESNET}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 50.0}
TASKS = {"ForSequenceClassification": "classify", "ForTokenClassification": "tag"}
CASES = [
    *((family, head, NAMES) for family in TEXT for head in TASKS),
    *((family, "Model", {}) for family in SIZES if family not in ("GPT2", "Llama")),
    ("DistilBert", "Model", {"activation": "relu", "sinusoidal_pos_embds": True}),
    ("Roberta", "ForMaskedLM", {"hidden_act": "relu", "layer_norm_eps": 0.1}),
    ("XLMRoberta", "ForMaskedLM", {}),
    ("GPT2", "LMHeadModel", {"n_inner": 16}),
    ("GPT2", "LMHeadModel", {"tie_word_embeddings": False}),
    ("Llama", "ForCausalLM", {"tie_word_embeddings": True, "rms_norm_eps": 0.1}),
    ("Llama", "ForCausalLM", {"head_dim": 6, "attention_bias": True, "hidden_act": "gelu"}),
    ("Llama", "ForCausalLM", {"num_key_value_heads": 4, "mlp_bias": True}),
    ("Llama", "ForCausalLM", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    ("Llama", "ForCausalLM", {"rope_parameters": LLAMA3, "head_dim": 16}),
    ("ViT", "ForImageClassification", NAMES),
    ("ViT", "Model", {"qkv_bias": False, "patch_size": (3, 5), "pooler_output_size": 5}),
    ("ResNet", "ForImageClassification", NAMES),
    ("ResNet", "ForImageClassification", {"layer_type": "basic", "hidden_act": "silu"}),
    ("ResNet", "Model", {"downsample_in_first_stage": True, "downsample_in_bottleneck": True}),
]


@pytest.fixture(autouse=True)
def _compile_nothing(_fresh_state):
    singe.set_default_device("numpy")


def written(family, head, folder, changes=()):
    import transformers

    cls = getattr(transformers, family + head)
    return saved(cls, SIZES[family] | dict(changes), folder, max_shard_size="8KB")


def assert_same_results(model, theirs):
    takes_images = theirs.main_input_name == "pixel_values"
    for mask in [None] if takes_images else [None, RIGHT, LEFT]:
        if takes_images:
            inputs = [IMAGES]
        else:
            inputs = (
                [IDS] if mask is None else [np.where(mask, IDS, theirs.config.pad_token_id), mask]
            )
        given = {} if mask is None else {"attention_mask": torch.tensor(mask)}
        with torch.no_grad():
            expected = theirs(torch.tensor(inputs[0]), **given)
        actual = model(*map(singe.tensor, inputs))
        if type(theirs).__name__.endswith("MaskedLM"):
            actual = model.token_logits(actual)
        if type(theirs).__name__ == "ResNetModel":
            expected = [expected.pooler_output.flatten(1)]
        elif getattr(model, "pooler", None) is not None:
            assert_close(model.pooler(actual), expected.pooler_output)
        assert actual.shape == expected[0].shape
        assert_close(actual, expected[0], ... if mask is None or actual.ndim == 2 else mask == 1)


@pytest.mark.parametrize(
    ("family", "head", "changes"), CASES, ids=lambda x: x if isinstance(x, str) else ""
)
def test_there_and_back(tmp_path, family, head, changes):
    theirs = written(family, head, tmp_path / "in", changes)
    model = models.pretrained(tmp_path / "in", task=TASKS.get(head))
    assert_same_results(model, theirs)

    model.save_pretrained(tmp_path / "out")
    back = loaded_whole(tmp_path / "out")
    assert type(back) is type(theirs)
    assert_same_results(model, back)
    again = models.pretrained(tmp_path / "out", task=TASKS.get(head))
    helpers.assert_same_weights(again, model)
    if changes is NAMES:
        assert model.labels == again.labels == ["c", "a", "b"]
        assert back.config.id2label == NAMES["id2label"] and back.config.label2id["b"] == 2


@pytest.mark.parametrize("family", ["DistilBert", "Roberta", "Llama", "ViT", "ResNet"])
def test_a_new_head_trains_with_adapters_and_free_axes_and_exports(tmp_path, family):
    written(family, "Model", tmp_path / "in", {"tie_word_embeddings": True})
    base = models.pretrained(tmp_path / "in", task="classify", labels=["no", "yes"], device="cpu")
    head = "fc" if family == "ResNet" else "classifier"
    model = nn.add_lora(base, rank=2).unfreeze(head).train().with_mode(training=False)
    if family in TEXT:
        inputs, free = (IDS, RIGHT), dict.fromkeys(["ids", "attention_mask"], ("batch", "length"))
        smaller = IDS[:2, :5], RIGHT[:2, :5]
    else:
        inputs, free, smaller = (IMAGES,), None, (IMAGES[:2],)
    axes = {f"inputs.{n}": ("batch", "length")[: 1 + (family in TEXT)] for n in range(len(inputs))}

    @singe.jit(free_axes=axes)
    def step(model, optimizer, inputs):
        loss = -nn.log_softmax(model(*inputs))[:, 1].mean()
        return *optimizer.step(model, loss.backward()), loss

    optimizer, losses = optim.Adam(lr=0.002).init(model), []
    for batch in (inputs, smaller, inputs):
        model, optimizer, loss = step(model, optimizer, batch)
        losses.append(loss.item())
    assert losses[2] < losses[0] and step.compilations == 1

    model = pickle.loads(pickle.dumps(model.valid().to("numpy")))
    model.save_pretrained(tmp_path / "out")
    back = loaded_whole(tmp_path / "out")
    assert back.config.id2label == {0: "no", 1: "yes"}
    assert_same_results(model, back)
    graph = Exported(model, tmp_path / "model.onnx", *map(singe.tensor, inputs), free_axes=free)
    graph.assert_matches(*map(singe.tensor, smaller), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "head", "device"),
    [
        ("Roberta", "ForSequenceClassification", "cpu"),
        ("DistilBert", "ForTokenClassification", "torch"),
        ("Llama", "ForSequenceClassification", "cpu"),
        ("ViT", "ForImageClassification", "cpu"),
        ("ResNet", "ForImageClassification", "torch"),
    ],
)
def test_compiled_gradients_are_transformers(tmp_path, family, head, device):
    theirs = written(family, head, tmp_path / "in")
    model = models.pretrained(tmp_path / "in", task=TASKS.get(head), device=device)
    model = model.train().with_mode(training=False)
    inputs = (
        [np.where(RIGHT, IDS, theirs.config.pad_token_id), RIGHT] if family in TEXT else [IMAGES]
    )

    @singe.jit
    def step(model, optimizer, inputs):
        return optimizer.step(model, (model(*inputs) ** 2).mean().backward())[0]

    step(model, optim.SGD(lr=0.1).init(model), inputs).save_pretrained(tmp_path / "out")
    (theirs(*map(torch.tensor, inputs)).logits ** 2).mean().backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    actual = loaded_whole(tmp_path / "out").state_dict()
    torch.testing.assert_close(actual, theirs.state_dict(), rtol=1e-4, atol=1e-4)


def test_llama_from_bfloat16_with_an_old_config_generates_and_exports(tmp_path):
    theirs = written("Llama", "ForCausalLM", tmp_path, {"rope_parameters": LLAMA3}).bfloat16()
    theirs.save_pretrained(tmp_path, max_shard_size="4KB")
    settings = json.loads((tmp_path / "config.json").read_text())
    scaling = settings.pop("rope_parameters")
    old = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    model = models.pretrained(helpers.write(tmp_path, settings | old))
    theirs = type(theirs).from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_results(model, theirs)
    model.save_pretrained(tmp_path / "out")
    assert loaded_whole(tmp_path / "out").dtype is torch.float32

    options = {"attention_mask": torch.tensor(LEFT), "max_new_tokens": 12, "do_sample": False}
    expected = theirs.generate(torch.tensor(IDS), **options).tolist()
    assert model.generate(IDS, 12, attention_mask=LEFT).tolist() == expected
    free = {"ids": ("batch", "length")}
    graph = Exported(model, tmp_path / "model.onnx", singe.tensor(IDS), free_axes=free)
    graph.assert_matches(singe.tensor(IDS[:2, :4]), atol=1e-4)


def test_a_vit_state_dict_has_other_names_than_its_files(tmp_path):
    theirs = written("ViT", "ForImageClassification", tmp_path)
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    assert_same_results(models.pretrained(tmp_path), theirs)


def test_the_files_head_is_kept_unless_the_labels_differ(tmp_path):
    theirs = written("DistilBert", "ForSequenceClassification", tmp_path, NAMES)
    state = singe.random.state()
    for labels in (None, 3, ["c", "a", "b"], ("c", "a", "b"), np.array(["c", "a", "b"])):
        model = models.pretrained(tmp_path, task="classify", labels=labels)
        assert model.labels == ["c", "a", "b"]
        assert_close(model.classifier.weight, theirs.classifier.weight.detach(), atol=0)
    assert singe.random.state() == state
    for labels, names in [(2, ["LABEL_0", "LABEL_1"]), (["a", "b", "c"],) * 2]:
        model = models.pretrained(tmp_path, task="classify", labels=labels)
        assert model.labels == names and model(IDS).shape == (3, len(names))
        assert 0.01 < model.classifier.weight.std() < 0.03 and not model.classifier.bias.any()
        assert_close(model.pre_classifier.dense.bias, theirs.pre_classifier.bias.detach(), atol=0)


def test_a_head_for_another_task_is_not_taken(tmp_path):
    written("Bert", "ForTokenClassification", tmp_path, NAMES)
    with pytest.warns(singe.SingeWarning, match="left out"):
        model = models.pretrained(tmp_path, task="classify", labels=3)
    assert model.classifier.weight.std() < 0.03 and model.backbone.pooler is not None


@pytest.mark.parametrize(("family", "head"), [("Roberta", "ForMaskedLM"), ("Llama", "ForCausalLM")])
def test_a_task_replaces_the_language_head_and_a_run_resumes(tmp_path, family, head):
    written(family, head, tmp_path / "in")

    def fit(folder, epochs):
        singe.seed(0)
        model = models.pretrained(tmp_path / "in", task="classify", labels=2)
        options = {"step": train.classify, "directory": tmp_path / folder, "display": "none"}
        batches = [(singe.tensor(IDS), singe.tensor([0, 1, 1]))]
        return train.Learner(model, optim.Adam(lr=0.01), epochs=epochs, **options).fit(batches)

    fit("resumed", 1)
    model = fit("resumed", 2)
    assert model.backbone.lm_head is None
    helpers.assert_same_weights(model, fit("whole", 2))
    model.save_pretrained(tmp_path / "out")
    assert_same_results(model.valid(), loaded_whole(tmp_path / "out"))


def test_bad_tasks_labels_and_inputs(tmp_path):
    written("DistilBert", "Model", tmp_path)
    for options, message in [
        ({"task": "answer"}, "'classify' or 'tag', got 'answer'"),
        ({"labels": 2}, "labels need a task"),
        ({"task": "tag"}, "no head for task='tag'.*pass labels"),
        ({"task": "tag", "labels": ["a", "a"]}, "'a' twice"),
        *(({"task": "tag", "labels": x}, "labels") for x in (0, 2.5, "ab", [], [0, 1], {"a"})),
    ]:
        with pytest.raises(singe.SingeError, match=message):
            models.pretrained(tmp_path, **options)
    with pytest.raises(ValueError, match="DistilBert takes no token_type_ids"):
        models.pretrained(tmp_path, task="tag", labels=2)(IDS, RIGHT, RIGHT)
    with pytest.raises(ValueError, match="13 tokens are more than its 12 positions"):
        models.RobertaConfig(**helpers.ROBERTA).init()(np.zeros((1, 13), int))

    written("ViT", "ForImageClassification", tmp_path, NAMES)
    with pytest.raises(ValueError, match="no task='tag'"):
        models.pretrained(tmp_path, task="tag")
    with pytest.raises(ValueError, match=r"Resize them to \(8, 12\)"):
        models.pretrained(tmp_path)(singe.ones((1, 3, 12, 8)))
    settings = json.loads((tmp_path / "config.json").read_text())
    for names in ({"0": "a"}, {"0": "a", "1": None, "2": "c"}):
        with pytest.raises(ValueError, match="head for 3 labels, so id2label"):
            models.pretrained(helpers.write(tmp_path, settings | {"id2label": names}))
