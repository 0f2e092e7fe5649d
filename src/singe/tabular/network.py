"""The model: an ensemble of MLPs on embedded numbers and categories."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from singe import nn
from singe.config import Config
from singe.core import dtypes
from singe.tabular.scaling import Scaler
from singe.tensor.base import Tensor
from singe.tensor.ops import arithmetic, creation, functions, logic, movement
from singe.tensor.random import sampling
from singe.transforms.vmap import vmap

Activation = Literal["relu", "silu", "gelu", "tanh", "logistic", "identity"]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": nn.relu,
    "silu": nn.silu,
    "gelu": nn.gelu,
    "tanh": functions.tanh,
    "logistic": nn.sigmoid,
    "identity": lambda x: x,
}
_CATEGORY_SIZE = 8
_CAP = 0.2


class Architecture(Config):
    """All that fixes the shapes of a `TableModel`, and so its compiled programs."""

    numbers: int
    coded: int
    """The number of columns with codes."""
    codes: int
    """At least the number of different codes."""
    outputs: int
    is_classifier: bool
    members: int
    hidden: tuple[int, ...]
    activation: Activation
    dropout: float
    embedding_size: int
    """Of each number. With 0, numbers enter the first layer as they are scaled."""
    terms: int
    """How many functions of a number its embedding combines."""

    @property
    def widths(self) -> tuple[int, ...]:
        """Of a member's layers, from its input to its output."""
        inputs = self.numbers * max(self.embedding_size, 1) + self.coded * _CATEGORY_SIZE
        return inputs, *self.hidden, self.outputs


class Inputs(NamedTuple):
    """Rows as the members take them. Each part is [rows, columns]."""

    values: Tensor
    ranks: Tensor
    codes: Tensor


class Gains(nn.Module):
    """The logarithms of factors that all members share. Only held-out rows train them.

    A member can learn any column by heart, so its own rows always ask for more of it. Rows that it
    has never seen turn down a column that is noise, and the fine detail of one that acts smoothly.
    """

    def __init__(self, sizes: Architecture) -> None:
        self.numbers = self.detail = self.slope = self.categories = self.logits = None
        if sizes.numbers and sizes.embedding_size:
            shape = sizes.numbers, 1
            self.numbers, self.detail, self.slope = (nn.Param(creation.zeros(shape)) for _ in "abc")
        if sizes.coded:
            self.categories = nn.Param(creation.zeros((sizes.coded, 1)))
        if sizes.is_classifier:
            self.logits = nn.Param(creation.zeros(()))

    def of_terms(self, frequency: Tensor) -> Tensor:
        """[numbers, terms]. At first, a cosine's is the inverse root of its frequency."""
        assert self.numbers is not None and self.detail is not None and self.slope is not None
        power = _capped(self.slope) - 0.5
        waves = _capped(self.detail) + power * arithmetic.maximum(frequency, 1).log()
        return (_capped(self.numbers) + logic.where(frequency > 0, waves, 0)).exp()

    def of_categories(self) -> Tensor | None:
        return None if self.categories is None else _capped(self.categories).exp()

    def calibrated(self, outputs: Tensor) -> Tensor:
        """Temperature scaling."""
        return outputs if self.logits is None else outputs * _capped(self.logits).exp()


def _capped(gain: Tensor) -> Tensor:
    """A gain can hardly rise, or it would learn the few held-out rows by heart itself."""
    return logic.where(gain > 0, _CAP * functions.tanh(gain / _CAP), gain)


class Features(NamedTuple):
    """What a member is given."""

    numbers: Tensor
    """Their terms, [rows, columns, terms], or without embeddings their values."""
    codes: Tensor
    category_gains: Tensor | None


