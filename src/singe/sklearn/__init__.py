"""scikit-learn estimators that take a table as it is. They need the `sklearn` extra."""

from singe.core import extras as _extras

_extras.require("sklearn", package="scikit-learn", extra="sklearn", needed_for="singe.sklearn")

from singe.sklearn.estimators import MLPClassifier, MLPRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor"]
