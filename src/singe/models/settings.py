"""Builds the model that a `config.json` describes, and refuses what would be computed wrongly."""

from collections.abc import Callable
from typing import TypeVar

from singe import nn
from singe.config import Config, schema
from singe.core.errors import ArgumentError
from singe.models.base import Settings
from singe.models.bert import Bert, BertConfig
from singe.models.distilbert import DistilBert, DistilBertConfig
from singe.models.gpt2 import Gpt2, Gpt2Config
from singe.models.llama import Llama, LlamaConfig
from singe.models.resnet import ResNet, ResNetConfig
from singe.models.roberta import Roberta, RobertaConfig
from singe.models.vit import Vit, VitConfig

C = TypeVar("C", bound=Config)

ALIASES = {
    "gpt2": {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    "distilbert": {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    },
}
"""Other names that transformers accepts for a config's fields. They take precedence."""


def require(settings: Settings, **implemented: object) -> None:
    """Raise for unsupported settings that would change the results. Empty ones are accepted."""
    for key, usual in implemented.items():
        if settings.get(key) and settings[key] != usual:
            only = "" if usual is None else f", only {usual!r}"
            raise ArgumentError(f"{key}={settings[key]!r} is not supported{only}.")


def timm_resnet(make: Callable[[int], ResNet], settings: Settings) -> ResNet:
    require(settings, model_args=None, global_pool="avg")
    if settings.get("global_pool") == "":
        raise ArgumentError("global_pool='' is not supported, only 'avg'.")
    classes = settings.get("num_classes", 1000)
    return make(1).replace({"fc": nn.Identity()}) if classes == 0 else make(classes)


def resnet(settings: Settings) -> ResNet:
    return _config(ResNetConfig, settings).init()


def bert(settings: Settings) -> Bert:
    _require_encoder(settings)
    return _config(BertConfig, settings).init()


def roberta(settings: Settings) -> Roberta:
    _require_encoder(settings)
    vocabulary = {"vocab_size": 30522} if settings.get("model_type") == "xlm-roberta" else {}
    return _config(RobertaConfig, vocabulary | settings).init()


def distilbert(settings: Settings) -> DistilBert:
    require(settings, is_causal=False, pruned_heads=None)
    return _config(DistilBertConfig, settings).init()


def vit(settings: Settings) -> Vit:
    config = _config(VitConfig, settings)
    head_dim = config.hidden_size // config.num_attention_heads
    require(settings, is_causal=False, pruned_heads=None, pooler_act="tanh", head_dim=head_dim)
    return config.init()


def gpt2(settings: Settings) -> Gpt2:
    _require_decoder(settings)
    return _config(Gpt2Config, settings).init()


def llama(settings: Settings) -> Llama:
    _require_decoder(settings)
    dropout = settings.get("attention_dropout") or 0.0
    return _config(LlamaConfig, settings | _rope(settings) | {"attention_dropout": dropout}).init()


def _rope(settings: Settings) -> Settings:
    """`rope_theta` and `rope_scaling`, which transformers 5 joins into `rope_parameters`."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := settings.get(key) or {}, dict):
        raise ArgumentError(f"{key} must be a table of settings, got {given!r}.")
    scaling = dict(given)
    partial = scaling.pop("partial_rotary_factor", settings.get("partial_rotary_factor"))
    require({"partial_rotary_factor": partial}, partial_rotary_factor=1)
    theta = scaling.pop("rope_theta", settings.get("rope_theta", LlamaConfig.rope_theta))
    kind = scaling.setdefault("rope_type", scaling.pop("type", "default"))
    if kind == "default":
        require(scaling, **dict.fromkeys(scaling.keys() - {"rope_type"}))
        return {"rope_theta": theta, "rope_scaling": None}
    if kind == "llama3":
        length = "original_max_position_embeddings"
        longest = settings.get("max_position_embeddings", LlamaConfig.max_position_embeddings)
        scaling[length] = settings.get(length, scaling.get(length, longest))
    return {"rope_theta": theta, "rope_scaling": scaling}


def _require_encoder(settings: Settings) -> None:
    require(
        settings,
        position_embedding_type="absolute",
        is_decoder=False,
        is_causal=False,
        add_cross_attention=False,
        pruned_heads=None,
    )


def _require_decoder(settings: Settings) -> None:
    require(settings, add_cross_attention=False, pruned_heads=None)
    if settings.get("is_causal") is False:
        raise ArgumentError("is_causal=False is not supported.")


def _config(cls: type[C], settings: Settings) -> C:
    """Build a config from the keys that are its fields. The rest are for heads and tokenizers."""
    fields = {key: settings[key] for key in schema.hints_of(cls) if key in settings}
    aliases = ALIASES.get(getattr(cls, "model_type", ""), {})
    fields |= {name: settings[alias] for alias, name in aliases.items() if alias in settings}
    return schema.from_table(cls, fields, cls.__name__)
