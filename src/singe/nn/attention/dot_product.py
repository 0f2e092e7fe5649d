"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Literal

from singe.core import dtypes
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Composite, Shape
from singe.nn.dropout import dropout
from singe.nn.sequence_checks import check_mask
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.composite import composite
from singe.tensor.ops import creation
from singe.tensor.ops.conversion import widen
from singe.tensor.ops.logic import where
from singe.tensor.tape import taped, wrt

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
    dropout_p: float,
    scale: float | None = None,
    *,
    grouped: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output for checked operands, and the weights in the type that they were computed in."""
    return _attention(query, key, value, dropout_p, scale, grouped, *masks)


@composite(Composite.ATTENTION)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    scale: float | None,
    grouped: bool,
    *masks: Tensor,
) -> tuple[Tensor, Tensor]:
    product = _grouped_product if grouped else Tensor.__matmul__
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1] or 1)
    scores = product(widen(query), widen(key).mT) * scale
    # Selecting, last of all, hides a score even if it is NaN or infinite.
    added = [mask.astype(scores.dtype) for mask in masks if mask.dtype.is_float]
    for mask in added:
        scores = scores + mask
    visible = [mask for mask in masks if mask.dtype is dtypes.bool_]
    for mask in visible + [mask != -math.inf for mask in added]:
        scores = where(mask, scores, -math.inf)
    weights = dropout(softmax_or_zeros(scores), dropout_p, training=True)
    return product(weights, widen(value)).astype(query.dtype), weights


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
    return (
        creation.positions((1, keys), device) <= creation.positions((queries, 1), device) + offset
    )


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Softmax along the last axis, in which a row of -inf gives zeros and not NaN."""
    if not scores.size:
        return scores
    y = _safe_softmax(scores.detach())

    def rule(grad: Tensor, y: Tensor) -> Tensor:
        return y * (grad - (grad * y).sum(-1, keepdims=True))

    return taped(y, wrt(scores, rule, y))


@composite(Composite.SAFE_SOFTMAX)
def _safe_softmax(scores: Tensor) -> Tensor:
    peak = scores.max(-1, keepdims=True)
    is_masked = peak == -math.inf
    weights = (scores - where(is_masked, 0, peak)).exp()
    return weights / where(is_masked, 1, weights.sum(-1, keepdims=True))


def _grouped_product(x: Tensor, shared: Tensor) -> Tensor:
    """x @ shared, where each head of `shared` serves a run of those of `x`, and is not copied."""
    *batch, heads, rows, width = x.shape
    groups = shared.shape[-3]
    y = x.reshape(*batch, groups, heads // groups * rows, width) @ shared
    return y.reshape(*y.shape[:-3], heads, rows, y.shape[-1])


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
