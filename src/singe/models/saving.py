"""`save_pretrained`: a model as a folder of transformers or timm."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from singe import nn, record
from singe.backends import devices
from singe.config import formats
from singe.core import files
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError, SingeError, TraceError
from singe.graph import tracing
from singe.models import companions, families, fitting, labels, structure
from singe.models.base import PublishedModel, Settings, Task
from singe.models.families import Family, Head
from singe.models.gpt2 import Gpt2
from singe.models.language_model import LanguageModel
from singe.models.resnet import ResNet, usual_config
from singe.models.settings import ALIASES
from singe.models.text_classifier import TextClassifier, TextModel
from singe.models.weights import FileWeights, transpose_gpt2
from singe.module.traversal import members
from singe.nn.adapter import Adapter
from singe.tensor.base import Tensor
from singe.train.run import store

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_TIMM = {
    usual_config((2, 2, 2, 2), bottleneck=False): "resnet18",
    usual_config((3, 4, 6, 3), bottleneck=True): "resnet50",
}
_INPUT_KEYS = ("model_type", "vocab_size", "image_size")
"""Models that differ in one of these cannot share a tokenizer or preprocessor."""
_REWRITTEN = {
    *labels.KEYS,
    fitting.PLACEHOLDER_POOLER,
    "_name_or_path",
    "architecture",
    "original_max_position_embeddings",
    "rope_parameters",
    "transformers_version",
    "transformers_weights",
}
"""Keys of the source's config that may contradict the model."""


def save(model: PublishedModel, folder: files.PathLike) -> None:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ArgumentTypeError(f"save_pretrained: expected a folder's name, got {folder!r}.")
    if tracing.thread.trace is not None:
        raise TraceError("save_pretrained writes files. Call it outside jit.")
    target = Path(files.at_home(folder))
    earlier = _earlier_settings(target)
    model = model.valid()
    if any(isinstance(part, Adapter) for part in model.modules().values()):
        model = nn.merge_lora(model, untie=True)
    provenance = getattr(model, "_provenance", None)
    source = {} if provenance is None else json.loads(provenance.settings)

    body = model.backbone if isinstance(model, TextClassifier) else model
    settings = _body_settings(body, source)
    family = families.family_of(settings)
    task = _task(model, family)
    head = None if task is None else family.heads[task]
    architecture = _architecture(body, family, head)
    names = [] if head is None else _labels(model, head)
    weights = _weights(model, body, family, head)
    if family.name:
        settings |= {"architectures": [architecture]} | _dtype_settings(model)
        settings |= _head_settings(model, names, source)
        if head is None and _lacks_pooler(body):
            settings[fitting.PLACEHOLDER_POOLER] = True
            weights |= _placeholder_pooler(body)
    else:
        settings |= _timm_head_settings(names, source)
    _check(model, settings, weights, task, architecture)

    # A tokenizer that is there already may be the user's own, unless it is another model's.
    present = companions.present(target)
    is_stale = any(earlier.get(key) != settings.get(key) for key in _INPUT_KEYS if earlier)
    others = {}
    if provenance is not None and family.name and (is_stale or not present):
        others = companions.find(provenance.folder, architecture, isinstance(body, TextModel))
    _write(target, settings, weights, others)
    if others:
        with files.naming(target, "write"):
            for name in set(present) - others.keys():
                files.delete(target / name)


def _earlier_settings(target: Path) -> Settings:
    try:
        earlier = formats.read(target / _CONFIG)
    except SingeError:
        return {}
    if store.VERSION_KEY in earlier:
        raise ArgumentError(
            f"save_pretrained: {target} is a Learner's run, which needs its {_CONFIG}. Choose "
            "another folder."
        )
    return earlier


def _body_settings(body: Any, source: Settings) -> Settings:
    """The model's config, over the keys of its source that singe doesn't read."""
    if not isinstance(body, PublishedModel):
        raise structure.refusal("backbone", body, "a published architecture is needed")
    config: Any = body._config() if isinstance(body, ResNet) else getattr(body, "config", None)
    outdated = _REWRITTEN | ALIASES.get(config.model_type, {}).keys()
    kept = {key: value for key, value in source.items() if key not in outdated}
    if not hasattr(body, "config"):
        if config in _TIMM:
            usual = {"num_features": config.hidden_sizes[-1], "pretrained_cfg": {}}
            return {"architecture": _TIMM[config]} | usual | kept
        kept = {}  # timm has no name for these depths, so it becomes transformers' ResNet
    settings: Settings = kept | config.to_dict()
    if isinstance(body, LanguageModel):
        settings["tie_word_embeddings"] = body.lm_head is None
    if settings.get("head_dim", 0) is None:  # transformers 4 would take it as a size
        del settings["head_dim"]
    return settings


def _task(model: PublishedModel, family: Family) -> Task | None:
    if isinstance(model, TextClassifier):
        return model.task
    if isinstance(model, TextModel):
        return None
    layer = getattr(model, family.heads["classify"].last)
    is_absent = isinstance(layer, nn.Identity) if isinstance(model, ResNet) else layer is None
    return None if is_absent else "classify"


