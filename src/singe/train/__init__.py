"""The training loop: compiled steps, metrics, progress and checkpoints."""

from singe.train.errors import Diverged
from singe.train.events import Event
from singe.train.learner import Learner
from singe.train.metrics import (
    AUROC,
    F1,
    MAE,
    RMSE,
    Accuracy,
    ConfusionMatrix,
    Loss,
    Metric,
    Perplexity,
    Precision,
    Recall,
    TopKAccuracy,
)
from singe.train.metrics.gauges import GpuUsage
from singe.train.output import Output, TrainOutput
from singe.train.plateau import Plateau
from singe.train.run.tensorboard import TensorBoard
from singe.train.steps import classify, regress

__all__ = [
    "AUROC",
    "F1",
    "MAE",
    "RMSE",
    "Accuracy",
    "ConfusionMatrix",
    "Diverged",
    "Event",
    "GpuUsage",
    "Learner",
    "Loss",
    "Metric",
    "Output",
    "Perplexity",
    "Plateau",
    "Precision",
    "Recall",
    "TensorBoard",
    "TopKAccuracy",
    "TrainOutput",
    "classify",
    "regress",
]
