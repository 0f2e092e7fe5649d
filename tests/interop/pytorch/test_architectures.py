import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from support import architectures
from support.architectures import as_arrays, built, step, train_side_by_side
from torch.testing import assert_close

import singe
from singe import export, nn, optim, train

FAMILIES = list(architectures.ARCHITECTURES)[:6]
ROBERTA, LLAMA, T5, VIT, RESNET, MOBILENET = FAMILIES
_KINDS = "Deberta GPT2LM Mixtral Mamba BartForS Swin Segformer CLIP Whisper PatchTST TimeSeries"
OTHERS = [name for name in architectures.ARCHITECTURES if name.startswith(tuple(_KINDS.split()))]


def assert_matches(ours, theirs, tolerance=1e-5):
    np.testing.assert_allclose(ours, theirs.detach(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", FAMILIES)
def test_compiled_steps_at_two_shapes_match_pytorchs(name):
    free = {"batch.input_ids": ("items", "length"), "batch.attention_mask": ("items", "length")}
    if name in (VIT, RESNET, MOBILENET):
        free = {"batch.pixel_values": ("items",)}
    free["batch.labels"] = {LLAMA: ("items", "length"), T5: ("items", "answer")}.get(
        name, ("items",)
    )
    traces = []

    def counted(model, optimizer, batch):
        traces.append(None)
        return step(model, optimizer, batch)

    assert max(train_side_by_side(name, singe.jit(counted, free_axes=free))) < 2e-6
    assert len(traces) == 1


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_trace(name):
    singe.set_default_device("torch")  # which traces as `cpu` does, and generates no code
    assert max(train_side_by_side(name, singe.jit(step), sizes=[(3, 7)])) < 2e-6


def test_outputs_are_transformers_objects_compiled_too():
    module, batch = built(ROBERTA).eval(), architectures.classes(3, 6)
    model = singe.from_torch(module)
    expected = module(**batch, output_hidden_states=True)
    for call in (model, singe.jit(model)):
        out = call(**as_arrays(batch), output_hidden_states=True)
        assert type(out) is type(expected) and out.keys() == expected.keys()
        assert out[0] is out.loss is out["loss"] and out.attentions is None
        assert_matches(out.logits, expected.logits)
        assert_matches(out.hidden_states[1], expected.hidden_states[1])
    assert_matches(model.roberta(batch["input_ids"])[0], module.roberta(batch["input_ids"])[0])
    assert model.config.hidden_size == 16


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_is_a_value_and_generate_runs():
    module, ids = built(LLAMA).eval(), torch.randint(3, 60, (2, 6))
    model = singe.from_torch(module).valid()
    cache = singe.jit(model)(ids[:, :5].numpy()).past_key_values
    for _ in range(2):
        last = model(ids[:, 5:], past_key_values=cache).logits
        assert_matches(last, module(ids).logits[:, 5:])
    options = {"max_new_tokens": 4, "attention_mask": torch.ones_like(ids)}
    assert model.generate(ids, **options).tolist() == module.generate(ids, **options).tolist()


def test_lora_trains_and_is_merged_into_a_folder_that_transformers_loads(tmp_path):
    module, batch = built(ROBERTA), architectures.classes(4, 6)
    model = nn.add_lora(singe.from_torch(module), "*.query", "*.value", rank=2)
    model = model.unfreeze("classifier")
    optimizer, compiled = optim.Adam(lr=0.01).init(model), singe.jit(step)
    for _ in range(3):
        model, optimizer, _ = compiled(model, optimizer, as_arrays(batch))
    singe.to_torch(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_matches(model.valid()(**batch).logits, loaded(**batch).logits)
    before, after = module.state_dict(), loaded.state_dict()
    changed = {key.split(".")[-2] for key in before if not torch.equal(before[key], after[key])}
    assert changed == {"query", "value", "dense", "out_proj"}


def test_the_readmes_three_lines(tmp_path, monkeypatch):
    def learn(model, batch):
        return train.Output(model(**batch).loss)

    monkeypatch.chdir(tmp_path)
    built(ROBERTA).save_pretrained("base")
    auto = transformers.AutoModelForSequenceClassification
    names = {"singe": singe, "train": train, "optim": optim, auto.__name__: auto, "name": "base"}
    loader = [transformers.BatchEncoding(architectures.classes(4, 6))]
    readme = (Path(__file__).parents[3] / "README.md").read_text(encoding="utf-8")
    exec(readme.split("```py\n")[1].split("```")[0], names | {"step": learn, "loader": loader})
    base, tuned = (auto.from_pretrained(x).classifier.out_proj.bias for x in ("base", "tuned"))
    assert_close((tuned - base).abs(), torch.full((2,), 4e-5), rtol=0.2, atol=0)  # two of Adam's


def test_ties_survive_pickling_records_and_the_way_back(tmp_path):
    module = built(LLAMA)
    model = pickle.loads(pickle.dumps(singe.from_torch(module)))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert list(model.parameters()) == [name for name, _ in module.named_parameters()]
    singe.save(model.map(lambda _, p: p * 2), tmp_path / "twice.safetensors")
    back = singe.to_torch(singe.load(tmp_path / "twice.safetensors", like=model))
    assert back.lm_head.weight is back.model.embed_tokens.weight
    assert_close(back.state_dict(), {key: 2 * x for key, x in module.state_dict().items()})
    with pytest.raises(ValueError, match=r"lm_head\.weight is no longer tied"):
        singe.to_torch(nn.add_lora(model, "lm_head"))


@pytest.mark.parametrize("name", [ROBERTA, LLAMA, VIT, RESNET])
def test_export_serves_other_sizes(name, tmp_path):
    module, make = built(name).eval(), architectures.ARCHITECTURES[name][0]
    example, other = (
        {k: x for k, x in make(*n).items() if k != "labels"} for n in [(2, 5), (3, 8)]
    )
    if name == LLAMA:  # without a mask, it asks whether the length is 1
        del example["attention_mask"], other["attention_mask"]
    free = {key: ("batch", "length") if x.ndim == 2 else ("batch",) for key, x in example.items()}
    export.onnx(singe.from_torch(module), tmp_path / "m.onnx", **as_arrays(example), free_axes=free)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["logits"], as_arrays(other))
    assert_matches(logits, module(**other).logits, 1e-4)
