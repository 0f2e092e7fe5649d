"""`MLPClassifier` and `MLPRegressor`."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from singe.core.backend import Array
from singe.core.errors import ArgumentError, ShapeError
from singe.sklearn import inputs
from singe.tabular import Columns, Predictor, Settings, Training
from singe.train.distributed import group

# A dataclass writes the `__init__` that scikit-learn wants: one that only stores its arguments.


@dataclasses.dataclass(eq=False, repr=False)
class _MLP(BaseEstimator):  # type: ignore[misc]
    hidden_layer_sizes: Sequence[int] | int = Settings.hidden_layer_sizes
    activation: str = Settings.activation
    _: dataclasses.KW_ONLY
    solver: str = Settings.solver
    n_estimators: int = Settings.n_estimators
    embedding_size: int | None = Settings.embedding_size
    dropout: float = Settings.dropout
    weight_decay: float = Settings.weight_decay
    learning_rate_init: float = Settings.learning_rate_init
    batch_size: int | Literal["auto"] | None = Settings.batch_size
    max_iter: int | None = Settings.max_iter
    early_stopping: bool = Settings.early_stopping
    validation_fraction: float | None = Settings.validation_fraction
    n_iter_no_change: int | None = Settings.n_iter_no_change
    categorical_features: Sequence[str] | Sequence[int] | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: bool | int = False

    if TYPE_CHECKING:  # or it would be a field
        _predictor: Predictor = dataclasses.field(init=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def _read(self, X: Any, y: Any, weights: Any, dtype: Any) -> tuple[Columns, Array, Array]:
        if y is None:
            raise ArgumentError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if self.__sklearn_is_fitted__():
            del self._predictor  # if this fit fails, the last one's columns are gone
        table = inputs.columns_of(self, X)
        y = check_array(y, dtype=dtype, ensure_2d=False, input_name="y", estimator=self)
        if weights is None or isinstance(weights, numbers.Real):
            return table, y, np.full(len(y), 1 if weights is None else weights, np.float64)
        weights = check_array(
            weights, dtype=np.float64, ensure_2d=False, input_name="sample_weight"
        )
        if weights.shape != (len(y),):
            raise ShapeError(f"sample_weight has shape {weights.shape}, but y has {len(y)} rows.")
        return table, y, weights

    def _train(self, X: Any, table: Columns, y: Array, weights: Array, classes: int | None) -> None:
        training = Training(
            table,
            y,
            self._settings(),
            classes=classes,
            weights=weights,
            categorical=inputs.categorical_columns(X, list(table), self.categorical_features),
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
        )
        with group.alone():  # each rank of a launcher may have a table of its own
            learner = training.learner(directory=False, display="plain" if self.verbose else "none")
            self._predictor = training.fit(learner)
        self.history_ = learner.history
        self.loss_curve_ = [entry["train/loss"] for entry in self.history_]
        self.n_iter_ = len(self.history_)

    def _settings(self) -> Settings:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)}
        given["hidden_layer_sizes"] = tuple(np.atleast_1d(self.hidden_layer_sizes).tolist())
        given["batch_size"] = None if self.batch_size == "auto" else self.batch_size
        return Settings(**given)

    def _predict(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._predictor.predict(inputs.columns_of(self, X, self._predictor.encoding.names))


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MLPClassifier(ClassifierMixin, _MLP):  # type: ignore[misc]
    """A classifier for tables: an ensemble of `n_estimators` MLPs on embedded columns.

    `X` may hold numbers at any scale, text, times and missing values. `categorical_features` names
    columns of numbers that stand for categories. A setting that is None follows the table's size.
    `max_iter` counts epochs. With `early_stopping`, each member holds out `validation_fraction` of
    the rows, which choose the best epoch and calibrate the probabilities. `class_weight` is
    "balanced", or a dict by label. `n_estimators=1, embedding_size=0` gives a plain MLP.
    """

    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from the start on a DataFrame, an array or a list of rows, and their labels."""
        table, y, weights = self._read(X, inputs.labels_of(y), sample_weight, None)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if self.class_weight == "balanced":
            totals = np.bincount(labels, weights)[labels]
            weights = weights / np.where(totals > 0, totals, 1)
        elif self.class_weight is not None:
            by_class = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
            weights = weights * by_class[labels]
        self._train(X, table, labels, weights, len(self.classes_))
        return self

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, as [rows, classes]."""
        return self._predict(X)

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self._predict(X))

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row."""
        likeliest = self._predict(X).argmax(1)
        labels: Array = self.classes_[likeliest]
        return labels


class MLPRegressor(RegressorMixin, _MLP):  # type: ignore[misc]
    """A regressor for tables, with the inputs and the settings of `MLPClassifier`.

    It minimises the squared error of one target or several, each in units of its own spread.
    Predictions stay within the range of the training targets.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from the start on a table and its targets, [rows] or [rows, outputs]."""
        table, y, weights = self._read(X, y, sample_weight, np.float64)
        self._target_shape = y.shape[1:]
        self._train(X, table, y, weights, None)
        return self

    def predict(self, X: Any) -> Array:
        """The predicted targets, shaped like the `y` of `fit`."""
        values = self._predict(X)
        return values.reshape(len(values), *self._target_shape)
