"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Literal

from singe.core import dtypes
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape
from singe.graph import tracing
from singe.graph.attention import ScoreTerms
from singe.nn.attention import fused
from singe.nn.attention.weights import mix, scores_of, weights_of
from singe.nn.dropout import dropout_terms
from singe.nn.sequence_checks import check_mask
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.conversion import widen
from singe.tensor.ops.movement import broadcast_to

Causal = bool | Literal["lower_right"]


@explain_keywords
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: Causal = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query @ key.mT * scale) @ value, where `scale` defaults to 1 / sqrt(width).

    [..., queries, width], [..., keys, width] and [..., keys, out] -> [..., queries, out].

    `attn_mask` broadcasts to [..., queries, keys]. A bool mask is True where a query may see a key,
    and a float one is added to the scores. `is_causal` also hides later keys; "lower_right" lines
    the last query up with the last key. A query that sees no key gives zeros. Dropout applies
    whenever `dropout_p` is above 0. With `enable_gqa`, axis -3 holds the heads, and each head of
    the keys and values serves a run of the query's.
    """
    name = "scaled_dot_product_attention"
    scores = _scores_shape(name, query, key, value, enable_gqa)
    if not isinstance(dropout_p, Tensor):
        checks.between(name, "dropout_p", dropout_p, 0, 1)
    if scale is not None and not isinstance(scale, Tensor):
        scale = checks.between(name, "scale", scale, -math.inf, math.inf)
    elif scale is not None and scale.ndim > 2:  # the kernels take their batch from the matrices
        batch = checks.broadcast(name, query.shape[:-2], scale.shape[:-2])
        query = broadcast_to(query, (*batch, *query.shape[-2:]))
    masks = []
    if attn_mask is not None:
        check_mask(name, "attn_mask", attn_mask)
        if not checks.broadcasts_to(attn_mask.shape, scores):
            raise ShapeError(
                f"{name}: attn_mask of shape {attn_mask.shape} doesn't broadcast to the scores' "
                f"shape {scores}, which is [..., queries, keys]."
            )
        masks.append(attn_mask)
    queries, keys = scores[-2:]
    if wants_causal(name, is_causal, queries, keys):
        masks.append(causal_mask(queries, keys, keys - queries, query.device))
    return attend(query, key, value, masks, dropout_p, scale, grouped=enable_gqa)[0]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Tensor],
    dropout_p: Operand,
    scale: Operand | None = None,
    *,
    grouped: bool = False,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output for checked operands, and the weights in the type that they were computed in."""
    dtype, (query, key, value) = query.dtype, map(widen, (query, key, value))
    terms = _terms(query, key, masks, dropout_p, scale, grouped)
    is_learned = any(isinstance(term, Tensor) and term.tracked for term in terms)
    is_fused = tracing.thread.trace is not None and not is_learned and bool(key.shape[-2])
    weights = None
    if need_weights or not is_fused:  # a program that doesn't use them drops them
        weights = weights_of(scores_of(query, key, terms, grouped), terms)
    if weights is None or is_fused:
        return fused.attention(query, key, value, terms, grouped).astype(dtype), weights
    return mix(weights, value, grouped).astype(dtype), weights


def _terms(
    query: Tensor,
    key: Tensor,
    masks: Sequence[Tensor],
    dropout_p: Operand,
    scale: Operand | None,
    grouped: bool,
) -> ScoreTerms:
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1] or 1)
    added = [mask.astype(query.dtype) for mask in masks if mask.dtype.is_float]
    shown = [mask for mask in masks if mask.dtype is dtypes.bool_]
    shown += [mask != -math.inf for mask in added]
    shared = (*key.shape[:-3], 1) if grouped else key.shape[:-2]
    batch = checks.broadcast("attention", query.shape[:-2], shared)
    draws = (*batch, query.shape[-2], key.shape[-2])
    return ScoreTerms(
        scale.astype(query.dtype) if isinstance(scale, Tensor) else scale,
        functools.reduce(operator.add, added) if added else None,
        functools.reduce(operator.and_, shown) if shown else None,
        *(dropout_terms("dropout", draws, dropout_p, query) or (None, None)),
    )


def wants_causal(name: str, is_causal: Causal, queries: int, keys: int) -> bool:
    """Whether to hide later keys. Refuses to guess how unequal lengths line up."""
    if isinstance(is_causal, Tensor) or is_causal not in (False, True, "lower_right"):
        raise ArgumentError(
            f"{name}: is_causal must be False, True or 'lower_right', got {is_causal!r}."
        )
    if is_causal and is_causal != "lower_right" and queries != keys:
        raise ShapeError(
            f"{name}: is_causal=True is ambiguous for {queries} queries and {keys} keys. Pass "
            'is_causal="lower_right" if the last query belongs with the last key, or else a mask.'
        )
    return bool(is_causal)


def causal_mask(queries: int, keys: int, offset: int | Tensor, device: str | None) -> Tensor:
    """[queries, keys], True where a key is no later than a query. Query 0 stands at `offset`."""
    key = creation.positions((1, keys), device)
    query = creation.positions((queries, 1), device) + offset
    return key.astype(dtypes.int32) <= query.astype(dtypes.int32)  # twice the lanes of int64


def _scores_shape(name: str, query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> Shape:
    """Check the operands against each other."""
    checks.floats(name, query, key, value)
    if not query.dtype is key.dtype is value.dtype:
        raise DTypeError(
            f"{name}: query, key and value are {query.dtype}, {key.dtype} and {value.dtype}. "
            "Give them one type with .astype(...)."
        )

    def misfit(cause: str) -> ShapeError:
        return ShapeError(
            f"{name}: query {query.shape}, key {key.shape} and value {value.shape}: {cause}"
        )

    if min(query.ndim, key.ndim, value.ndim) < (3 if grouped else 2):
        raise misfit(f"each must be [..., {'heads, ' if grouped else ''}length, width].")
    if query.shape[-1] != key.shape[-1]:
        raise misfit("query and key differ in width.")
    if key.shape[-2] != value.shape[-2]:
        raise misfit("key and value differ in length.")
    leading = [key.shape[:-2], value.shape[:-2]]
    if grouped:
        heads = query.shape[-3]
        if any(not shape[-1] or heads % shape[-1] for shape in leading):
            raise misfit(f"the heads of key and value must divide the query's {heads}.")
        leading = [(*shape[:-1], heads) for shape in leading]
    try:
        batch = checks.broadcast(name, query.shape[:-2], leading[0])
        checks.broadcast(name, batch, leading[1])
    except ShapeError:
        hint = "" if grouped else " For fewer heads of keys than of queries, pass enable_gqa=True."
        raise misfit(f"the leading axes don't broadcast.{hint}") from None
    return (*batch, query.shape[-2], key.shape[-2])
