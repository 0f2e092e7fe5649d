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
CATEGORY_SIZE = 8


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


class Inputs(NamedTuple):
    """Rows as the members take them. Each part is [rows, columns]."""

    values: Tensor
    ranks: Tensor
    codes: Tensor


class NumberEmbedding(nn.Module):
    """A learned curve for each number: terms [rows, columns, terms] -> [rows, columns * size].

    The curves start as straight lines, so they bend only as far as the data asks. One gain for each
    column, which learns fast, lets the model turn whole columns down.
    """

    def __init__(self, columns: int, terms: int, size: int) -> None:
        line = sampling.normal((columns, 1, size))
        self.weight = nn.Param(
            movement.concat([line, creation.zeros((columns, terms - 1, size))], axis=1)
        )
        self.gain = nn.Param(creation.ones((columns, 1, 1)))

    def forward(self, terms: Tensor) -> Tensor:
        embedded = terms.swapaxes(0, 1) @ (self.weight * self.gain)
        return embedded.swapaxes(0, 1).reshape(len(terms), -1)


class Member(nn.Module):
    """One MLP of the ensemble."""

    def __init__(self, sizes: Architecture) -> None:
        self.numbers = self.categories = None
        if sizes.numbers and sizes.embedding_size:
            self.numbers = NumberEmbedding(sizes.numbers, sizes.terms, sizes.embedding_size)
        if sizes.coded:
            # A code that training never met stays at zero, amid the others.
            self.categories = nn.Param(creation.zeros((sizes.codes, CATEGORY_SIZE)))
        width = sizes.numbers * max(sizes.embedding_size, 1) + sizes.coded * CATEGORY_SIZE
        widths = width, *sizes.hidden, sizes.outputs
        self.layers = [nn.Linear(m, n) for m, n in itertools.pairwise(widths)]
        self.activation, self.dropout = sizes.activation, sizes.dropout

    def forward(self, numbers: Tensor, codes: Tensor, is_held_out: Tensor | None = None) -> Tensor:
        """Rows that are held out get no dropout."""
        x = numbers if self.numbers is None else self.numbers(numbers)
        if self.categories is not None:
            embedded = nn.embedding(codes, self.categories).reshape(len(codes), -1)
            x = movement.concat([x, embedded], axis=1)
        for layer in self.layers[:-1]:
            x = _ACTIVATIONS[self.activation](layer(x))
            dropped = nn.dropout(x, self.dropout, self.training)
            x = dropped if is_held_out is None else logic.where(is_held_out[:, None], x, dropped)
        outputs: Tensor = self.layers[-1](x)
        return outputs


class TableModel(nn.Module):
    """Raw float64 numbers and int codes, each [rows, columns] -> float64 [rows, outputs].

    A classifier gives probabilities, and a regressor values in the targets' units.
    """

    def __init__(self, sizes: Architecture) -> None:
        self.sizes = sizes
        self.scaler = Scaler(sizes.numbers, sizes.terms if sizes.embedding_size else 0)
        self.members = nn.stack_modules([Member(sizes) for _ in range(sizes.members)])
        if sizes.is_classifier:
            self.confidence = nn.Param(creation.zeros(()))
        else:
            self.mean = creation.zeros((sizes.outputs,), dtype=dtypes.float64)
            self.std = creation.ones((sizes.outputs,), dtype=dtypes.float64)
            self.least = creation.zeros((sizes.outputs,), dtype=dtypes.float64)
            self.greatest = creation.zeros((sizes.outputs,), dtype=dtypes.float64)

    @property
    def dtype(self) -> dtypes.DType:
        return self.members.layers[0].weight.dtype

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        inputs = self.inputs(numbers, codes)
        features = self.features(inputs)
        outputs = vmap(lambda member: member(features, codes))(self.members)
        if self.sizes.is_classifier:
            return nn.softmax(self.calibrated(outputs).mean(0).astype(dtypes.float64), -1)
        values = outputs.astype(dtypes.float64) * self.std + self.mean
        return arithmetic.clip(values, self.least, self.greatest).mean(0)

    def inputs(self, numbers: Tensor, codes: Tensor) -> Inputs:
        """The part that is not trained, which training computes once for all epochs."""
        values, ranks = (x.astype(self.dtype) for x in self.scaler(numbers))
        return Inputs(values, ranks if self.sizes.embedding_size else ranks[:, :0], codes)

    def features(self, inputs: Inputs) -> Tensor:
        """The numbers as a member takes them: with embeddings, the terms of each.

        Those are its value, whether it is missing, and a cosine series in its rank. The series has
        no more terms than the column has bins, and their amplitudes fall, to favour smooth curves.
        """
        is_missing = logic.isnan(inputs.values)
        values = logic.where(is_missing, 0, inputs.values)
        if self.members.numbers is None:
            return values
        frequency = creation.arange(
            -1, self.sizes.terms - 1, dtype=self.dtype, device=values.device
        )
        is_used = frequency <= self.scaler.used_bins().astype(self.dtype)[:, None]
        amplitude = logic.where(is_used, arithmetic.maximum(frequency, 1) ** -0.5, 0)
        waves = amplitude * functions.cos(inputs.ranks[..., None] * (math.pi * frequency))
        flag = is_missing.astype(self.dtype)[..., None]
        return logic.where(
            frequency > 0, waves, logic.where(frequency < 0, values[..., None], flag)
        )

    def calibrated(self, logits: Tensor) -> Tensor:
        """Temperature scaling. Its bound keeps classes that happen to be separable from certainty."""
        return logits * (2 * nn.sigmoid(self.confidence))

    def bounded(self, outputs: Tensor) -> Tensor:
        """Standardized outputs within the targets' range. Gradients pass as if nothing was cut."""
        ends = (
            ((x - self.mean) / self.std).astype(self.dtype) for x in (self.least, self.greatest)
        )
        return outputs + (arithmetic.clip(outputs, *ends) - outputs).detach()
