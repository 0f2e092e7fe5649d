"""Layers, losses and their functions, with PyTorch's names, formulas and weight layouts."""

from singe.module import Constant, Module, Param, State
from singe.nn import init
from singe.nn.activations import GELU, ReLU, gelu, relu, sigmoid
from singe.nn.containers import Flatten, Sequential
from singe.nn.convolution import Conv2d, conv2d
from singe.nn.dropout import Dropout, dropout
from singe.nn.linear import Linear, linear
from singe.nn.losses import cross_entropy, mse_loss
from singe.nn.normalization import LayerNorm, layer_norm
from singe.nn.running_norms import BatchNorm2d
from singe.nn.softmax import log_softmax, softmax

__all__ = [
    "GELU",
    "BatchNorm2d",
    "Constant",
    "Conv2d",
    "Dropout",
    "Flatten",
    "LayerNorm",
    "Linear",
    "Module",
    "Param",
    "ReLU",
    "Sequential",
    "State",
    "conv2d",
    "cross_entropy",
    "dropout",
    "gelu",
    "init",
    "layer_norm",
    "linear",
    "log_softmax",
    "mse_loss",
    "relu",
    "sigmoid",
    "softmax",
]
