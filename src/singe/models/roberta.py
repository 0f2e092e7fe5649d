"""RoBERTa and XLM-R, with the parameter paths and the config of transformers' `RobertaModel`."""

from __future__ import annotations

from typing import Literal

from singe import nn
from singe.config import Config
from singe.core import dtypes
from singe.core.errors import ArgumentError
from singe.models import transformer_parts as parts
from singe.models.base import Settings, Task
from singe.models.bert import Embeddings, Encoder, Pooler, TextEncoder, TextEncoderConfig
from singe.models.text_classifier import HeadRecipe, head_dropout
from singe.module import Param
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.cumulative import cumulative_sum


class RobertaConfig(TextEncoderConfig, Config):
    """The settings of a `Roberta`, named as in its `config.json`, with transformers' defaults."""

    model_type: Literal["roberta", "xlm-roberta"] = "roberta"
    vocab_size: int = 50265
    pad_token_id: int = 1
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.pad_token_id < self.max_position_embeddings - 1:
            raise ArgumentError(
                f"RobertaConfig: positions count on from pad_token_id={self.pad_token_id}, which "
                f"leaves none of max_position_embeddings={self.max_position_embeddings}."
            )

    def init(self) -> Roberta:
        """A model with random weights."""
        return Roberta(self)


class MaskedTokenHead(nn.Module):
    """Predicts hidden tokens: states and the embedding table -> [batch, length, vocab_size]."""

    def __init__(self, config: RobertaConfig) -> None:
        self.dense = parts.linear(config.hidden_size, config.hidden_size, config.initializer_range)
        self.layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.bias = Param(creation.zeros((config.vocab_size,)))

    def forward(self, states: Tensor, table: Tensor) -> Tensor:
        return nn.linear(self.layer_norm(nn.gelu(self.dense(states))), table, self.bias)


class Roberta(TextEncoder):
    """RoBERTa or XLM-R: ids [batch, length] -> last hidden states [batch, length, hidden_size].

    Its inputs are those of `Bert`. Positions skip the tokens that equal `pad_token_id`. From a
    pre-training file it has `lm_head`, and no `pooler`.
    """

    config: RobertaConfig

    def __init__(self, config: RobertaConfig) -> None:
        self._check_config(config, RobertaConfig)
        self.config = config
        self.embeddings = Embeddings(config, padding_position=config.pad_token_id)
        self.encoder = Encoder(config)
        self.pooler: Pooler | None = Pooler(config)
        self.lm_head: MaskedTokenHead | None = None

    def token_logits(self, states: Tensor) -> Tensor:
        """The pre-training head's logits for each token: [batch, length, vocab_size]."""
        if self.lm_head is None:
            raise ArgumentError("Roberta.token_logits: this model's weights had no tied lm_head.")
        logits: Tensor = self.lm_head(states, self.embeddings.word_embeddings.weight)
        return logits

    def _longest(self) -> int:
        return self.config.max_position_embeddings - self.config.pad_token_id - 1

    def _positions(self, ids: Tensor) -> Tensor:
        real = (ids != self.config.pad_token_id).astype(dtypes.int64)
        return cumulative_sum(real, axis=1) * real + self.config.pad_token_id

    def _head_recipe(self, task: Task, settings: Settings) -> HeadRecipe:
        width, std = self.config.hidden_size, self.config.initializer_range
        dropout = head_dropout(settings, self.config.hidden_dropout_prob)
        layers: dict[str, nn.Module] = {"dropout": dropout}
        if task == "classify":
            dense = {"dense": parts.linear(width, width, std), "activation": nn.Tanh()}
            layers = {"input_dropout": nn.Dropout(dropout.p), **dense, **layers}
        return HeadRecipe(self.replace({"pooler": None, "lm_head": None}), layers, width, std)
