"""Attention as plain ops, with a weight for every pair of a query and a key."""

from __future__ import annotations

import math

from singe.core.ops import Composite
from singe.graph.attention import ScoreTerms
from singe.tensor.base import Tensor
from singe.tensor.composite import composite
from singe.tensor.ops.logic import where
from singe.tensor.tape import taped, wrt


def scores_of(query: Tensor, key: Tensor, terms: ScoreTerms, grouped: bool) -> Tensor:
    scores: Tensor = mix(query, key.mT, grouped) * terms.scale
    if terms.bias is not None:
        scores = scores + terms.bias
    # Selecting, last of all, hides a score even if it is NaN or infinite.
    return scores if terms.visible is None else where(terms.visible, scores, -math.inf)


def weights_of(scores: Tensor, terms: ScoreTerms) -> Tensor:
    weights = softmax_or_zeros(scores)
    return weights if terms.dropped is None else where(terms.dropped, 0, weights * terms.boost)


def mix(x: Tensor, shared: Tensor, grouped: bool) -> Tensor:
    """x @ shared. If `grouped`, each head of `shared` serves a run of those of `x`, uncopied."""
    if not grouped:
        return x @ shared
    *batch, heads, rows, width = x.shape
    groups = shared.shape[-3]
    y = x.reshape(*batch, groups, heads // groups * rows, width) @ shared
    return y.reshape(*y.shape[:-3], heads, rows, y.shape[-1])


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Softmax along the last axis, in which a row of -inf gives zeros and not NaN."""
    if not scores.size:
        return scores
    y = _safe_softmax(scores.detach())

    def rule(grad: Tensor, y: Tensor) -> Tensor:
        return y * (grad - (grad * y).sum(-1, keepdims=True))

    return taped(y, wrt(scores, rule, y))


def softmax_parts(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """exp(scores - peak), each row's peak, and its total. A row of -inf has 0 and 1."""
    peak = scores.max(-1, keepdims=True)
    is_masked = peak == -math.inf
    peak = where(is_masked, 0, peak)
    exponentials = (scores - peak).exp()
    return exponentials, peak, where(is_masked, 1, exponentials.sum(-1, keepdims=True))


@composite(Composite.SAFE_SOFTMAX)
def _safe_softmax(scores: Tensor) -> Tensor:
    exponentials, _, total = softmax_parts(scores)
    return exponentials / total
