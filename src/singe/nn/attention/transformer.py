"""The transformer's layers, its stacks, and the whole encoder-decoder.

Masks are those of `MultiheadAttention`, in which True hides a key. Given a `cache` from its
`new_cache`, a layer or a stack takes only the new tokens, and returns (output, cache).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.core.keywords import explain_keywords
from singe.module import Module
from singe.nn import init
from singe.nn.activations.functions import gelu, relu
from singe.nn.attention.cache import KeyValueCache
from singe.nn.attention.dot_product import Causal, causal_mask
from singe.nn.attention.multihead import MultiheadAttention
from singe.nn.attention.positions import RotaryPositions
from singe.nn.dropout import Dropout
from singe.nn.linear import Linear
from singe.nn.norms.per_item import LayerNorm
from singe.nn.sequence_checks import check_input, require_batch_first
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.logic import where

Activation = str | Callable[[Tensor], Tensor]


class DecoderCache(NamedTuple):
    """The cache of one decoder layer: the tokens so far, and the projected encoder output."""

    tokens: KeyValueCache
    memory: KeyValueCache


class _Layer(Module):
    """Residual sublayers, with a norm either before each one or after its residual sum."""

    _attends_to_memory: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        rotary: RotaryPositions | None = None,
    ) -> None:
        name = type(self).__name__
        require_batch_first(name, batch_first)
        checks.integer(name, "dim_feedforward", dim_feedforward, least=1)
        checks.between(name, "dropout", dropout, 0, 1)
        checks.integer(name, "d_model", d_model, least=1)
        if d_model % checks.integer(name, "nhead", nhead, least=1):
            raise ArgumentError(f"{name}: {nhead} heads don't divide d_model {d_model}.")
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, **shared, rotary=rotary)
        if self._attends_to_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, **shared)
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        self.norm_first = norm_first
        self.norm1 = LayerNorm(d_model, layer_norm_eps, **shared)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, **shared)
        self.dropout1 = Dropout(dropout)
        self.dropout2 = Dropout(dropout)
        if self._attends_to_memory:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, **shared)
            self.dropout3 = Dropout(dropout)
        self.activation = _activation(name, activation)

    def _check(self, role: str, x: Tensor) -> None:
        width, dtype = self.self_attn.embed_dim, self.self_attn._key_weight.dtype
        check_input(type(self).__name__, role, x, ["length"], width, dtype)

    def _branch_input(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return norm.forward(x) if self.norm_first else x

    def _joined(self, x: Tensor, branch: Tensor, norm: LayerNorm) -> Tensor:
        return x + branch if self.norm_first else norm.forward(x + branch)

    def _self_attention(
        self,
        x: Tensor,
        mask: Tensor | None,
        padding: Tensor | None,
        is_causal: Causal,
        cache: KeyValueCache | None,
    ) -> tuple[Tensor, KeyValueCache | None]:
        y = self._branch_input(x, self.norm1)
        y, _, *rest = self.self_attn(
            y, y, y, padding, need_weights=False, attn_mask=mask, is_causal=is_causal, cache=cache
        )
        return self._joined(x, self.dropout1(y), self.norm1), rest[0] if rest else None

    def _feed_forward(self, x: Tensor, norm: LayerNorm, dropout: Dropout) -> Tensor:
        hidden = self.dropout(self.activation(self.linear1(self._branch_input(x, norm))))
        return self._joined(x, dropout(self.linear2(hidden)), norm)


def _activation(name: str, activation: Activation) -> Callable[[Tensor], Tensor]:
    if callable(activation) and not isinstance(activation, type):
        return activation
    if activation not in ("relu", "gelu"):
        raise ArgumentError(
            f"{name}: activation must be 'relu', 'gelu', a function or a built layer, "
            f"got {activation!r}."
        )
    return relu if activation == "relu" else gelu


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a feed-forward network: [batch, length, d_model] -> the same shape.

    With `is_causal=True` it is the layer of a decoder-only language model.
    """

    _attends_to_memory = False

    def new_cache(self, batch_size: int, capacity: int) -> KeyValueCache:
        """An empty cache with room for `capacity` tokens."""
        return self.self_attn.new_cache(batch_size, capacity)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: Causal = False,
        *,
        cache: KeyValueCache | None = None,
    ) -> Tensor | tuple[Tensor, KeyValueCache]:
        self._check("src", src)
        x, cache = self._self_attention(src, src_mask, src_key_padding_mask, is_causal, cache)
        x = self._feed_forward(x, self.norm2, self.dropout2)
        return x if cache is None else (x, cache)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to an encoder's output, then a feed-forward network.

    tgt [batch, length, d_model] and memory [batch, memory length, d_model] -> the shape of tgt.
    A cache holds the memory, so a call with one leaves `memory` out.
    """

    _attends_to_memory = True

    def new_cache(self, memory: Tensor, capacity: int) -> DecoderCache:
        """A cache of this memory, with room for `capacity` tokens."""
        self._check("memory", memory)
        projected = self.multihead_attn.cache_of(memory, memory)
        return DecoderCache(self.self_attn.new_cache(projected.keys.shape[0], capacity), projected)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: Causal = False,
        memory_is_causal: Causal = False,
        *,
        cache: DecoderCache | None = None,
    ) -> Tensor | tuple[Tensor, DecoderCache]:
        name = type(self).__name__
        self._check("tgt", tgt)
        if (memory is None) == (cache is None):
            raise ArgumentError(f"{name}: give either memory or a cache, which holds the memory.")
        if memory is not None:
            self._check("memory", memory)
        elif not isinstance(cache, DecoderCache):
            raise ArgumentTypeError(
                f"{name}: cache must come from this layer's new_cache, got {type(cache).__name__}."
            )
        tokens, projected = cache or (None, None)
        x, tokens = self._self_attention(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal, tokens)
        recalled, *_ = self.multihead_attn(
            self._branch_input(x, self.norm2),
            memory,
            memory,
            memory_key_padding_mask,
            need_weights=False,
            attn_mask=memory_mask,
            is_causal=memory_is_causal,
            cache=projected,
        )
        x = self._joined(x, self.dropout2(recalled), self.norm2)
        x = self._feed_forward(x, self.norm3, self.dropout3)
        return x if tokens is None or projected is None else (x, DecoderCache(tokens, projected))


class _Stack(Module):
    """Copies of one layer, initially equal but trained separately, then an optional norm."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        name = type(self).__name__
        if not isinstance(layer, Module):
            raise ArgumentTypeError(f"{name}: expected a built layer to repeat, got {layer!r}.")
        self.num_layers = checks.integer(name, "num_layers", num_layers, least=0)
        self.layers: Sequence[Any] = [layer.clone() for _ in range(self.num_layers)]
        self.norm = norm

    def _through(self, x: Tensor, cache: Sequence[Any] | None, *rest: Any, **options: Any) -> Any:
        if cache is not None and (
            type(cache) not in (tuple, list) or len(cache) != len(self.layers)
        ):
            raise ArgumentError(
                f"{type(self).__name__}: cache must hold one entry for each of its "
                f"{len(self.layers)} layers, as its new_cache gives."
            )
        caches = []
        for index, layer in enumerate(self.layers):
            if cache is None:  # a user's own layer need not take the keyword
                x = layer(x, *rest, **options)
            else:
                x, grown = layer(x, *rest, **options, cache=cache[index])
                caches.append(grown)
        x = x if self.norm is None else self.norm(x)
        return x if cache is None else (x, tuple(caches))


