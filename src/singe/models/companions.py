"""The files beside a model's weights that prepare its inputs and read its outputs."""

import json
from pathlib import Path

from singe.core.callsite import warn
from singe.core.errors import SingeError
from singe.core.files import naming
from singe.models.sources import Folder, HubOutageError

_VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)
_TOKENIZER = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)
_PREPROCESSOR = "preprocessor_config.json"
_ESSENTIAL = {*_VOCABULARIES, _PREPROCESSOR}
_SENTENCE_MODULES = {"", "1_Pooling", "2_Normalize"}
_SENTENCE_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


def present(target: Path) -> list[str]:
    """The tokenizer's and preprocessor's files in a folder, if they amount to one."""
    names = [name for name in (*_TOKENIZER, _PREPROCESSOR) if (target / name).is_file()]
    return names if _ESSENTIAL.intersection(names) else []


def find(folder: Folder, architecture: str, takes_text: bool) -> dict[str, Path]:
    """The files that suit a model of this class of transformers, by name."""
    names = list(_TOKENIZER if takes_text else [_PREPROCESSOR])
    if architecture.endswith(("CausalLM", "LMHeadModel")):
        names.append("generation_config.json")
    elif takes_text and architecture.endswith("Model"):
        names += _SENTENCE_FILES
    found: dict[str, Path] = {}
    failure = None if folder.path.is_dir() else "its folder is gone"
    for name in names:
        try:
            path = folder.file(name)
        except SingeError as error:
            failure = str(error.__cause__ or error).strip()
            if isinstance(error, HubOutageError):  # wait for it once, then take what is on disk
                folder = Folder(folder.path, folder.name)
        else:
            found |= {} if path is None else {name: path}
    if failure and _ESSENTIAL.isdisjoint(found):
        warn(
            f"save_pretrained: the tokenizer or preprocessor of {folder.name} could not be copied "
            f"({failure}). The model itself is saved."
        )
    if not _has_only_pooling(found.get("modules.json")):
        found = {name: path for name, path in found.items() if name not in _SENTENCE_FILES}
    return found


def _has_only_pooling(modules: Path | None) -> bool:
    """Whether sentence-transformers needs no further weights, which singe would not have tuned."""
    if modules is None:
        return False
    with naming(modules, "read"):
        text = modules.read_bytes()
    try:
        return {module["path"] for module in json.loads(text)} <= _SENTENCE_MODULES
    except (ValueError, TypeError, KeyError):
        return False
