"""`pretrained` by name, against a local server that speaks the Hub's protocol."""

import hashlib
import json
import socket
import time

import huggingface_hub.constants
import pytest
import safetensors.torch
from data.helpers import serving
from models.helpers import BERT, assert_same_weights, bert, state_of

import singe
from singe import models

CONFIG = json.dumps(BERT | {"model_type": "bert"}).encode()


class Hub:
    """It holds the one model `me/bert`."""

    def __init__(self):
        self.revisions, self.served, self.is_mirror = {}, set(), False

    def answer(self, path):
        repo, _, rest = path.partition("/resolve/")
        if repo != "/me/bert":
            return 401, {"X-Error-Code": "GatedRepo" if "gated" in repo else "RepoNotFound"}, b""
        wanted, name = rest.split("/", 1)
        for revision, files in self.revisions.items():
            commit = hashlib.sha1(revision.encode()).hexdigest()
            if wanted in (revision, commit):
                if name not in files and self.is_mirror:
                    return 404, {}, b""
                if name not in files:
                    return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
                self.served.add(name)
                tag = hashlib.sha1(files[name]).hexdigest()
                return 200, {"X-Repo-Commit": commit, "ETag": tag}, files[name]
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    with serving(hub.answer) as address:
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield hub


def sharded(model):
    weights = state_of(model)
    places = {path: f"{number % 2}.safetensors" for number, path in enumerate(weights)}
    files = {
        file: safetensors.torch.save({k: x for k, x in weights.items() if places[k] == file})
        for file in set(places.values())
    }
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}


def test_only_what_is_needed_is_downloaded_and_it_then_loads_offline(hub, monkeypatch):
    old, new = bert(), bert()
    hub.revisions["main"] = {"config.json": CONFIG, "pytorch_model.bin": b"?", **sharded(new)}
    hub.revisions["v1"] = {"config.json": CONFIG, "model.safetensors": singe.dumps(old)}
    assert_same_weights(models.pretrained("me/bert"), new)
    assert hub.served == {"config.json", *sharded(new)}
    assert_same_weights(models.pretrained("me/bert", revision="v1"), old)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.revisions.clear()
    assert_same_weights(models.pretrained("me/bert"), new)
    assert_same_weights(models.pretrained("me/bert", revision="v1"), old)
    with pytest.raises(OSError, match=r"(?s)me/other is no folder.*cannot be downloaded.*offline"):
        models.pretrained("me/other")


def test_without_a_network_nothing_is_retried_and_the_cache_serves(hub, monkeypatch, tmp_path):
    model = bert()
    hub.revisions["main"] = {"config.json": CONFIG, "model.safetensors": singe.dumps(model)}
    hub.revisions["v1"] = {"config.json": CONFIG}
    models.pretrained("me/bert")
    huggingface_hub.hf_hub_download("me/bert", "config.json", revision="v1")

    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with socket.socket() as closed:  # bound, but not listening
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        cached = models.pretrained("me/bert")
        assert_same_weights(cached, model)
        for name, revision in [("me/other", None), ("me/bert", "v1")]:
            with pytest.raises(OSError, match=r"(?s)cannot be downloaded.*refused.*connection"):
                models.pretrained(name, revision=revision)
        with pytest.warns(singe.SingeWarning, match="tokenizer .* of me/bert could not be copied"):
            cached.save_pretrained(tmp_path / "saved")
    assert_same_weights(models.pretrained(tmp_path / "saved"), model)
    assert not waits


@pytest.mark.parametrize("is_mirror", [False, True])
def test_saving_fetches_the_tokenizer(hub, tmp_path, is_mirror):
    hub.is_mirror = is_mirror
    hub.revisions["main"] = {"config.json": CONFIG, "vocab.txt": b"a", **sharded(bert())}
    model = models.pretrained("me/bert")
    assert "vocab.txt" not in hub.served
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "vocab.txt").read_bytes() == b"a"


def test_an_unknown_architecture_downloads_no_weights(hub):
    hub.revisions["main"] = {"config.json": b'{"model_type": "t5"}', "model.safetensors": b"?"}
    with pytest.raises(ValueError, match=r"me/bert: config\.json: the architecture 't5' is unk"):
        models.pretrained("me/bert")
    assert hub.served == {"config.json"}


def test_what_the_hub_refuses(hub):
    hub.revisions = {"main": {"config.json": CONFIG}, "empty": {}}
    for name, revision, message in [
        ("me/brt", None, "me/brt is neither a folder nor a model on the Hugging Face Hub"),
        ("me/a--b", None, "neither a folder nor a model"),
        ("me/gated", None, "me/gated is gated"),
        ("me/bert", "v2", "has no revision 'v2'"),
        ("me/bert", "empty", "has no config.json"),
        ("me/bert", None, "me/bert has no weights"),
    ]:
        with pytest.raises(singe.SingeError, match=message):
            models.pretrained(name, revision=revision)
