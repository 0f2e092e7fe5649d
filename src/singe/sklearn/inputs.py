"""Reads the `X` of scikit-learn's methods as columns."""

from __future__ import annotations

import collections
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError


def columns_of(estimator: Any, X: Any, trained: Sequence[str] | None = None) -> dict[str, Array]:
    """`trained` has the names of the columns in `fit`. Without it, this is the table for `fit`."""
    is_new = trained is None
    if not _is_frame(X):
        # NumPy would turn a list's numbers into text if any cell is text.
        dtype = object if isinstance(X, list | tuple) else None
        array = validate_data(estimator, X, reset=is_new, dtype=dtype, ensure_all_finite=False)
        labels: Iterable[Any] = getattr(estimator, "feature_names_in_", range(array.shape[1]))
        return dict(zip(trained or map(str, labels), array.T, strict=True))

    places = _places(X.columns)
    if trained is not None and places.keys() >= set(trained):
        X = X.iloc[:, [places[name] for name in trained]]
    validate_data(estimator, X, reset=is_new, skip_check_array=True)
    names = trained or list(places)
    return {name: column.to_numpy() for name, (_, column) in zip(names, X.items(), strict=True)}


def categorical_columns(X: Any, names: Sequence[str], chosen: Any) -> set[str]:
    """Those of pandas' type `category`, and those that `chosen` names or numbers."""
    if isinstance(chosen, str) or not isinstance(chosen, Iterable | None):
        raise ArgumentTypeError(
            f"categorical_features must be a list of names or positions, got {chosen!r}."
        )
    chosen = [] if chosen is None else list(chosen)
    if chosen and all(isinstance(x, bool | np.bool_) for x in chosen):
        if len(chosen) != len(names):
            raise ArgumentError(
                f"categorical_features is a mask of {len(chosen)} for {len(names)} columns."
            )
        chosen = np.flatnonzero(chosen).tolist()
    found = set()
    for column in chosen:
        is_position = isinstance(column, numbers.Integral) and 0 <= int(column) < len(names)
        if not is_position and column not in names:
            raise ArgumentError(f"categorical_features has {column!r}, which is no column of X.")
        found.add(names[column] if is_position else column)
    if _is_frame(X):
        found.update(x for x, dtype in zip(names, X.dtypes, strict=True) if dtype == "category")
    return found


def _is_frame(X: Any) -> bool:
    return hasattr(X, "iloc") and X.ndim == 2


def _places(labels: Iterable[Any]) -> dict[str, int]:
    names = list(map(str, labels))
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ArgumentError(f"X has several columns called {repeated[0]!r}. Rename or drop them.")
    return {name: place for place, name in enumerate(names)}
