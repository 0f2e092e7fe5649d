"""`pretrained` on folders: what real files hold, and what must be refused."""

import json
import subprocess
import sys
import tracemalloc

import pytest
import safetensors.torch
import torch
from models.helpers import BERT, GPT2, IDS, assert_same_weights, bert, gpt2, state_of, write

import singe
from singe import models, nn, optim, train

BERT_JSON = BERT | {"model_type": "bert"}
GPT2_JSON = GPT2 | {"model_type": "gpt2"}


@pytest.fixture(autouse=True)
def _compile_nothing(_fresh_state):
    singe.set_default_device("numpy")


def as_published(model, prefix="transformer."):
    """GPT-2's weights with their projections as [in, out]."""
    return {
        prefix + path: x.T.contiguous() if ".c_" in path and x.ndim == 2 else x
        for path, x in state_of(model).items()
    }


def test_a_run_is_not_taken_for_a_published_model(tmp_path):
    options = {"step": train.regress, "directory": tmp_path, "display": "none"}
    train.Learner(nn.Linear(1, 1), optim.SGD(lr=0.1), **options).fit([(singe.ones((2, 1)),) * 2])
    with pytest.raises(singe.SingeError, match=r"config\.json: it is a Learner's.*like=model"):
        models.pretrained(tmp_path)


def test_an_old_bert_checkpoint(tmp_path):
    model = bert()
    weights = {
        "bert." + path.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for path, x in state_of(model).items()
    }
    weights["bert.embeddings.position_ids"] = torch.arange(12)[None]
    weights["cls.predictions.decoder.weight"] = weights["bert.embeddings.word_embeddings.weight"]
    torch.save(weights, write(tmp_path, BERT_JSON) / "pytorch_model.bin")
    assert_same_weights(models.pretrained(str(tmp_path)), model)


