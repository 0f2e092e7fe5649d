"""`save_pretrained` for models that were built or changed here, and what it does to a folder."""

import json

import pytest
import safetensors.torch
import torch
from models import helpers
from models.helpers import (
    IDS,
    IMAGES,
    assert_close,
    assert_same_weights,
    bert,
    gpt2,
    llama,
    loaded_whole,
    scrambled,
)
from support.hub import folder_or_skip

import singe
from singe import models, nn
from singe.models import saving
from singe.train.run import store


@pytest.fixture(autouse=True)
def _compile_nothing(_fresh_state):
    singe.set_default_device("numpy")
    with torch.no_grad():
        yield


def vit(classes=None):
    return scrambled(models.VitConfig(**helpers.VIT).init(classes))


def classifier(folder):
    bert().save_pretrained(folder)
    return models.pretrained(folder, task="classify", labels=["a", "b"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


MODELS = {
    "bert": bert,
    "bert without a pooler": lambda: bert().replace({"pooler": None}),
    "distilbert": lambda: scrambled(models.DistilBertConfig(**helpers.DISTILBERT).init()),
    "xlm-r": lambda: scrambled(
        models.RobertaConfig(**helpers.ROBERTA, model_type="xlm-roberta").init()
    ),
    "gpt2": lambda: gpt2(n_inner=16),
    "gpt2 with a new head": lambda: gpt2().replace({"lm_head": nn.Linear(16, 40, bias=False)}),
    "llama": llama,
    "vit": lambda: vit(4),
    "vit without a head": lambda: vit(4).replace({"classifier": None}),
    "vit with a new head": lambda: vit(4).replace({"classifier": nn.Linear(16, 7)}),
    "resnet": lambda: models.ResNetConfig(**helpers.RESNET).init(4).valid(),
    "resnet of other depths": lambda: models.ResNet((1, 1, 1, 1), num_classes=3).valid(),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_model_from_a_config(tmp_path, make):
    model = make()
    model.save_pretrained(tmp_path)
    assert contents(tmp_path).keys() == {"config.json", "model.safetensors"}
    assert_same_weights(models.pretrained(tmp_path), model)
    theirs = loaded_whole(tmp_path)
    x = IDS if theirs.main_input_name == "input_ids" else IMAGES
    assert_close(model(singe.tensor(x)), theirs(torch.tensor(x))[0])


def test_timms_resnet(tmp_path):
    model = models.resnet18().replace({"fc": nn.Linear(512, 3)}).valid()
    model.save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_close(model(singe.tensor(IMAGES)), helpers.torch_resnet(weights, torch.tensor(IMAGES)))
    assert_same_weights(models.pretrained(tmp_path), model)
    assert_same_weights(models.pretrained(tmp_path, task="classify"), model)

    models.pretrained(tmp_path, task="classify", labels=["x", "y"]).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    assert (settings["architecture"], settings["num_classes"]) == ("resnet18", 2)
    assert (
        models.pretrained(tmp_path, task="classify").labels == settings["label_names"] == ["x", "y"]
    )
    model.replace({"fc": nn.Identity()}).save_pretrained(tmp_path)
    assert isinstance(models.pretrained(tmp_path).fc, nn.Identity)


def test_a_resized_head_and_new_names(tmp_path):
    model = classifier(tmp_path).replace({"classifier": nn.Linear(16, 3)})
    for changes, names in [
        ({}, ["LABEL_0", "LABEL_1", "LABEL_2"]),
        ({"labels": [*"xyz"]}, [*"xyz"]),
    ]:
        model.replace(changes).save_pretrained(tmp_path)
        theirs = loaded_whole(tmp_path)
        assert list(theirs.config.id2label.values()) == names
        assert_close(model(IDS), theirs(torch.tensor(IDS)).logits)


def test_the_problem_type_goes_with_the_head_that_it_described(tmp_path):
    classifier(tmp_path).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"problem_type": "regression"}))
    for labels, expected in [(None, "regression"), (7, None)]:
        models.pretrained(tmp_path, task="classify", labels=labels).save_pretrained(tmp_path / "to")
        assert loaded_whole(tmp_path / "to").config.problem_type == expected


def test_half_precision_is_kept(tmp_path):
    llama().astype(singe.bfloat16).save_pretrained(tmp_path)
    assert loaded_whole(tmp_path).dtype is torch.bfloat16


