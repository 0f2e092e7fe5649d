"""Reads the `X` of scikit-learn's methods as columns, and their `y` as an array."""

from __future__ import annotations

import collections
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.tabular import cells


def columns_of(estimator: Any, X: Any, trained: Sequence[str] | None = None) -> dict[str, Array]:
    """`trained` has the names of the columns in `fit`. Without it, this is the table for `fit`."""
    is_new = trained is None
    if is_new:
        estimator._by_name = _is_frame(X)
    if not _is_frame(X):
        # NumPy would turn a list's numbers into text if any cell is text.
        dtype = object if isinstance(X, list | tuple) else None
        array = validate_data(estimator, X, reset=is_new, dtype=dtype, ensure_all_finite=False)
        labels: Iterable[Any] = getattr(estimator, "feature_names_in_", range(array.shape[1]))
        return dict(zip(trained or map(str, labels), array.T, strict=True))

    places = _places(X.columns)
    if trained is not None and estimator._by_name:
        if not (absent := [name for name in trained if name not in places]):
            X = X.iloc[:, [places[name] for name in trained]]
        elif not hasattr(estimator, "feature_names_in_"):  # scikit-learn checks only text names
            raise ArgumentError(f"X lacks the column {absent[0]}, which the model was trained on.")
    validate_data(estimator, X, reset=is_new, skip_check_array=True)
    names = trained or list(places)
    return {name: _cells(column) for name, (_, column) in zip(names, X.items(), strict=True)}


def labels_of(y: Any) -> Any:
    """A classifier's `y`, with the labels in their own type. A missing one is refused."""
    if hasattr(y, "to_numpy"):
        y = y.to_numpy()  # scikit-learn would make floats of nullable labels
    if isinstance(y, list | tuple) or getattr(y, "dtype", None) == np.dtype(object):
        labels = np.array(y, object)  # among text, NumPy would make the label "nan" of NaN
        others = [label for label in labels.flat if not isinstance(label, str)]
        if any(map(cells.is_missing, others)):
            raise ArgumentError("y has a missing label, such as None or NaN. Leave out such rows.")
        if len(others) == labels.size:
            return np.array(labels.tolist())
        if others:
            raise ArgumentError("y has both text and other labels. Give them all one type.")
    return y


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
            hint = f" A number is a position: write '{column}'." if str(column) in names else ""
            raise ArgumentError(
                f"categorical_features has {column!r}, which is no column of X.{hint}"
            )
        found.add(names[column] if is_position else column)
    if _is_frame(X):
        found.update(x for x, dtype in zip(names, X.dtypes, strict=True) if dtype == "category")
    return found


def _cells(column: Any) -> Array:
    """pandas makes floats of nullable integers with a blank, which would round long ids."""
    values: Array = column.to_numpy()
    if values.dtype.kind == "f" and column.dtype.kind != "f" and (abs(values) >= 2**53).any():
        return np.fromiter(column.array, object, len(values))
    return values


def _is_frame(X: Any) -> bool:
    return hasattr(X, "iloc") and X.ndim == 2


def _places(labels: Iterable[Any]) -> dict[str, int]:
    names = list(map(str, labels))
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ArgumentError(f"X has several columns called {repeated[0]!r}. Rename or drop them.")
    return {name: place for place, name in enumerate(names)}