@pytest.mark.parametrize("prefix", ["", "transformer."])
@pytest.mark.parametrize("keeps_table", [True, False])
def test_gpt2_with_its_masks_and_tied_head(tmp_path, prefix, keeps_table):
    model = gpt2(n_inner=16)
    weights = as_published(model, prefix)
    table = weights[f"{prefix}wte.weight"] if keeps_table else weights.pop(f"{prefix}wte.weight")
    weights["lm_head.weight"] = table.clone()
    weights[f"{prefix}h.0.attn.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    weights[f"{prefix}h.1.attn.masked_bias"] = torch.tensor(-1e4)
    folder = write(tmp_path, GPT2_JSON | {"n_inner": 16}, weights)
    assert_same_weights(models.pretrained(folder), model)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_becomes_float32(tmp_path, dtype):
    model = gpt2()
    weights = {path: x.to(getattr(torch, dtype)) for path, x in as_published(model).items()}
    expected = model.astype(getattr(singe, dtype)).astype(singe.float32)
    assert_same_weights(models.pretrained(write(tmp_path, GPT2_JSON, weights)), expected)


@pytest.mark.parametrize("make", [bert, gpt2])
def test_a_folder_that_singe_wrote_loads_as_a_new_valid_model(tmp_path, make):
    model = make()
    model.config.save(tmp_path / "config.json")
    singe.save(model, tmp_path / "model.safetensors")
    state = singe.random.state()
    first, second = models.pretrained(tmp_path), models.pretrained(tmp_path, device="torch")
    assert singe.random.state() == state
    assert_same_weights(first, model)
    assert first.config == model.config and second.devices() == ["torch"]
    ids = [*model.param_ids(), *first.param_ids(), *second.param_ids()]
    assert len(set(ids)) == len(ids)
    assert not any(part.training for part in first.modules().values())
    assert not first(IDS).tracked and first.train()(IDS).tracked


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_loading_holds_the_weights_once(tmp_path, dtype):
    # Large enough to outweigh the buffer that a config is read into.
    small = as_published(gpt2(n_layer=8))
    weights = {k: x.repeat([16] * x.ndim).to(dtype) for k, x in small.items()}
    sizes = {key: 16 * GPT2[key] for key in ("n_embd", "vocab_size", "n_positions")}
    sizes["n_layer"] = 8
    write(tmp_path, GPT2_JSON | sizes, weights)
    tracemalloc.start()
    try:
        model = models.pretrained(tmp_path, device="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / (4 * model.num_params()) < 1.3


def test_a_folder_needs_no_optional_package(tmp_path):
    model = gpt2()
    torch.save(as_published(model), write(tmp_path, GPT2_JSON) / "pytorch_model.bin")
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys("torch transformers safetensors huggingface_hub".split()))
        from singe import models
        print(models.pretrained(sys.argv[1], device="numpy").generate([[3, 4]], 5).tolist())
        try:
            models.pretrained("me/model")
        except ImportError as error:
            print(error)
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tokens, error = done.stdout.splitlines()
    assert json.loads(tokens) == model.to("numpy").generate([[3, 4]], 5).tolist()
    assert "me/model is no folder" in error and "hub extra" in error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"model_type": "mpnet", "architectures": ["MPNetModel"]},
            "'mpnet' is unknown.*MPNetModel.*bert, distilbert, .*resnet18, resnet50",
        ),
        ({"architecture": "resnet50d"}, "'resnet50d' is unknown"),
        ({"model_type": ["bert"]}, "is unknown"),
        ({}, "no model_type"),
        ({"architecture": "resnet18", "model_args": {"act_layer": "gelu"}}, "model_args"),
        ({"architecture": "resnet18", "global_pool": "max"}, "global_pool='max'"),
        ({"architecture": "resnet18", "global_pool": ""}, "global_pool=''"),
        ({"architecture": "resnet18", "num_classes": "10"}, "num_classes"),
        (BERT_JSON | {"hidden_act": "mish"}, "hidden_act.*mish"),
        (BERT_JSON | {"hidden_size": "16"}, "hidden_size"),
        (BERT_JSON | {"position_embedding_type": "relative_key"}, "'relative_key' is not supp"),
        (BERT_JSON | {"is_decoder": True}, "is_decoder"),
        (BERT_JSON | {"auto_map": {"AutoModel": "own.Bert"}}, "auto_map"),
        (GPT2_JSON | {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2_JSON | {"is_causal": False}, "is_causal"),
        (GPT2_JSON | {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        (GPT2_JSON | {"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "roberta", "is_decoder": True}, "is_decoder"),
        ({"model_type": "xlm-roberta", "pad_token_id": None}, "pad_token_id"),
        ({"model_type": "distilbert", "pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"model_type": "vit", "pooler_act": "relu"}, "pooler_act"),
        ({"model_type": "vit", "head_dim": 3}, "head_dim"),
        ({"model_type": "resnet", "depths": [2]}, "depths"),
        ({"model_type": "resnet", "layer_type": "preactivation"}, "layer_type"),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"model_type": "llama", "rope_parameters": {"rope_type": "yarn"}}, "'yarn'"),
        ({"model_type": "llama", "rope_scaling": {"factor": 2}}, "factor"),
        ({"model_type": "llama", "rope_scaling": {"type": "linear"}}, "factor"),
        ({"model_type": "llama", "rope_scaling": 2}, "rope_scaling"),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "llama", "num_key_value_heads": 5}, "num_key_value_heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_followed(tmp_path, settings, message):
    with pytest.raises(singe.SingeError, match=f"config.json: .*{message}") as caught:
        models.pretrained(write(tmp_path, settings))
    assert str(tmp_path) in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "task", "auto"),
    [
        ({}, None, "AutoModel"),
        ({}, "tag", "AutoModelForTokenClassification"),
        ({"architectures": ["MPNetForMaskedLM"]}, "classify", "AutoModelForSequenceClassification"),
        (
            {"architectures": ["SwinModel"], "num_channels": 3},
            "classify",
            "AutoModelForImageClassification",
        ),
        ({"architectures": ["Qwen2ForCausalLM"]}, None, "AutoModelForCausalLM"),
        (
            {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True},
            None,
            "AutoModelForSeq2SeqLM",
        ),
    ],
)
def test_another_architecture_gets_the_line_that_imports_it(tmp_path, settings, task, auto):
    with pytest.raises(singe.SingeError) as caught:
        models.pretrained(write(tmp_path, settings | {"model_type": "other"}), task=task)
    line = f"model = singe.from_torch({auto}.from_pretrained({json.dumps(str(tmp_path))}))"
    assert str(caught.value).endswith(line)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ln_f.bias": None}, "missing: ln_f.bias"),
        ({"h.2.ln_1.bias": torch.ones(16)}, "extra: h.2.ln_1.bias"),
        ({"wpe.weight": torch.ones(3, 16)}, r"wpe.weight: expected shape \(150, 16\)"),
        ({"lm_head.weight": torch.ones(40, 16)}, "differs from wte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_weights_that_do_not_fit(tmp_path, changes, message):
    weights = {k: x for k, x in (as_published(gpt2(), "") | changes).items() if x is not None}
    with pytest.raises(singe.SingeError, match=message):
        models.pretrained(write(tmp_path, GPT2_JSON, weights))


def test_missing_and_damaged_files(tmp_path):
    def refused(message, source=tmp_path, **options):
        with pytest.raises(singe.SingeError, match=message):
            models.pretrained(source, **options)

    def index(files):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    refused("name or a folder, got None", None)
    for absent in (tmp_path / "typo", "./typo", "a/b/c", ""):
        refused("neither a folder nor a name", absent)
    refused("has no config.json")
    (tmp_path / "config.json").write_text('{"model_type": "be')
    refused("config.json is not valid JSON")
    refused("is a file", tmp_path / "config.json")
    write(tmp_path, BERT_JSON)
    refused("has no revision", revision="main")
    refused("has no weights: none of model.safetensors")

    index({"x": "a.safetensors", "y": "b.safetensors"})
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "a.safetensors")
    refused("has no b.safetensors, which model.safetensors.index.json lists")
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "b.safetensors")
    refused("holds 'x', and so does another shard")
    for files in (None, {}, {"x": 1}, {"x": "../a.safetensors"}):
        index(files)
        refused("weight_map")

    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("git lfs pull")
    (tmp_path / "model.safetensors").write_bytes(singe.dumps(bert())[:-9])
    refused("model.safetensors is damaged")
