"""Optimizers: pure update rules for one parameter, and the `Optimizer` that applies them."""

from singe.optim.adagrad import Adagrad
from singe.optim.adam import Adam, AdamW
from singe.optim.lbfgs import LBFGS, LBFGSResult
from singe.optim.muon import Muon
from singe.optim.optimizer import Optimizer
from singe.optim.rmsprop import RMSprop
from singe.optim.rule import Rule
from singe.optim.schedules import (
    Constant,
    Cosine,
    Exponential,
    Linear,
    Noam,
    OneCycle,
    Schedule,
    StepDecay,
    WarmupCosine,
)
from singe.optim.sgd import SGD

__all__ = [
    "LBFGS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Constant",
    "Cosine",
    "Exponential",
    "LBFGSResult",
    "Linear",
    "Muon",
    "Noam",
    "OneCycle",
    "Optimizer",
    "RMSprop",
    "Rule",
    "Schedule",
    "StepDecay",
    "WarmupCosine",
]
