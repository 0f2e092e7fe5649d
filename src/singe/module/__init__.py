"""Modules, their parameters and their running state."""

from singe.module.module import Module
from singe.module.tensors import Constant, Param, State

__all__ = ["Constant", "Module", "Param", "State"]
