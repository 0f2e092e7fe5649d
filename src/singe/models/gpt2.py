"""GPT-2, with the parameter paths and the config of transformers' `GPT2Model`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from singe import nn
from singe.config import Config
from singe.models import transformer_parts as parts
from singe.models.language_model import LanguageModel, attend_causally
from singe.nn import KeyValueCache
from singe.tensor.base import Tensor
from singe.tensor.ops.stacking import split


class Gpt2Config(Config):
    """The settings of a `Gpt2`, named as in its `config.json`. The defaults are GPT-2 small's."""

    model_type: Literal["gpt2"] = "gpt2"
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: parts.Activation = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    eos_token_id: int | tuple[int, ...] | None = 50256

    def __post_init__(self) -> None:
        parts.check_sizes(self, "vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
        if self.n_inner is not None:
            parts.check_sizes(self, "n_inner")
        parts.check_heads(self, "n_head", "n_embd")
        parts.check_floats(self, "resid_pdrop", "embd_pdrop", "attn_pdrop", most=1)
        parts.check_floats(self, "layer_norm_epsilon", "initializer_range")

    def init(self) -> Gpt2:
        """A model with random weights."""
        return Gpt2(self)


def _residual_projection(config: Gpt2Config, inputs: int) -> nn.Linear:
    """A projection with a smaller initial scale, since each block adds two to the residual."""
    std = config.initializer_range / math.sqrt(2 * config.n_layer)
    return parts.linear(inputs, config.n_embd, std)


class CausalAttention(nn.Module):
    """Causal self-attention: [batch, length, width] -> the same, and the cache if it has one."""

    def __init__(self, config: Gpt2Config, depth: int) -> None:
        self.c_attn = parts.linear(config.n_embd, 3 * config.n_embd, config.initializer_range)
        self.c_proj = _residual_projection(config, config.n_embd)
        # Never called, but kept as a layer so that `with_mode(only=nn.Dropout)` finds it.
        self.attn_dropout = nn.Dropout(config.attn_pdrop)
        self.resid_dropout = nn.Dropout(config.resid_pdrop)
        self.num_heads = config.n_head
        scale = math.sqrt(config.n_head / config.n_embd) if config.scale_attn_weights else 1.0
        self.scale = scale / depth if config.scale_attn_by_inverse_layer_idx else scale

    def forward(
        self, x: Tensor, visible: Tensor | None, cache: KeyValueCache | None
    ) -> tuple[Tensor, KeyValueCache | None]:
        thirds = split(self.c_attn(x), 3, axis=-1)
        heads = [parts.split_heads(third, self.num_heads) for third in thirds]
        y, cache = attend_causally(heads, visible, cache, self.attn_dropout, self.scale)
        return self.resid_dropout(self.c_proj(y)), cache


class Block(nn.Module):
    """A pre-norm block: attention and a feed-forward network, each with a residual connection."""

    def __init__(self, config: Gpt2Config, depth: int) -> None:
        width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        self.ln_1 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.attn = CausalAttention(config, depth)
        self.ln_2 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.mlp = nn.Sequential(
            {
                "c_fc": parts.linear(width, inner, config.initializer_range),
                "act": parts.ACTIVATIONS[config.activation_function](),
                "c_proj": _residual_projection(config, inner),
                "dropout": nn.Dropout(config.resid_pdrop),
            }
        )

    def forward(
        self, x: Tensor, visible: Tensor | None, cache: KeyValueCache | None
    ) -> tuple[Tensor, KeyValueCache | None]:
        attended, cache = self.attn(self.ln_1(x), visible, cache)
        x = x + attended
        return x + self.mlp(self.ln_2(x)), cache


class Gpt2(LanguageModel):
    """A language model: ids [batch, length] -> next-token logits [batch, length, vocab_size].

    `attention_mask` is 1 or True at real tokens and 0 at padding. As in transformers, positions
    count from the first column unless `position_ids` gives them. Each may be a tensor, an array or
    lists. The projections are `nn.Linear` layers, so their weights are the published ones
    transposed.
    """

    config: Gpt2Config

    def __init__(self, config: Gpt2Config) -> None:
        self._check_config(config, Gpt2Config)
        width, std = config.n_embd, config.initializer_range
        self.config = config
        self.wte = parts.embedding(config.vocab_size, width, std)
        self.wpe = parts.embedding(config.n_positions, width, std)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = [Block(config, depth) for depth in range(1, config.n_layer + 1)]
        self.ln_f = nn.LayerNorm(width, config.layer_norm_epsilon)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else parts.linear(width, config.vocab_size, std, bias=False)

    def _table(self) -> Tensor:
        return self.wte.weight

    def _longest(self) -> int:
        return self.config.n_positions

    def _cache_sizes(self) -> tuple[int, int, int]:
        return len(self.h), self.config.n_head, self.config.n_embd // self.config.n_head

    def _states(
        self,
        ids: Tensor,
        positions: Tensor | None,
        mask: Tensor | None,
        caches: Sequence[KeyValueCache | None],
    ) -> tuple[Tensor, list[KeyValueCache | None]]:
        places = self.wpe.weight[: ids.shape[1]] if positions is None else self.wpe(positions)
        x = self.drop(self.wte(ids) + places)
        visible = None if mask is None else mask[:, None, None, :]
        updated = []
        for block, cache in zip(self.h, caches, strict=True):
            x, cache = block(x, visible, cache)
            updated.append(cache)
        return self.ln_f(x), updated


Attention = CausalAttention  # its name in the pickles of release 0.1
