"""Maps published configs and weights onto singe's models."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from singe import nn
from singe.config import Config, schema
from singe.core.backend import Array
from singe.core.callsite import warn
from singe.core.errors import ArgumentError, FormatError
from singe.models.bert import Bert, BertConfig
from singe.models.gpt2 import Gpt2, Gpt2Config
from singe.models.resnet import ResNet, resnet18, resnet50
from singe.record.elements import same_bits
from singe.train.run import store

C = TypeVar("C", bound=Config)

Settings = dict[str, Any]
Weights = dict[str, Array]

_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_GPT2_PROJECTION = re.compile(r"h\.\d+\.(attn|mlp)\.c_\w+\.weight")


class Architecture(NamedTuple):
    build: Callable[[Settings], nn.Module]
    """Builds the model that a `config.json` describes."""
    adapt: Callable[[Any, Weights, str], nn.Module]
    """Renames and transposes the weights in place, and returns the model to load them into."""


def architecture_of(settings: Settings) -> Architecture:
    if store.VERSION_KEY in settings:
        raise ArgumentError(
            "it is a Learner's, and the run needs it as it is. Fill a model with singe.load(path, "
            "like=model), or save the model and its config in another folder."
        )
    # timm writes the first key, and transformers the second.
    name = settings.get("architecture") or settings.get("model_type")
    if not isinstance(name, str) or name not in _KNOWN:
        classes = settings.get("architectures")
        found = f"the architecture {name!r} is unknown" if name else "no model_type is given"
        raise ArgumentError(
            f"{found}{f' (its classes: {classes})' if classes else ''}. Those known are "
            f"{', '.join(_KNOWN)}."
        )
    # A model with custom code may compute anything, whatever its `model_type` says.
    _require(settings, auto_map=None, quantization_config=None)
    return _KNOWN[name]


def _require(settings: Settings, **implemented: object) -> None:
    """Raise for unsupported settings that would change the results. Empty ones are accepted."""
    for key, usual in implemented.items():
        if settings.get(key) and settings[key] != usual:
            only = "" if usual is None else f", only {usual!r}"
            raise ArgumentError(f"{key}={settings[key]!r} is not supported{only}.")


def _timm(make: Callable[[int], ResNet]) -> Architecture:
    def build(settings: Settings) -> ResNet:
        _require(settings, model_args=None, global_pool="avg")
        if settings.get("global_pool") == "":
            raise ArgumentError("global_pool='' is not supported, only 'avg'.")
        classes = settings.get("num_classes", 1000)
        return make(1).replace({"fc": nn.Identity()}) if classes == 0 else make(classes)

    return Architecture(build, _adapt_resnet)


def _adapt_resnet(model: ResNet, weights: Weights, _: str) -> ResNet:
    for path in model.tensors():
        if path.endswith(".num_batches_tracked"):  # older files have no such counters
            weights.setdefault(path, np.zeros((), np.int64))
    return model


def _build_bert(settings: Settings) -> Bert:
    _require(
        settings,
        position_embedding_type="absolute",
        is_decoder=False,
        is_causal=False,
        add_cross_attention=False,
        pruned_heads=None,
    )
    return _config(BertConfig, settings).init()


def _adapt_bert(model: Bert, weights: Weights, source: str) -> Bert:
    _drop(weights, r"cls\..*")  # the pre-training heads
    _drop_task_head(weights, "bert.", source)
    _rename(weights, r"^bert\.", "", source)
    _rename(weights, r"LayerNorm\.gamma$", "LayerNorm.weight", source)
    _rename(weights, r"LayerNorm\.beta$", "LayerNorm.bias", source)
    _drop(weights, r"embeddings\.(position|token_type)_ids")
    has_pooler = any(path.startswith("pooler.") for path in weights)
    return model if has_pooler else model.replace({"pooler": None})


def _build_gpt2(settings: Settings) -> Gpt2:
    _require(settings, add_cross_attention=False, pruned_heads=None)
    if settings.get("is_causal") is False:
        raise ArgumentError("is_causal=False is not supported.")
    aliased = {name: settings[alias] for alias, name in _GPT2_ALIASES.items() if alias in settings}
    return _config(Gpt2Config, settings | aliased).init()


def _adapt_gpt2(model: Gpt2, weights: Weights, source: str) -> Gpt2:
    head = weights.pop("lm_head.weight", None)
    _drop_task_head(weights, "transformer.", source)
    _rename(weights, r"^transformer\.", "", source)
    _drop(weights, r"h\.\d+\.attn\.(bias|masked_bias)")  # the causal mask
    if head is not None:
        path = "wte.weight" if model.lm_head is None else "lm_head.weight"
        if not same_bits(weights.setdefault(path, head), head):
            raise FormatError(
                f"{source} holds an lm_head that differs from wte, though its config ties them. "
                'Set "tie_word_embeddings" to false there.'
            )
    # transformers stores projections as [in, out] and singe.save as [out, in]. Some are square, so
    # detect the layout from one that never is.
    width, probe = model.config.n_embd, weights.get("h.0.attn.c_attn.weight")
    if probe is not None and probe.shape == (width, 3 * width):
        for path in filter(_GPT2_PROJECTION.fullmatch, list(weights)):
            weights[path] = np.ascontiguousarray(weights[path].T)
    return model


def _config(cls: type[C], settings: Settings) -> C:
    """Build a config from the keys that are its fields. The rest are for heads and tokenizers."""
    fields = {key: settings[key] for key in schema.hints_of(cls) if key in settings}
    return schema.from_table(cls, fields, cls.__name__)


def _drop(weights: Weights, pattern: str) -> None:
    for path in [path for path in weights if re.fullmatch(pattern, path)]:
        del weights[path]


def _drop_task_head(weights: Weights, prefix: str, source: str) -> None:
    """If the model's weights have a prefix, drop the others, which belong to a task's head."""
    outside = [path for path in weights if not path.startswith(prefix)]
    if 0 < len(outside) < len(weights):
        warn(
            f"pretrained: {source} was tuned for a task, whose head is left out: "
            f"{', '.join(outside)}. singe.load reads those tensors from there."
        )
        for path in outside:
            del weights[path]


def _rename(weights: Weights, pattern: str, replacement: str, source: str) -> None:
    for old in list(weights):
        if (new := re.sub(pattern, replacement, old)) != old:
            if new in weights:
                raise FormatError(f"{source} holds both {old!r} and {new!r}.")
            weights[new] = weights.pop(old)


_KNOWN = {
    "bert": Architecture(_build_bert, _adapt_bert),
    "gpt2": Architecture(_build_gpt2, _adapt_gpt2),
    "resnet18": _timm(resnet18),
    "resnet50": _timm(resnet50),
}