class Member(nn.Module):
    """One MLP of the ensemble."""

    def __init__(self, sizes: Architecture) -> None:
        self.curves = self.categories = None
        if sizes.numbers and sizes.embedding_size:
            # They start as straight lines, and so bend only as far as the data asks.
            lines = sampling.normal((sizes.numbers, 1, sizes.embedding_size))
            bends = creation.zeros((sizes.numbers, sizes.terms - 1, sizes.embedding_size))
            self.curves = nn.Param(movement.concat([lines, bends], axis=1))
        if sizes.coded:
            # A code that training never met stays at zero, amid the others.
            self.categories = nn.Param(creation.zeros((sizes.codes, _CATEGORY_SIZE)))
        *hidden, last = (nn.Linear(m, n) for m, n in itertools.pairwise(sizes.widths))
        self.hidden, self.head = hidden, last
        self.activation, self.dropout = sizes.activation, sizes.dropout

    def forward(self, features: Features) -> Tensor:
        x, codes, category_gains = features
        if self.curves is not None:
            x = (x.swapaxes(0, 1) @ self.curves).swapaxes(0, 1).reshape(len(x), -1)
        if self.categories is not None:
            assert category_gains is not None
            embedded = nn.embedding(codes, self.categories) * category_gains
            x = movement.concat([x, embedded.reshape(len(x), -1)], axis=1)
        for layer in self.hidden:
            x = nn.dropout(_ACTIVATIONS[self.activation](layer(x)), self.dropout, self.training)
        outputs: Tensor = self.head(x)
        return outputs


class TableModel(nn.Module):
    """Raw float64 numbers and int codes, each [rows, columns] -> float64 [rows, outputs].

    A classifier gives probabilities, and a regressor values in the targets' units.
    """

    def __init__(self, sizes: Architecture) -> None:
        self.sizes = sizes
        self.scaler = Scaler(sizes.numbers, sizes.terms if sizes.embedding_size else 0)
        self.members = nn.stack_modules([Member(sizes) for _ in range(sizes.members)])
        self.gains = Gains(sizes)
        if not sizes.is_classifier:
            self.mean = creation.zeros((sizes.outputs,), dtype=dtypes.float64)
            self.std = creation.ones((sizes.outputs,), dtype=dtypes.float64)
            self.least = creation.zeros((sizes.outputs,), dtype=dtypes.float64)
            self.greatest = creation.zeros((sizes.outputs,), dtype=dtypes.float64)

    @property
    def dtype(self) -> dtypes.DType:
        return self.members.head.weight.dtype

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        features = self.features(self.inputs(numbers, codes), self.gains)
        outputs = vmap(lambda member: member(features))(self.members)
        if self.sizes.is_classifier:
            return nn.softmax(self.gains.calibrated(outputs.mean(0)).astype(dtypes.float64), -1)
        values = outputs.astype(dtypes.float64) * self.std + self.mean
        return arithmetic.clip(values, self.least, self.greatest).mean(0)

    def inputs(self, numbers: Tensor, codes: Tensor) -> Inputs:
        """The part that is not trained, which training computes once for all epochs."""
        values, ranks = (x.astype(self.dtype) for x in self.scaler(numbers))
        return Inputs(values, ranks if self.sizes.embedding_size else ranks[:, :0], codes)

    def features(self, inputs: Inputs, gains: Gains) -> Features:
        """A number's terms are its value, whether it is missing, and a cosine series in its rank.

        The series has no more terms than the column has bins.
        """
        is_missing = logic.isnan(inputs.values)
        x = logic.where(is_missing, 0, inputs.values)
        if self.members.curves is not None:
            frequency = creation.arange(-1, self.sizes.terms - 1, dtype=x.dtype, device=x.device)
            waves = functions.cos(inputs.ranks[..., None] * (math.pi * frequency))
            plain = logic.where(frequency < 0, x[..., None], is_missing.astype(x.dtype)[..., None])
            is_used = frequency <= self.scaler.used_bins().astype(x.dtype)[:, None]
            factors = logic.where(is_used, gains.of_terms(frequency), 0)
            x = logic.where(frequency > 0, waves, plain) * factors
        return Features(x, inputs.codes, gains.of_categories())

    def bounded(self, outputs: Tensor) -> Tensor:
        """Standardized outputs within the targets' range. Gradients pass as if nothing was cut."""
        ends = (
            ((x - self.mean) / self.std).astype(self.dtype) for x in (self.least, self.greatest)
        )
        return outputs + (arithmetic.clip(outputs, *ends) - outputs).detach()
