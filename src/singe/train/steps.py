"""Built-in steps for `(x, y)` batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from singe import nn
from singe.core import dtypes
from singe.core.errors import ArgumentTypeError, ShapeError
from singe.tensor.base import Tensor
from singe.train.output import Output

IGNORED_LABEL = -100
"""The label that `nn.cross_entropy` leaves out by default."""


def classify(model: Callable[..., Tensor], batch: Any) -> Output:
    """Cross-entropy of the logits `model(x)`, [batch, classes], against labels or soft targets."""
    x, y = _pair("classify", batch)
    logits = model(x)
    if isinstance(logits, Tensor) and logits.ndim > 2:
        raise ShapeError(
            f"classify: the logits must be [batch, classes], but have shape {logits.shape}. For "
            "sequences or images, write a step that calls nn.cross_entropy(logits, y, axis=...) "
            "and returns train.Output(loss, logits, y)."
        )
    loss = nn.cross_entropy(logits, y)
    count = (y.astype(dtypes.int64) != IGNORED_LABEL).sum() if y.dtype.is_int else None
    return Output(loss, logits, y, count)


def regress(model: Callable[..., Tensor], batch: Any) -> Output:
    """The mean squared error of `model(x)` against `y`, which has the same shape."""
    x, y = _pair("regress", batch)
    predictions = model(x)
    return Output(nn.mse_loss(predictions, y), predictions, y)


def predictor(step: object) -> Callable[[Any, Any], Any] | None:
    """For a built-in step, a function that gives its predictions and needs no labels."""
    if step is not classify and step is not regress:
        return None

    def predict(model: Callable[..., Tensor], batch: Any) -> Tensor:
        if not isinstance(batch, tuple | list):
            return model(batch)
        return model(batch[0] if len(batch) == 1 else _pair("Learner.predict", batch)[0])

    return predict


def _pair(name: str, batch: Any) -> tuple[Any, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise ArgumentTypeError(
            f"{name}: a batch must be a pair (x, y), got a {type(batch).__name__}{size}. "
            "For other batches, write a step that returns train.Output."
        )
    return batch[0], batch[1]