class TransformerEncoder(_Stack):
    """A stack of encoder layers: [batch, length, d_model] -> the same shape."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = False,
    ) -> None:
        if enable_nested_tensor:
            raise ArgumentError(
                "TransformerEncoder: enable_nested_tensor=True is not supported: singe has no "
                "nested tensors. Padding is handled by src_key_padding_mask."
            )
        super().__init__(encoder_layer, num_layers, norm)

    def new_cache(self, batch_size: int, capacity: int) -> tuple[KeyValueCache, ...]:
        """An empty cache for each layer, with room for `capacity` tokens."""
        return tuple(layer.new_cache(batch_size, capacity) for layer in self.layers)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: Causal | None = None,
        *,
        cache: Sequence[KeyValueCache] | None = None,
    ) -> Any:
        return self._through(
            src,
            cache,
            src_mask=mask,
            src_key_padding_mask=src_key_padding_mask,
            is_causal=is_causal or False,
        )


class TransformerDecoder(_Stack):
    """A stack of decoder layers: tgt and memory, [batch, length, d_model] -> the shape of tgt."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def new_cache(self, memory: Tensor, capacity: int) -> tuple[DecoderCache, ...]:
        """A cache of this memory for each layer, with room for `capacity` tokens."""
        return tuple(layer.new_cache(memory, capacity) for layer in self.layers)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: Causal | None = None,
        memory_is_causal: Causal = False,
        *,
        cache: Sequence[DecoderCache] | None = None,
    ) -> Any:
        return self._through(
            tgt,
            cache,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal or False,
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder: src and tgt, [batch, length, d_model] -> the shape of tgt.

    To decode with a cache, call `encoder` once, and then `decoder`.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        require_batch_first("Transformer", batch_first)
        self.d_model, self.nhead = d_model, nhead
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        settings = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps

        def half(custom: Module | None, stack: type[_Stack], layer: type[_Layer], n: int) -> Module:
            if custom is None:
                norm = LayerNorm(d_model, layer_norm_eps, **shared)
                custom = stack(layer(*settings, norm_first=norm_first, **shared), n, norm)
            elif not isinstance(custom, Module):
                raise ArgumentTypeError(f"Transformer: expected a built module, got {custom!r}.")
            # As in PyTorch, reinitialise every matrix, even in a custom encoder or decoder.
            return custom.map(lambda _, x: init.xavier_uniform(x) if x.ndim > 1 else x)

        self.encoder = half(
            custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = half(
            custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: Causal | None = None,
        tgt_is_causal: Causal | None = None,
        memory_is_causal: Causal = False,
    ) -> Tensor:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        output: Tensor = self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )
        return output

    @staticmethod
    @explain_keywords
    def generate_square_subsequent_mask(
        sz: int, device: str | None = None, dtype: DType | None = None
    ) -> Tensor:
        """A float mask, [sz, sz], that hides later tokens. `is_causal=True` does the same."""
        size = checks.size("generate_square_subsequent_mask", "sz", sz, least=0)
        zero = creation.zeros((), dtype=dtype, device=device)
        checks.floats("generate_square_subsequent_mask", zero)
        return where(causal_mask(size, size, 0, device), zero, -math.inf)