def test_what_the_format_cannot_hold_is_refused_by_path(tmp_path):
    class Doubled(models.Bert):
        def forward(self, ids):
            return 2 * super().forward(ids)

    tuned, out = classifier(tmp_path), tmp_path / "out"
    for model, changes, message in [
        (tuned, {"classifier": nn.Sequential(nn.Linear(16, 2))}, "classifier is .* Sequential"),
        (tuned, {"classifier": nn.Linear(16, 2, bias=False)}, r"classifier\.bias is nothing"),
        (tuned, {"classifier": nn.Linear(8, 2)}, r"classifier\.weight is .* \(2, 8\)"),
        (tuned, {"backbone.pooler": None}, r"backbone\.pooler is nothing"),
        (bert(), {"encoder.layer.1.intermediate.activation": nn.ReLU()}, r"1\.intermediate\.act"),
        (bert(), {"embeddings.LayerNorm.eps": 0.1}, r"LayerNorm\.eps is 0\.1"),
        (gpt2(), {"wte": nn.Embedding(41, 16)}, r"wte\.weight .* \(41, 16\)"),
        (gpt2(), {"h": gpt2().h[:1]}, r"h\.1 is nothing"),
        (llama(), {"lm_head": nn.Linear(16, 40)}, r"lm_head\.bias is a tensor"),
        (llama(), {"lm_head": nn.Linear(16, 3, bias=False)}, r"lm_head\.weight"),
        (vit(2), {"classifier": nn.Identity()}, "classifier is .* Identity"),
        (Doubled(bert().config), {}, "the model is .* Doubled"),
    ]:
        with pytest.raises(ValueError, match=f"save_pretrained: .*{message}"):
            model.replace(changes).save_pretrained(out)
    assert not out.exists()


def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    bert().save_pretrained(tmp_path)
    before = contents(tmp_path)

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving.formats, "write", fill_the_disk)
    with pytest.raises(OSError, match=r"cannot write .*No space"):
        gpt2().save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_bad_folders(tmp_path):
    helpers.write(tmp_path, {store.VERSION_KEY: 1})
    for folder, message in [
        (tmp_path, "Learner's run"),
        (tmp_path / "config.json", "cannot write"),
        (None, "folder's name"),
    ]:
        with pytest.raises(singe.SingeError, match=message):
            bert().save_pretrained(folder)


def test_a_relative_source_is_found_later_and_a_lost_one_warns(tmp_path, monkeypatch):
    bert().save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "vocab.txt").write_text("a")
    monkeypatch.chdir(tmp_path)
    model = models.pretrained("in")
    monkeypatch.chdir(tmp_path.parent)
    model.save_pretrained(tmp_path / "out")
    assert contents(tmp_path / "out")["vocab.txt"] == b"a"
    (tmp_path / "in").rename(tmp_path / "moved")
    with pytest.warns(singe.SingeWarning, match="its folder is gone"):
        model.save_pretrained(tmp_path / "other")


def test_a_tokenizer_in_the_folder_is_kept_unless_it_is_another_models(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    bert().save_pretrained(source)
    (source / "vocab.txt").write_text("published")
    out.mkdir()
    (out / "tokenizer.json").write_text("mine")
    model = models.pretrained(source)
    for _ in range(2):
        model.save_pretrained(out)
        assert contents(out).keys() == {"config.json", "model.safetensors", "tokenizer.json"}
    gpt2().save_pretrained(out)
    model.save_pretrained(out)
    assert contents(out).keys() == {"config.json", "model.safetensors", "vocab.txt"}


@pytest.mark.parametrize(("last", "is_copied"), [("2_Normalize", True), ("2_Dense", False)])
def test_a_sentence_embedders_pooling_is_copied_if_it_needs_no_weights(tmp_path, last, is_copied):
    bert().save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text(
        json.dumps([{"path": p} for p in ("", "1_Pooling", last)])
    )
    (tmp_path / "1_Pooling").mkdir()
    helpers.write(tmp_path / "1_Pooling", {})
    models.pretrained(tmp_path).save_pretrained(tmp_path / "out")
    for name in ("modules.json", "1_Pooling/config.json"):
        assert (tmp_path / "out" / name).exists() == is_copied


def test_a_pipeline_runs_a_saved_published_model(tmp_path):
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = models.pretrained(folder_or_skip(name), task="classify", labels=["sad", "glad"])
    model.save_pretrained(tmp_path)
    pipeline = transformers.pipeline("text-classification", tmp_path)
    odds = nn.softmax(model([pipeline.tokenizer("The fog lifted.")["input_ids"]]))[0]
    best = {"label": model.labels[odds.argmax().item()], "score": pytest.approx(odds.max().item())}
    assert pipeline("The fog lifted.") == [best]
