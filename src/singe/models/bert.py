"""BERT, with the parameter paths and the config of transformers' `BertModel`."""

from __future__ import annotations

from typing import Any, Literal

from singe import nn
from singe.config import Config
from singe.core.errors import ArgumentError
from singe.models import tokens
from singe.models import transformer_parts as parts
from singe.models.base import Settings, Task
from singe.models.text_classifier import HeadRecipe, TextModel, head_dropout
from singe.models.tokens import Tokens
from singe.tensor.base import Tensor


class EncoderConfig(Config):
    """The settings of BERT's layers, which other architectures have too.

    Their configs also derive from `Config` directly, so that their files need no type tag.
    """

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: parts.Activation = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        parts.check_sizes(self, "hidden_size", "intermediate_size")
        parts.check_sizes(self, "num_hidden_layers", "num_attention_heads")
        parts.check_heads(self, "num_attention_heads", "hidden_size")
        parts.check_floats(self, "hidden_dropout_prob", "attention_probs_dropout_prob", most=1)
        parts.check_floats(self, "initializer_range", "layer_norm_eps")


class TextEncoderConfig(EncoderConfig):
    """The settings of BERT's layers and embeddings."""

    vocab_size: int = 30522
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    pad_token_id: int | None = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        parts.check_sizes(self, "vocab_size", "max_position_embeddings", "type_vocab_size")
        parts.check_padding(self)


class BertConfig(TextEncoderConfig, Config):
    """The settings of a `Bert`, named as in its `config.json`. The defaults are BERT-base's."""

    model_type: Literal["bert"] = "bert"

    def init(self) -> Bert:
        """A model with random weights."""
        return Bert(self)


class Embeddings(nn.Module):
    """The normalized sum of a vector for each token, its position and its segment."""

    def __init__(self, config: TextEncoderConfig, padding_position: int | None = None) -> None:
        width, std = config.hidden_size, config.initializer_range
        positions, segments = config.max_position_embeddings, config.type_vocab_size
        self.word_embeddings = parts.embedding(config.vocab_size, width, std, config.pad_token_id)
        self.position_embeddings = parts.embedding(positions, width, std, padding_position)
        self.token_type_embeddings: nn.Embedding | None = parts.embedding(segments, width, std)
        self.LayerNorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, ids: Tensor, types: Tensor | None, positions: Tensor | None = None) -> Tensor:
        x, places = self.word_embeddings(ids), self.position_embeddings
        if (segments := self.token_type_embeddings) is not None:
            x = x + (segments.weight[0] if types is None else segments(types))
        x = x + (places.weight[: ids.shape[1]] if positions is None else places(positions))
        y: Tensor = self.dropout(self.LayerNorm(x))
        return y


class SelfAttention(nn.Module):
    """Attention without its output projection: [batch, length, width] -> the same."""

    def __init__(self, config: EncoderConfig, bias: bool = True) -> None:
        width, std = config.hidden_size, config.initializer_range
        self.query, self.key, self.value = (parts.linear(width, width, std, bias) for _ in range(3))
        self.num_heads = config.num_attention_heads
        # Never called, but kept as a layer so that `with_mode(only=nn.Dropout)` finds it.
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        query, key, value = (
            parts.split_heads(project(x), self.num_heads)
            for project in (self.query, self.key, self.value)
        )
        rate = self.dropout.p if self.dropout.training else 0.0
        return parts.join_heads(nn.scaled_dot_product_attention(query, key, value, visible, rate))


class Output(nn.Module):
    """The end of each sublayer: a projection, dropout, the residual connection and a norm."""

    def __init__(self, config: EncoderConfig, inputs: int) -> None:
        self.dense = parts.linear(inputs, config.hidden_size, config.initializer_range)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        y: Tensor = self.LayerNorm(self.dropout(self.dense(x)) + residual)
        return y


class Attention(nn.Module):
    """The attention sublayer, with its output projection and residual connection."""

    def __init__(self, config: EncoderConfig) -> None:
        self.self = SelfAttention(config)
        self.output = Output(config, config.hidden_size)

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        y: Tensor = self.output(self.self(x, visible), x)
        return y


