"""Choosing the next token from its logits."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from singe import nn
from singe.core.backend import Array
from singe.core.errors import ArgumentError
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.along_axis import gather
from singe.tensor.ops.conversion import widen
from singe.tensor.ops.cumulative import cumulative_sum
from singe.tensor.ops.logic import where
from singe.tensor.ops.sorting import argsort
from singe.tensor.random.sampling import categorical

_NO_LIMIT = np.iinfo(np.int64).max


class Sampler(NamedTuple):
    """Sampling settings. The numbers are run-time inputs, so changing them doesn't recompile."""

    temperature: float | None
    """None takes the likeliest token."""
    limits: tuple[Array | Tensor, float] | None
    """top_k and top_p. None skips the sort."""

    @classmethod
    def checked(
        cls, name: str, temperature: float | None, top_k: int | None, top_p: float | None
    ) -> Sampler:
        limited = top_k is not None or top_p is not None
        count = _NO_LIMIT if top_k is None else checks.integer(name, "top_k", top_k, least=1)
        mass = 1.0 if top_p is None else checks.between(name, "top_p", top_p, 0, 1)
        if temperature is None:
            temperature = 1.0 if limited else 0.0
        temperature = checks.between(name, "temperature", temperature, 0, math.inf)
        if temperature == math.inf:
            raise ArgumentError(f"{name}: temperature must be finite.")
        if temperature < np.finfo(np.float32).tiny:
            return cls(None, None)
        limits = np.array(min(count, _NO_LIMIT)), float(mass)
        return cls(float(temperature), limits if limited else None)

    def of(self, logits: Tensor) -> Tensor:
        """[batch, vocabulary] -> a token per row. Needs `jit`, which makes `top_k` a tensor."""
        if self.temperature is None:
            return logits.argmax(-1)
        logits = widen(logits)
        # Subtract the maximum first, so that a small temperature cannot cause overflow.
        scores = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.limits is None:
            return categorical(logits=scores)
        top_k, top_p = self.limits
        assert isinstance(top_k, Tensor)
        order = argsort(scores, descending=True)
        rank = creation.positions_along(scores, 1)
        scores = where(rank < top_k, gather(scores, order, 1), -math.inf)
        odds = nn.softmax(scores)
        # Keep the fewest tokens whose probabilities reach top_p. At 1, keep all despite rounding.
        before = cumulative_sum(odds, axis=-1) - odds
        kept = (before < top_p) | (rank == 0) | (top_p >= 1)
        drawn = categorical(logits=where(kept, scores, -math.inf))
        return gather(order, drawn[:, None], 1)[:, 0]
