"""The training loop: compiled steps, metrics, progress and checkpoints."""

from singe.train.errors import Diverged
from singe.train.learner import Learner
from singe.train.metrics import Accuracy, Loss, Metric
from singe.train.output import Output, TrainOutput
from singe.train.steps import classify, regress

__all__ = [
    "Accuracy",
    "Diverged",
    "Learner",
    "Loss",
    "Metric",
    "Output",
    "TrainOutput",
    "classify",
    "regress",
]
