"""BERT, with the parameter paths and the config of transformers' `BertModel`."""

from __future__ import annotations

from typing import Literal

from singe import nn
from singe.config import Config
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.models import tokens
from singe.models import transformer_parts as parts
from singe.models.tokens import Tokens
from singe.tensor.base import Tensor


class BertConfig(Config):
    """The settings of a `Bert`, named as in its `config.json`. The defaults are BERT-base's."""

    model_type: Literal["bert"] = "bert"
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: parts.Activation = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0

    def __post_init__(self) -> None:
        parts.check_sizes(self, "hidden_size", "intermediate_size")
        parts.check_sizes(self, "num_hidden_layers", "num_attention_heads")
        parts.check_sizes(self, "vocab_size", "max_position_embeddings", "type_vocab_size")
        parts.check_heads(self, "num_attention_heads", "hidden_size")
        parts.check_floats(self, "hidden_dropout_prob", "attention_probs_dropout_prob", most=1)
        parts.check_floats(self, "initializer_range", "layer_norm_eps")
        if not -self.vocab_size <= (self.pad_token_id or 0) < self.vocab_size:
            raise ArgumentError(
                f"BertConfig: pad_token_id={self.pad_token_id} is beyond {self.vocab_size} tokens."
            )

    def init(self) -> Bert:
        """A model with random weights."""
        return Bert(self)


class Embeddings(nn.Module):
    """The normalized sum of a vector for each token, its position and its segment."""

    def __init__(self, config: BertConfig) -> None:
        width, std = config.hidden_size, config.initializer_range
        self.word_embeddings = parts.embedding(config.vocab_size, width, std, config.pad_token_id)
        self.position_embeddings = parts.embedding(config.max_position_embeddings, width, std)
        self.token_type_embeddings = parts.embedding(config.type_vocab_size, width, std)
        self.LayerNorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, ids: Tensor, types: Tensor | None) -> Tensor:
        segments = self.token_type_embeddings
        x = self.word_embeddings(ids) + (segments.weight[0] if types is None else segments(types))
        y: Tensor = self.dropout(
            self.LayerNorm(x + self.position_embeddings.weight[: ids.shape[1]])
        )
        return y


class SelfAttention(nn.Module):
    """Attention without its output projection: [batch, length, width] -> the same."""

    def __init__(self, config: BertConfig) -> None:
        width, std = config.hidden_size, config.initializer_range
        self.query, self.key, self.value = (parts.linear(width, width, std) for _ in range(3))
        self.num_heads = config.num_attention_heads
        # Never called, but kept as a layer so that `with_mode(only=nn.Dropout)` finds it.
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        query, key, value = (
            parts.split_heads(project(x), self.num_heads)
            for project in (self.query, self.key, self.value)
        )
        rate = self.dropout.p if self.dropout.training else 0.0
        return parts.join_heads(nn.scaled_dot_product_attention(query, key, value, visible, rate))


class Output(nn.Module):
    """The end of each sublayer: a projection, dropout, the residual connection and a norm."""

    def __init__(self, config: BertConfig, inputs: int) -> None:
        self.dense = parts.linear(inputs, config.hidden_size, config.initializer_range)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        y: Tensor = self.LayerNorm(self.dropout(self.dense(x)) + residual)
        return y


class Attention(nn.Module):
    """The attention sublayer, with its output projection and residual connection."""

    def __init__(self, config: BertConfig) -> None:
        self.self = SelfAttention(config)
        self.output = Output(config, config.hidden_size)

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        y: Tensor = self.output(self.self(x, visible), x)
        return y


class Layer(nn.Module):
    """Attention, then a feed-forward network: [batch, length, width] -> the same."""

    def __init__(self, config: BertConfig) -> None:
        self.attention = Attention(config)
        dense = parts.linear(config.hidden_size, config.intermediate_size, config.initializer_range)
        activation = parts.ACTIVATIONS[config.hidden_act]()
        self.intermediate = nn.Sequential({"dense": dense, "activation": activation})
        self.output = Output(config, config.intermediate_size)

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        x = self.attention(x, visible)
        y: Tensor = self.output(self.intermediate(x), x)
        return y


class Encoder(nn.Module):
    """The layers, one after another."""

    def __init__(self, config: BertConfig) -> None:
        self.layer = [Layer(config) for _ in range(config.num_hidden_layers)]

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        for layer in self.layer:
            x = layer(x, visible)
        return x


class Pooler(nn.Module):
    """A summary from the first token's state: [batch, length, width] -> [batch, width]."""

    def __init__(self, config: BertConfig) -> None:
        self.dense = parts.linear(config.hidden_size, config.hidden_size, config.initializer_range)

    def forward(self, states: Tensor) -> Tensor:
        return nn.tanh(self.dense(states[:, 0]))


class Bert(nn.Module):
    """A text encoder: ids [batch, length] -> last hidden states [batch, length, hidden_size].

    `attention_mask` is 1 or True at real tokens and 0 at padding, and `token_type_ids` says which
    text of a pair a token belongs to. Each may be a tensor, an array or lists. `pooler(states)`
    gives the pooled output, [batch, hidden_size]; `pooler` is None if the weights had none.
    """

    def __init__(self, config: BertConfig) -> None:
        if not isinstance(config, BertConfig):
            raise ArgumentTypeError(
                f"Bert: expected a models.BertConfig, got {type(config).__name__}. For published "
                "weights, use models.pretrained(name_or_folder)."
            )
        self.config = config
        self.embeddings = Embeddings(config)
        self.encoder = Encoder(config)
        self.pooler: Pooler | None = Pooler(config)

    def forward(
        self,
        ids: Tokens,
        attention_mask: Tokens | None = None,
        token_type_ids: Tokens | None = None,
    ) -> Tensor:
        config, table = self.config, self.embeddings.word_embeddings.weight
        words = tokens.checked_ids("Bert", ids, table, config.max_position_embeddings)
        visible = types = None
        if attention_mask is not None:
            visible = tokens.checked_mask("Bert", attention_mask, words)[:, None, None, :]
        if token_type_ids is not None:
            count = config.type_vocab_size
            types = tokens.checked_indices("Bert", "token_type_ids", token_type_ids, words, count)
        states: Tensor = self.encoder(self.embeddings(words, types), visible)
        return states
