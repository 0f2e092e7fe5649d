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
from singe.train.output import Output, TrainOutput
from singe.train.steps import classify, regress
from singe.train.system import GpuUsage
from singe.train.tensorboard import TensorBoard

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
