"""Llama, with the parameter paths and the config of transformers' `LlamaModel`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from singe import nn
from singe.config import Config
from singe.core import dtypes
from singe.core.errors import ArgumentError
from singe.models import rotary
from singe.models import transformer_parts as parts
from singe.models.language_model import LanguageModel, attend_causally
from singe.nn import KeyValueCache
from singe.nn.attention.positions import rotate
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation

Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of each token's angles: [batch or 1, 1, length, head_dim / 2]."""


class LlamaConfig(Config):
    """The settings of a `Llama`, named as in its `config.json`. The defaults are Llama 7B's.

    `rope_scaling` is a dict whose `rope_type` is "linear" or "llama3", with that type's settings.
    """

    model_type: Literal["llama"] = "llama"
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: parts.Activation = "silu"
    max_position_embeddings: int = 2048
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = 2

    def __post_init__(self) -> None:
        parts.check_sizes(self, "vocab_size", "hidden_size", "intermediate_size")
        parts.check_sizes(self, "num_hidden_layers", "num_attention_heads")
        parts.check_sizes(self, "max_position_embeddings")
        parts.check_heads(self, "num_attention_heads", "hidden_size")
        if self.num_key_value_heads is not None:
            parts.check_sizes(self, "num_key_value_heads")
            parts.check_heads(self, "num_key_value_heads", "num_attention_heads")
        if self._head_width < 2 or self._head_width % 2:
            raise ArgumentError(
                f"LlamaConfig: head_dim must be even and positive, got {self._head_width}."
            )
        parts.check_floats(self, "attention_dropout", most=1)
        parts.check_floats(self, "initializer_range", "rms_norm_eps")
        parts.check_padding(self)
        checks.between("LlamaConfig", "rope_theta", self.rope_theta, 1, math.inf)
        rotary.frequencies(2, self.rope_theta, self.rope_scaling)

    @property
    def _head_width(self) -> int:
        usual = self.hidden_size // self.num_attention_heads
        return usual if self.head_dim is None else self.head_dim

    @property
    def _key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def init(self) -> Llama:
        """A model with random weights."""
        return Llama(self)


class GroupedAttention(nn.Module):
    """Causal self-attention with rotary positions, in which queries may share keys and values."""

    def __init__(self, config: LlamaConfig) -> None:
        width, options = config.hidden_size, (config.initializer_range, config.attention_bias)
        self.head_dim = config._head_width
        queries = config.num_attention_heads * self.head_dim
        keys = config._key_heads * self.head_dim
        self.q_proj = parts.linear(width, queries, *options)
        self.k_proj = parts.linear(width, keys, *options)
        self.v_proj = parts.linear(width, keys, *options)
        self.o_proj = parts.linear(queries, width, *options)
        self.dropout = nn.Dropout(config.attention_dropout)

    def forward(
        self, x: Tensor, rotation: Rotation, visible: Tensor | None, cache: KeyValueCache | None
    ) -> tuple[Tensor, KeyValueCache | None]:
        projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        query, key, value = (parts.split_heads(y, y.shape[2] // self.head_dim) for y in projected)
        heads = rotate(query, *rotation), rotate(key, *rotation), value
        y, cache = attend_causally(heads, visible, cache, self.dropout)
        return self.o_proj(y), cache


class GatedFeedForward(nn.Module):
    """A feed-forward network whose activations scale a second projection."""

    def __init__(self, config: LlamaConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        options = config.initializer_range, config.mlp_bias
        self.gate_proj = parts.linear(width, inner, *options)
        self.up_proj = parts.linear(width, inner, *options)
        self.down_proj = parts.linear(inner, width, *options)
        self.act_fn = parts.ACTIVATIONS[config.hidden_act]()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return y


class LlamaBlock(nn.Module):
    """A pre-norm block: attention and a feed-forward network, each with a residual connection."""

    def __init__(self, config: LlamaConfig) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = GroupedAttention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedFeedForward(config)

    def forward(
        self, x: Tensor, rotation: Rotation, visible: Tensor | None, cache: KeyValueCache | None
    ) -> tuple[Tensor, KeyValueCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), rotation, visible, cache)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(LanguageModel):
    """A language model: ids [batch, length] -> next-token logits [batch, length, vocab_size].

    Its inputs and methods are those of `Gpt2`.
    """

    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        self._check_config(config, LlamaConfig)
        width, std = config.hidden_size, config.initializer_range
        self.config = config
        self.embed_tokens = parts.embedding(config.vocab_size, width, std, config.pad_token_id)
        self.layers = [LlamaBlock(config) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else parts.linear(width, config.vocab_size, std, bias=False)

    def _table(self) -> Tensor:
        return self.embed_tokens.weight

    def _longest(self) -> int:
        return self.config.max_position_embeddings

    def _cache_sizes(self) -> tuple[int, int, int]:
        return len(self.layers), self.config._key_heads, self.config._head_width

    def _states(
        self,
        ids: Tensor,
        positions: Tensor | None,
        mask: Tensor | None,
        caches: Sequence[KeyValueCache | None],
    ) -> tuple[Tensor, list[KeyValueCache | None]]:
        x = self.embed_tokens(ids)
        if positions is None:
            positions = creation.positions_along(ids, 1)
        rotation = self._rotation(positions, dtypes.widened(x.dtype))
        visible = None if mask is None else mask[:, None, None, :]
        updated = []
        for block, cache in zip(self.layers, caches, strict=True):
            x, cache = block(x, rotation, visible, cache)
            updated.append(cache)
        return self.norm(x), updated

    def _rotation(self, positions: Tensor, dtype: dtypes.DType) -> Rotation:
        # Computed for each call: a table of every position would take up to 64 MB.
        config = self.config
        steps = rotary.frequencies(config._head_width, config.rope_theta, config.rope_scaling)
        angles = positions[:, None, :, None].astype(dtype)
        angles = angles * creation.tensor(steps, dtype, positions.device)
        return angles.cos(), angles.sin()
