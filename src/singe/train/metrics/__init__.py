"""Metrics. Each accumulates sums over batches, and computes its value from them at the end."""

from singe.train.metrics.base import Loss, Metric
from singe.train.metrics.classification import (
    F1,
    Accuracy,
    Perplexity,
    Precision,
    Recall,
    TopKAccuracy,
)
from singe.train.metrics.regression import MAE, RMSE

__all__ = [
    "F1",
    "MAE",
    "RMSE",
    "Accuracy",
    "Loss",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "TopKAccuracy",
]