def _architecture(body: PublishedModel, family: Family, head: Head | None) -> str:
    """The name of transformers' class."""
    if not family.name:
        return "timm's ResNet"
    if head is not None:
        return family.name + head.suffix
    if isinstance(body, LanguageModel):
        return family.name + ("LMHeadModel" if isinstance(body, Gpt2) else "ForCausalLM")
    return family.name + ("Model" if getattr(body, "lm_head", None) is None else "ForMaskedLM")


def _labels(model: PublishedModel, head: Head) -> list[str]:
    """A head that was resized has lost its names."""
    layer = getattr(model, head.last)
    if not isinstance(layer, nn.Linear):
        raise structure.refusal(head.last, layer, "the format has one Linear layer")
    names = [str(name) for name in getattr(model, "labels", [])]
    return names if len(names) == len(layer.weight) else labels.numbered(len(layer.weight))


def _head_settings(model: PublishedModel, names: list[str], source: Settings) -> Settings:
    if not names:
        return {}
    changes = labels.as_settings(names)
    if isinstance(model, TextClassifier) and isinstance(model.backbone, LanguageModel):
        changes["pad_token_id"] = model.pad_token_id
    if source.get("problem_type") and len(names) != len(source.get("id2label") or range(2)):
        changes["problem_type"] = None  # it described another head
    return changes


def _timm_head_settings(names: list[str], source: Settings) -> Settings:
    changes: Settings = {"num_classes": len(names)}
    if names != labels.numbered(len(names)):
        changes["label_names"] = names
    elif source.get("num_classes") == len(names):
        changes |= {key: source[key] for key in labels.KEYS if key in source}
    return changes


def _dtype_settings(model: PublishedModel) -> Settings:
    """transformers loads a model in this type, so it must hold every weight."""
    types = {x.dtype.numpy.name for x in model.tensors().values() if x.dtype.is_float}
    name = min(types) if len(types) == 1 else "float64" if "float64" in types else "float32"
    return {"dtype": name, "torch_dtype": name}


def _weights(
    model: PublishedModel, body: PublishedModel, family: Family, head: Head | None
) -> dict[str, Array]:
    """The arrays by their names in a file. A tied one is stored at each of its paths."""
    arrays = _arrays(body)
    outside = {path: arrays.pop(path) for path in list(arrays) if path.startswith("lm_head.")}
    for path, name in ({} if head is None else head.layers).items():
        for kind, array in _arrays(model.modules().get(path)).items():
            outside[f"{name}.{kind}"] = array
            arrays.pop(f"{path}.{kind}", None)
    if isinstance(body, Gpt2):
        transpose_gpt2(arrays)
    prefix = family.prefix if outside or isinstance(body, LanguageModel) else ""
    return {prefix + family.name_of(path): array for path, array in arrays.items()} | outside


def _arrays(module: nn.Module | None) -> dict[str, Array]:
    found = () if module is None else members(module)
    return {path: x._read() for path, x in found if isinstance(x, Tensor)}


def _lacks_pooler(body: PublishedModel) -> bool:
    return getattr(body, "pooler", True) is None and getattr(body, "lm_head", None) is None


def _placeholder_pooler(body: Any) -> dict[str, Array]:
    """One that passes on the first token's state."""
    width, dtype = body.config.hidden_size, next(iter(body.parameters().values())).dtype.numpy
    outputs = getattr(body.config, "pooler_output_size", None) or width
    return {
        "pooler.dense.weight": np.eye(outputs, width).astype(dtype),
        "pooler.dense.bias": np.zeros(outputs, dtype),
    }


def _check(
    model: PublishedModel,
    settings: Settings,
    weights: dict[str, Array],
    task: Task | None,
    architecture: str,
) -> None:
    """Compare the model with the one that `pretrained` would build from the files."""
    family, stored = families.family_of(settings), FileWeights("the model")
    stored.update(weights)
    with tracing.Trace(devices.backend_of(None)).recording():
        outline = fitting.fit(family, family.build(settings), settings, stored, task, None).outline
    structure.require_same(model, outline, architecture)


def _write(
    target: Path, settings: Settings, weights: dict[str, Array], others: dict[str, Path]
) -> None:
    """Nothing in the folder is replaced until every new file is complete."""
    with files.naming(target, "write"):
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(files.PARTIAL_SUFFIX, ".", target) as staging:
            record.save(weights, Path(staging, _WEIGHTS), metadata={"format": "pt"})
            formats.write(Path(staging, _CONFIG), settings)
            for name, path in others.items():
                files.make_parents(Path(staging, name))
                with path.open("rb") as old, files.replacing(Path(staging, name)) as new:
                    shutil.copyfileobj(old, new)
            for name in [*others, _WEIGHTS, _CONFIG]:
                files.make_parents(target / name)
                files.rename(Path(staging, name), target / name)
        files.sync_folder(target)
