"""What GPT-2 and Llama share: their inputs, causal attention with a cache, and generation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from singe import nn
from singe.core import dtypes
from singe.core.errors import ArgumentError
from singe.models import generation, sampling, tokens
from singe.models import transformer_parts as parts
from singe.models.base import Settings, Task
from singe.models.text_classifier import HeadRecipe, TextModel, head_dropout
from singe.models.tokens import Tokens
from singe.nn import KeyValueCache
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.along_axis import gather

Endings = int | Sequence[int] | Literal["config"] | None


def attend_causally(
    heads: Sequence[Tensor],
    visible: Tensor | None,
    cache: KeyValueCache | None,
    dropout: nn.Dropout,
    scale: float | None = None,
) -> tuple[Tensor, KeyValueCache | None]:
    """Queries, keys and values, split into heads -> [batch, length, width], and the new cache."""
    query, key, value = heads
    if cache is not None:
        cache = cache.append(key, value)
        key, value, earlier = cache.keys, cache.values, cache.causal_mask(query.shape[2])
        visible = earlier if visible is None else visible & earlier
    rate, grouped = dropout.p if dropout.training else 0.0, key.shape[1] != query.shape[1]
    y = nn.scaled_dot_product_attention(
        query, key, value, visible, rate, is_causal=cache is None, scale=scale, enable_gqa=grouped
    )
    return parts.join_heads(y), cache


class LanguageModel(TextModel):
    """Predicts each next token. A subclass defines the first four methods."""

    config: Any
    # A tied head has no layer of its own, or merging its adapter would change the table too.
    lm_head: nn.Linear | None

    def _table(self) -> Tensor:
        """The tokens' embeddings."""
        raise NotImplementedError

    def _longest(self) -> int:
        """How many positions it has."""
        raise NotImplementedError

    def _cache_sizes(self) -> tuple[int, int, int]:
        """The number of layers, and the number and width of the heads of their keys."""
        raise NotImplementedError

    def _states(
        self,
        ids: Tensor,
        positions: Tensor | None,
        mask: Tensor | None,
        caches: Sequence[KeyValueCache | None],
    ) -> tuple[Tensor, list[KeyValueCache | None]]:
        """With caches, `mask` spans their capacity."""
        raise NotImplementedError

    def features(
        self,
        ids: Tokens,
        attention_mask: Tokens | None = None,
        *,
        position_ids: Tokens | None = None,
    ) -> Tensor:
        """The last hidden states, from which the logits are made: [batch, length, width]."""
        name, count = type(self).__name__, self._longest()
        words = tokens.checked_ids(name, ids, self._table(), count)
        mask = positions = None
        if attention_mask is not None:
            mask = tokens.checked_mask(name, attention_mask, words)
        if position_ids is not None:
            positions = tokens.checked_indices(name, "position_ids", position_ids, words, count)
        return self._states(words, positions, mask, [None] * self._cache_sizes()[0])[0]

    def forward(
        self,
        ids: Tokens,
        attention_mask: Tokens | None = None,
        *,
        position_ids: Tokens | None = None,
    ) -> Tensor:
        return self._logits(self.features(ids, attention_mask, position_ids=position_ids))

    def generate(
        self,
        ids: Tokens,
        max_new_tokens: int,
        *,
        attention_mask: Tokens | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: Endings = "config",
    ) -> Tensor:
        """Continue the prompts: [batch, length] -> [batch, length + new tokens].

        Decoding is greedy unless `temperature`, `top_k` or `top_p` is given. Prompts may be padded
        on either side. A row that produces `eos_token_id` is padded with it until all rows have
        ended; pass None to never stop early. Dropout is off. This method compiles its own steps, so
        call it outside `jit`.
        """
        settings = temperature, top_k, top_p
        return generation.joined(
            *self._steps("generate", ids, max_new_tokens, attention_mask, settings, eos_token_id)
        )

    def stream(
        self,
        ids: Tokens,
        max_new_tokens: int,
        *,
        attention_mask: Tokens | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: Endings = "config",
    ) -> Iterator[Tensor]:
        """As `generate`, but yields each step's tokens, [batch], as soon as they are chosen."""
        settings = temperature, top_k, top_p
        prompts, steps = self._steps(
            "stream", ids, max_new_tokens, attention_mask, settings, eos_token_id
        )
        return (creation.tensor(step, device=prompts.device) for step in steps)

    def _steps(
        self,
        method: str,
        ids: Tokens,
        most: int,
        attention_mask: Tokens | None,
        settings: tuple[float | None, int | None, float | None],
        endings: Endings,
    ) -> tuple[Tensor, generation.Steps]:
        """The checked prompts, and what follows them. `settings` are the sampler's."""
        name = f"{type(self).__name__}.{method}"
        sampler = sampling.Sampler.checked(name, *settings)
        prompts = tokens.checked_ids(name, ids, self._table(), longest=None)
        mask = (
            None if attention_mask is None else tokens.checked_mask(name, attention_mask, prompts)
        )
        if isinstance(endings, str) and endings == "config":
            endings = self.config.eos_token_id
        return prompts, generation.steps(name, self.valid(), prompts, mask, most, sampler, endings)

    def _logits(self, states: Tensor) -> Tensor:
        return nn.linear(states, self._table()) if self.lm_head is None else self.lm_head(states)

    def _new_caches(self, batch_size: int, capacity: int) -> list[KeyValueCache]:
        (layers, heads, width), table = self._cache_sizes(), self._table()
        sizes = batch_size, heads, capacity, width
        return [
            KeyValueCache.empty(*sizes, dtype=table.dtype, device=table.device)
            for _ in range(layers)
        ]

    def _head_recipe(self, task: Task, settings: Settings) -> HeadRecipe:
        backbone = self.replace({"lm_head": None})
        sizes = self._table().shape[1], self.config.initializer_range
        if task == "classify":
            return HeadRecipe(backbone, {}, *sizes, bias=False)
        rate = settings.get("hidden_dropout")
        layers: dict[str, nn.Module] = {
            "dropout": head_dropout(settings, 0.1 if rate is None else rate)
        }
        return HeadRecipe(backbone, layers, *sizes, settings.get("token_classification_bias", True))

    def _token_states(self, ids: Tokens, mask: Tokens | None, **options: Tokens) -> Tensor:
        if "token_type_ids" in options:
            raise ArgumentError(f"{type(self).__name__} takes no token_type_ids.")
        return self.features(ids, mask, **options)

    def _summary(self, states: Tensor, ids: Tokens, mask: Tokens | None, pad: int | None) -> Tensor:
        """The state of the last token that isn't padding, which alone has seen them all."""
        name = type(self).__name__
        words = tokens.checked_ids(name, ids, self._table(), longest=None)
        real = words != (-1 if pad is None else pad)
        if mask is not None:
            real = real & tokens.checked_mask(name, mask, words)
        last = (creation.positions_along(words, 1) * real.astype(dtypes.int64)).max(1)
        return gather(states, last[:, None, None], 1)[:, 0]