def intermediate(config: EncoderConfig) -> nn.Sequential:
    """The first half of the feed-forward network."""
    dense = parts.linear(config.hidden_size, config.intermediate_size, config.initializer_range)
    return nn.Sequential({"dense": dense, "activation": parts.ACTIVATIONS[config.hidden_act]()})


class Layer(nn.Module):
    """Attention, then a feed-forward network: [batch, length, width] -> the same."""

    def __init__(self, config: EncoderConfig) -> None:
        self.attention = Attention(config)
        self.intermediate = intermediate(config)
        self.output = Output(config, config.intermediate_size)

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        x = self.attention(x, visible)
        y: Tensor = self.output(self.intermediate(x), x)
        return y


class Encoder(nn.Module):
    """The layers, one after another."""

    def __init__(self, config: EncoderConfig) -> None:
        self.layer = [Layer(config) for _ in range(config.num_hidden_layers)]

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        for layer in self.layer:
            x = layer(x, visible)
        return x


class Pooler(nn.Module):
    """A summary from the first token's state: [batch, length, width] -> [batch, width]."""

    def __init__(self, config: EncoderConfig, outputs: int | None = None) -> None:
        width = config.hidden_size
        self.dense = parts.linear(width, outputs or width, config.initializer_range)

    def forward(self, states: Tensor) -> Tensor:
        return nn.tanh(self.dense(states[:, 0]))


class TextEncoder(TextModel):
    """Embeddings and then BERT's layers: ids [batch, length] -> [batch, length, width]."""

    config: Any
    embeddings: Embeddings
    encoder: Encoder

    def forward(
        self,
        ids: Tokens,
        attention_mask: Tokens | None = None,
        token_type_ids: Tokens | None = None,
    ) -> Tensor:
        name, table = type(self).__name__, self.embeddings.word_embeddings.weight
        words = tokens.checked_ids(name, ids, table, self._longest())
        visible = types = None
        if attention_mask is not None:
            visible = tokens.checked_mask(name, attention_mask, words)[:, None, None, :]
        if token_type_ids is not None:
            if self.embeddings.token_type_embeddings is None:
                raise ArgumentError(f"{name} takes no token_type_ids.")
            count = self.config.type_vocab_size
            types = tokens.checked_indices(name, "token_type_ids", token_type_ids, words, count)
        x = self.embeddings(words, types, self._positions(words))
        states: Tensor = self.encoder(x, visible)
        return states

    def _longest(self) -> int:
        return int(self.config.max_position_embeddings)

    def _positions(self, ids: Tensor) -> Tensor | None:
        """None counts from the first column."""
        return None


class Bert(TextEncoder):
    """A text encoder: ids [batch, length] -> last hidden states [batch, length, hidden_size].

    `attention_mask` is 1 or True at real tokens and 0 at padding, and `token_type_ids` says which
    text of a pair a token belongs to. Each may be a tensor, an array or lists. `pooler(states)`
    gives the pooled output, [batch, hidden_size]; `pooler` is None if the weights had none.
    """

    config: BertConfig

    def __init__(self, config: BertConfig) -> None:
        self._check_config(config, BertConfig)
        self.config = config
        self.embeddings = Embeddings(config)
        self.encoder = Encoder(config)
        self.pooler: Pooler | None = Pooler(config)

    def _head_recipe(self, task: Task, settings: Settings) -> HeadRecipe:
        config = self.config
        backbone = self.replace({"pooler": Pooler(config) if task == "classify" else None})
        dropout = head_dropout(settings, config.hidden_dropout_prob)
        sizes = config.hidden_size, config.initializer_range
        return HeadRecipe(backbone, {"dropout": dropout}, *sizes)

    def _summary(self, states: Tensor, ids: Tokens, mask: Tokens | None, pad: int | None) -> Tensor:
        return states[:, 0] if self.pooler is None else self.pooler(states)
