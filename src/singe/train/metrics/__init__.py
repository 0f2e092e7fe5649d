"""Metrics. Each accumulates sums over batches, and computes its value from them at the end."""

from singe.train.metrics.base import Loss, Metric
from singe.train.metrics.classification import (
    AUROC,
    F1,
    Accuracy,
    ConfusionMatrix,
    Perplexity,
    Precision,
    Recall,
    TopKAccuracy,
)
from singe.train.metrics.regression import MAE, RMSE

__all__ = [
    "AUROC",
    "F1",
    "MAE",
    "RMSE",
    "Accuracy",
    "ConfusionMatrix",
    "Loss",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "TopKAccuracy",
]
