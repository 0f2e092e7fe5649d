"""Multi-head attention: the projections and masks around `attend`."""

from __future__ import annotations

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from singe.core.ops import Shape
from singe.module import Module, Param
from singe.nn import init
from singe.nn.adapter import Adapter
from singe.nn.attention.cache import KeyValueCache
from singe.nn.attention.dot_product import Causal, attend, causal_mask, wants_causal
from singe.nn.attention.positions import RotaryPositions
from singe.nn.linear import Linear, linear
from singe.nn.sequence_checks import check_dtype, check_input, check_mask, require_batch_first
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.movement import broadcast_to, concat, permute_dims, resized
from singe.tensor.ops.stacking import split

_NAME = "MultiheadAttention"
PROJECTIONS = ("q_proj", "k_proj", "v_proj")
"""The attributes in which `add_lora` puts adapters. A layer without an adapter lacks them."""


class MultiheadAttention(Module):
    """Multi-head attention, with input and output projections.

    query [batch, queries, embed_dim], key [batch, keys, kdim] and value [batch, keys, vdim] ->
    (output [batch, queries, embed_dim], weights). The weights are [batch, queries, keys], or
    [batch, heads, queries, keys] unless `average_attn_weights`, or None unless `need_weights`.

    `key_padding_mask` is [batch, keys], and `attn_mask` [queries, keys] or [batch * heads, queries,
    keys]. As in PyTorch's layer, and unlike in `scaled_dot_product_attention`, True hides a key.

    With a `cache`, key and value are appended to it, the queries attend to all of it, and the new
    cache is a third result. `keys` above is then its capacity. If key and value are None, the cache
    is only read. `rotary` applies rotary position embeddings to self-attention.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        rotary: RotaryPositions | None = None,
    ) -> None:
        require_batch_first(_NAME, batch_first)
        self.embed_dim = width = checks.integer(_NAME, "embed_dim", embed_dim, least=1)
        self.num_heads = checks.integer(_NAME, "num_heads", num_heads, least=1)
        if width % self.num_heads:
            raise ArgumentError(f"{_NAME}: {num_heads} heads don't divide embed_dim {width}.")
        self.head_dim = width // self.num_heads
        self.kdim = width if kdim is None else checks.integer(_NAME, "kdim", kdim, least=1)
        self.vdim = width if vdim is None else checks.integer(_NAME, "vdim", vdim, least=1)
        self.dropout = checks.between(_NAME, "dropout", dropout, 0, 1)
        self.add_zero_attn = add_zero_attn
        if rotary is not None and not isinstance(rotary, RotaryPositions):
            raise ArgumentTypeError(f"{_NAME}: rotary must be a RotaryPositions, got {rotary!r}.")
        if rotary is not None and rotary.head_dim != self.head_dim:
            raise ArgumentError(
                f"{_NAME}: rotary has head_dim {rotary.head_dim}, and the heads {self.head_dim}."
            )

        def zeros(*shape: int) -> Tensor:
            return creation.zeros(shape, dtype=dtype, device=device)

        def projection(rows: int, columns: int) -> Param:
            return Param(init.xavier_uniform(zeros(rows, columns)))

        packed = self.kdim == self.vdim == width
        self.in_proj_weight = projection(3 * width, width) if packed else None
        self.q_proj_weight = None if packed else projection(width, width)
        self.k_proj_weight = None if packed else projection(width, self.kdim)
        self.v_proj_weight = None if packed else projection(width, self.vdim)
        self.in_proj_bias = Param(zeros(3 * width)) if bias else None
        self.bias_k = Param(init.xavier_normal(zeros(1, 1, width))) if add_bias_kv else None
        self.bias_v = Param(init.xavier_normal(zeros(1, 1, width))) if add_bias_kv else None
        out_proj = Linear(width, width, bias, device, dtype)
        self.out_proj = out_proj.replace({"bias": zeros(width)}) if bias else out_proj
        self.rotary = None if rotary is None else rotary.to(out_proj.weight.device)

    @property
    def _key_weight(self) -> Tensor:
        """Gives the layer's dtype and device. Reading `out_proj.weight` would merge an adapter."""
        weight = self.k_proj_weight if self.in_proj_weight is None else self.in_proj_weight
        assert weight is not None
        return weight

    def new_cache(self, batch_size: int, capacity: int) -> KeyValueCache:
        """An empty cache with room for `capacity` tokens. Unbatched inputs need `batch_size` 1."""
        weight = self._key_weight
        sizes = batch_size, self.num_heads, capacity, self.head_dim
        return KeyValueCache.empty(*sizes, dtype=weight.dtype, device=weight.device)

    def cache_of(self, key: Tensor, value: Tensor) -> KeyValueCache:
        """A full cache of this key and value, to project an encoder's output only once."""
        if self.rotary is not None:
            raise ArgumentError(f"{_NAME}: rotary is for self-attention. Use new_cache.")
        self._check_key_and_value(key, value)
        keys, values = self._projected("k_proj", key), self._projected("v_proj", value)
        return KeyValueCache(keys, values, creation.full((), keys.shape[2], device=keys.device))

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: Causal = False,
        *,
        cache: KeyValueCache | None = None,
    ) -> tuple[Tensor, Tensor | None] | tuple[Tensor, Tensor | None, KeyValueCache]:
        dtype = self._key_weight.dtype
        check_input(_NAME, "query", query, ["length"], self.embed_dim, dtype)
        batch, length = query.shape[:-2], query.shape[-2]
        if cache is not None:
            self._check_cache(cache, batch)
        if key is not None and value is not None:
            queries, keys, values = self._project(query, key, value, cache)
            causal = wants_causal(_NAME, is_causal, length, keys.shape[2])
            cache = None if cache is None else cache.append(keys, values)
        elif cache is None or key is not value:
            raise ArgumentError(f"{_NAME}: key and value can be None only together, with a cache.")
        elif is_causal or self.rotary is not None:
            raise ArgumentError(
                f"{_NAME}: is_causal and rotary need the queries' positions, which a cache that "
                "is only read doesn't give."
            )
        else:
            queries, causal = self._projected("q_proj", query), False

        if cache is not None:
            keys, values = cache.keys, cache.values
        count = keys.shape[2]
        masks = self._given_masks(key_padding_mask, attn_mask, batch, length, count)
        if cache is not None:
            # The latest token sees exactly the part of the cache that is filled.
            masks.append(cache.causal_mask(length if causal else 1))
        elif causal:
            masks.append(causal_mask(length, count, count - length, query.device))
        keys, values, masks = self._with_extra_keys(keys, values, masks)

        rate = self.dropout if self.training else 0
        mixed, weights = attend(queries, keys, values, masks, rate, need_weights=need_weights)
        output = self.out_proj(permute_dims(mixed, (0, 2, 1, 3)).reshape(query.shape))
        reported = None
        if need_weights and weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            reported = weights.reshape((*batch, *weights.shape[1:])).astype(dtype)
        return (output, reported) if cache is None else (output, reported, cache)

    def _project(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KeyValueCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [batch, heads, length, head_dim]."""
        self._check_key_and_value(key, value)
        if key.shape[:-2] != query.shape[:-2]:
            raise ShapeError(
                f"{_NAME}: query {query.shape} and key {key.shape} differ in batch size. "
                "Sequences are [batch, length, features]."
            )
        if query is key is value and self.in_proj_weight is not None:
            thirds = split(linear(query, self.in_proj_weight, self.in_proj_bias), 3, axis=-1)
            queries, keys, values = map(self._adapted_heads, PROJECTIONS, [query] * 3, thirds)
        else:
            queries, keys, values = map(self._projected, PROJECTIONS, (query, key, value))
        if self.rotary is None:
            return queries, keys, values
        if queries.shape != keys.shape:
            raise ShapeError(
                f"{_NAME}: rotary is for self-attention, but query {query.shape} and key "
                f"{key.shape} differ in length."
            )
        offset = 0 if cache is None else cache.position
        return self.rotary(queries, offset), self.rotary(keys, offset), values

    def _weight_of(self, projection: str) -> Tensor:
        """The weight of one of `PROJECTIONS`, without its adapter."""
        if self.in_proj_weight is None:
            weight: Tensor = getattr(self, f"{projection}_weight")
            return weight
        return split(self.in_proj_weight, 3, axis=-2)[PROJECTIONS.index(projection)]

    def _adapters(self) -> dict[str, Adapter]:
        held = self._contents()
        return {name: held[name] for name in PROJECTIONS if type(held.get(name)) is Adapter}

    def _projected(self, projection: str, x: Tensor) -> Tensor:
        """[batch, length, features] -> [batch, heads, length, head_dim]."""
        biases = self.in_proj_bias
        bias = None if biases is None else split(biases, 3, axis=0)[PROJECTIONS.index(projection)]
        return self._adapted_heads(projection, x, linear(x, self._weight_of(projection), bias))

    def _adapted_heads(self, projection: str, x: Tensor, y: Tensor) -> Tensor:
        adapter = self._adapters().get(projection)
        return self._heads(y if adapter is None else adapter._corrected(x, y))

    def _heads(self, x: Tensor) -> Tensor:
        """[batch, length, embed_dim], or that unbatched -> [batch, heads, length, head_dim]."""
        batch, length, _ = checks.padded(x.shape, 3)
        return permute_dims(x.reshape(batch, length, self.num_heads, self.head_dim), (0, 2, 1, 3))

    def _given_masks(
        self, padding: Tensor | None, pairs: Tensor | None, batch: Shape, queries: int, keys: int
    ) -> list[Tensor]:
        """The caller's masks as `attend` takes them: four axes, and True for a visible key."""
        rows, heads = batch[0] if batch else 1, self.num_heads
        masks = []
        if padding is not None:
            masks.append(
                _laid_out("key_padding_mask", padding, ((*batch, keys), (rows, 1, 1, keys)))
            )
        if pairs is not None:
            shared = (queries, keys), (1, 1, queries, keys)
            separate = (rows * heads, queries, keys), (rows, heads, queries, keys)
            masks.append(_laid_out("attn_mask", pairs, shared, separate))
        return masks

    def _with_extra_keys(
        self, keys: Tensor, values: Tensor, masks: list[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Append the learned key and value, and the zero ones. Every query can see them."""
        extras = []
        if self.bias_k is not None and self.bias_v is not None:
            extras.append((self._heads(self.bias_k), self._heads(self.bias_v)))
        if self.add_zero_attn:
            zero = creation.zeros((), dtype=keys.dtype, device=keys.device)
            extras.append((zero, zero))
        for key, value in extras:
            keys, values = _extended(keys, key, 2), _extended(values, value, 2)
            masks = [_extended(mask, _unmasked(mask), mask.ndim - 1) for mask in masks]
        return keys, values, masks

    def _check_key_and_value(self, key: Tensor, value: Tensor) -> None:
        dtype = self._key_weight.dtype
        check_input(_NAME, "key", key, ["length"], self.kdim, dtype)
        check_input(_NAME, "value", value, ["length"], self.vdim, dtype)
        if key.shape[:-1] != value.shape[:-1]:
            raise ShapeError(
                f"{_NAME}: key {key.shape} and value {value.shape} differ in batch size or length."
            )

    def _check_cache(self, cache: KeyValueCache, batch: Shape) -> None:
        if not isinstance(cache, KeyValueCache):
            raise ArgumentTypeError(
                f"{_NAME}: cache must be a KeyValueCache from new_cache, "
                f"got {type(cache).__name__}."
            )
        check_dtype(_NAME, "the cache", cache.keys, self._key_weight.dtype)
        shape = (batch[0] if batch else 1, self.num_heads, cache.capacity, self.head_dim)
        if cache.keys.shape != shape:
            raise ShapeError(
                f"{_NAME}: the cache has shape {cache.keys.shape}, but this layer and input need "
                f"{shape}, which is [batch, heads, capacity, head_dim]."
            )


def _laid_out(role: str, mask: Tensor, *layouts: tuple[Shape, Shape]) -> Tensor:
    """Each layout is a shape that the caller may give, and the same with four axes."""
    check_mask(_NAME, role, mask)
    for given, shape in layouts:
        if mask.ndim == len(given) and mask.shape == given:
            return (~mask if mask.dtype is dtypes.bool_ else mask).reshape(shape)
    shapes = " or ".join(str(given) for given, _ in layouts)
    raise ShapeError(f"{_NAME}: {role} must have shape {shapes}, got {mask.shape}.")


def _unmasked(mask: Tensor) -> Tensor:
    """The mask value that leaves a score unchanged."""
    return creation.full((), mask.dtype is dtypes.bool_, dtype=mask.dtype, device=mask.device)


def _extended(x: Tensor, last: Tensor, axis: int) -> Tensor:
    return concat([x, broadcast_to(last, resized(x.shape, axis, 1))], axis=axis)
