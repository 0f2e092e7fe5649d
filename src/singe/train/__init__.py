"""The training loop: compiled steps, metrics, progress and checkpoints."""

from singe.train.errors import Diverged
from singe.train.events import Event
from singe.train.learner import Learner
from singe.train.metrics import (
    F1,
    MAE,
    RMSE,
    Accuracy,
    Loss,
    Metric,
    Perplexity,
    Precision,
    Recall,
    TopKAccuracy,
)
from singe.train.metrics.gauges import GpuUsage
from singe.train.output import Output, TrainOutput
from singe.train.run.tensorboard import TensorBoard
from singe.train.steps import classify, regress

__all__ = [
    "F1",
    "MAE",
    "RMSE",
    "Accuracy",
    "Diverged",
    "Event",
    "GpuUsage",
    "Learner",
    "Loss",
    "Metric",
    "Output",
    "Perplexity",
    "Precision",
    "Recall",
    "TensorBoard",
    "TopKAccuracy",
    "TrainOutput",
    "classify",
    "regress",
]
