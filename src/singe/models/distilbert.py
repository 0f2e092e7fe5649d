"""DistilBERT: the layers and parameter paths of `Bert`, with a config of its own."""

from __future__ import annotations

from typing import Literal

from singe import nn
from singe.config import Config
from singe.models import transformer_parts as parts
from singe.models.base import Settings, Task
from singe.models.bert import BertConfig, Embeddings, Encoder, TextEncoder
from singe.models.text_classifier import HeadRecipe


class DistilBertConfig(Config):
    """The settings of a `DistilBert`, named as in `config.json`, with transformers' defaults."""

    model_type: Literal["distilbert"] = "distilbert"
    vocab_size: int = 30522
    max_position_embeddings: int = 512
    n_layers: int = 6
    n_heads: int = 12
    dim: int = 768
    hidden_dim: int = 3072
    activation: parts.Activation = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    seq_classif_dropout: float = 0.2
    initializer_range: float = 0.02
    pad_token_id: int | None = 0

    def __post_init__(self) -> None:
        parts.check_sizes(self, "vocab_size", "max_position_embeddings")
        parts.check_sizes(self, "n_layers", "n_heads", "dim", "hidden_dim")
        parts.check_heads(self, "n_heads", "dim")
        parts.check_floats(self, "dropout", "attention_dropout", "seq_classif_dropout", most=1)
        parts.check_floats(self, "initializer_range")
        parts.check_padding(self)

    def init(self) -> DistilBert:
        """A model with random weights."""
        return DistilBert(self)


class DistilBert(TextEncoder):
    """A text encoder: ids [batch, length] -> last hidden states [batch, length, dim].

    It is a `Bert` without `token_type_ids` and `pooler`, and has that model's parameter paths.
    """

    config: DistilBertConfig

    def __init__(self, config: DistilBertConfig) -> None:
        self._check_config(config, DistilBertConfig)
        as_bert = BertConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.dim,
            num_hidden_layers=config.n_layers,
            num_attention_heads=config.n_heads,
            intermediate_size=config.hidden_dim,
            hidden_act=config.activation,
            hidden_dropout_prob=config.dropout,
            attention_probs_dropout_prob=config.attention_dropout,
            max_position_embeddings=config.max_position_embeddings,
            initializer_range=config.initializer_range,
            pad_token_id=config.pad_token_id,
        )
        self.config = config
        self.embeddings = Embeddings(as_bert).replace({"token_type_embeddings": None})
        dropouts = [f"layer.{n}.attention.output.dropout" for n in range(config.n_layers)]
        self.encoder = Encoder(as_bert).replace({path: nn.Identity() for path in dropouts})

    def _head_recipe(self, task: Task, settings: Settings) -> HeadRecipe:
        width, std = self.config.dim, self.config.initializer_range
        if task == "tag":
            return HeadRecipe(self, {"dropout": nn.Dropout(self.config.dropout)}, width, std)
        layers = {
            "dense": parts.linear(width, width, std),
            "activation": nn.ReLU(),
            "dropout": nn.Dropout(self.config.seq_classif_dropout),
        }
        return HeadRecipe(self, layers, width, std)
