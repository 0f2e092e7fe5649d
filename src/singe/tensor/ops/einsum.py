"""Einstein summation, as a sequence of matrix products."""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from singe.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from singe.graph.free_sizes import is_free, same, typical
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import (
    conversion,
    creation,
    linalg,
    manipulation,
    movement,
    reduction,
    selection,
)
from singe.tensor.ops.promotion import numeric

Label = str | int
"""A letter, or the position of an axis within '...', counted back from -1 as in broadcasting."""

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    values: Tensor
    labels: list[Label]


def einsum(subscripts: str, /, *operands: Tensor) -> Tensor:
    """Einstein summation, as in NumPy: `einsum("bij,bjk->bik", a, b)`.

    With more than two operands, the pair with the smallest result is contracted first.
    """
    if not isinstance(subscripts, str):
        raise ArgumentTypeError(
            f"einsum: the subscripts come first, as a string, got {type(subscripts).__name__}."
        )
    checks.tensors("einsum", *operands)
    inputs, output = _parse(subscripts, operands)
    tensors = numeric("einsum", *operands)
    dtype = tensors[0].dtype
    terms = [_diagonal(_Term(*pair)) for pair in zip(tensors, inputs, strict=True)]
    sizes = _sizes(subscripts, terms)
    terms = [_without_broadcast_axes(term, sizes) for term in terms]

    def needed(*done: int) -> set[Label]:
        others = (term.labels for place, term in enumerate(terms) if place not in done)
        return set(output).union(*others)

    def product_size(pair: tuple[int, int]) -> int:
        labels = {*terms[pair[0]].labels, *terms[pair[1]].labels}
        return math.prod(typical(sizes[label]) for label in labels & needed(*pair))

    if len(terms) > 2 or any(set(term.labels) - needed(n) for n, term in enumerate(terms)):
        # Half precision would be rounded after each of several steps.
        terms = [_Term(conversion.widen(x), labels) for x, labels in terms]
    terms = [_summed(term, needed(place)) for place, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=product_size)
        terms[first] = _product(terms[first], terms[second], needed(first, second), sizes)
        del terms[second]
    return conversion.astype(_grouped(terms[0], [[label] for label in output], sizes), dtype)


def _parse(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[list[Label]], list[Label]]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise ArgumentError(
            f"einsum: {subscripts!r} describes {len(texts)} operands, but got {len(operands)}."
        )
    inputs = []
    for text, x in zip(texts, operands, strict=True):
        labels = _labels(subscripts, text, x.ndim - len(text.replace("...", "")))
        if len(labels) != x.ndim:
            raise ShapeError(f"einsum: {text!r} in {subscripts!r} doesn't fit shape {x.shape}.")
        inputs.append(labels)
    uses = collections.Counter(label for labels in inputs for label in labels)
    hidden = sum(isinstance(label, int) for label in uses)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in uses.items() if isinstance(x, str) and n == 1))
    output = _labels(subscripts, right, hidden)
    if len(set(output)) != len(output) or not uses.keys() >= set(output):
        raise ArgumentError(
            f"einsum: each letter after '->' in {subscripts!r} must be there once, "
            "and belong to an operand."
        )
    if hidden and "..." not in right:
        raise ArgumentError(f"einsum: the result in {subscripts!r} needs the operands' '...' too.")
    return inputs, output


def _labels(subscripts: str, text: str, hidden: int) -> list[Label]:
    match = _SUBSCRIPTS.fullmatch(text)
    if match is None:
        raise ArgumentError(
            f"einsum: {text!r} in {subscripts!r} must be letters, with at most one '...'."
        )
    return [*match[1], *(range(-hidden, 0) if match[2] else ()), *match[3]]


def _diagonal(term: _Term) -> _Term:
    """Take the diagonal wherever the term repeats a label."""
    x, labels = term
    for first, second in itertools.combinations(range(x.ndim), 2):
        if labels[first] == labels[second]:
            size = x.shape[first]
            if size != x.shape[second]:
                raise ShapeError(
                    f"einsum: {labels[first]!r} names axes of sizes {size} and {x.shape[second]} "
                    "in one operand."
                )
            squares = manipulation.flatten(manipulation.moveaxis(x, (first, second), (-2, -1)), -2)
            others = [label for axis, label in enumerate(labels) if axis not in (first, second)]
            if is_free(size):  # a slice's step cannot be free
                places = creation.positions((size,), x.device) * (size + 1)
                diagonal = selection.take_valid(squares, places, squares.ndim - 1)
            else:
                diagonal = squares[..., :: size + 1]
            return _diagonal(_Term(diagonal, [*others, labels[first]]))
    return term


def _sizes(subscripts: str, terms: Sequence[_Term]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            if (joint := checks.broadcast_size(sizes.get(label, 1), size)) is None:
                shown = label if isinstance(label, str) else "..."
                raise ShapeError(
                    f"einsum: {shown!r} in {subscripts!r} has sizes {sizes[label]} and {size}."
                )
            sizes[label] = joint
    return sizes


def _without_broadcast_axes(term: _Term, sizes: dict[Label, int]) -> _Term:
    x, labels = term
    kept = [label for label, size in zip(labels, x.shape, strict=True) if same(size, sizes[label])]
    return _Term(movement.reshape(x, [sizes[label] for label in kept]), kept)


def _summed(term: _Term, needed: Collection[Label]) -> _Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    total = reduction.sum(x, axis=axes, dtype=x.dtype) if axes else x
    return _Term(total, [label for label in labels if label in needed])


def _product(a: _Term, b: _Term, needed: Collection[Label], sizes: dict[Label, int]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    # The batch axes stay apart, since merging them would copy an operand that is only permuted.
    leading = [[label] for label in batch]
    left = _grouped(a, [*leading, rows, inner], sizes)
    right = _grouped(b, [*leading, inner, columns], sizes)
    y = linalg.matmul(left, right) if inner else left * right
    labels = batch + rows + columns
    return _Term(movement.reshape(y, [sizes[label] for label in labels]), labels)


def _grouped(term: _Term, groups: list[list[Label]], sizes: dict[Label, int]) -> Tensor:
    """The term's values with one axis for each group of labels."""
    order = [term.labels.index(label) for group in groups for label in group]
    shape = [math.prod(sizes[label] for label in group) for group in groups]
    return movement.reshape(movement.permute_dims(term.values, order), shape)
