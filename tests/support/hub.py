"""Published models for tests. singe takes no part in the download, so its faults never skip."""

import functools
from pathlib import Path

import pytest

_IMAGE_FILES = ("config.json", "model.safetensors")
_TEXT_FILES = (*_IMAGE_FILES, "tokenizer.json")
_FILES = {
    "timm/resnet18.a1_in1k": _IMAGE_FILES,
    "timm/resnet50.a1_in1k": _IMAGE_FILES,
    "sentence-transformers/all-MiniLM-L6-v2": _TEXT_FILES,
    "google-bert/bert-base-uncased": _TEXT_FILES,
    "distilbert/distilgpt2": _TEXT_FILES,
    "openai-community/gpt2": _TEXT_FILES,
}


def folder_or_skip(name: str) -> Path:
    """The folder in the Hub's cache with a model's config, weights and `tokenizer.json`, if any."""
    found = _folder_or_cause(name)
    if isinstance(found, str):
        pytest.skip(f"{name} is not cached, and the Hugging Face Hub is out of reach: {found}")
    return found


@functools.cache
def _folder_or_cause(name: str) -> Path | str:
    import huggingface_hub as hub

    files = _FILES[name]
    paths = [hub.try_to_load_from_cache(name, file) for file in files]
    if not all(isinstance(path, str) for path in paths):
        try:
            # Unlike a download, this gives up at the first failure.
            hub.get_hf_file_metadata(hub.hf_hub_url(name, files[0]), timeout=10)
            paths = [hub.hf_hub_download(name, file) for file in files]
        except Exception as error:  # the client passes on its HTTP library's own classes
            return f"{type(error).__name__}: {error}"
    return Path(paths[0]).parent
