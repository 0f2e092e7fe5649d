"""Optimizers: pure rules for one parameter, and the value that applies them to a model."""

from singe.optim.adam import Adam
from singe.optim.optimizer import Optimizer
from singe.optim.rule import Rule
from singe.optim.sgd import SGD

__all__ = ["SGD", "Adam", "Optimizer", "Rule"]
