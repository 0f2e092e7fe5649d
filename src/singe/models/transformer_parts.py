"""What the transformers share: initial values, activations, heads, and checks of a config."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

from singe import nn
from singe.config import Config
from singe.core.errors import ArgumentError
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops.movement import permute_dims

M = TypeVar("M", bound=nn.Module)

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "relu", "silu", "swish"]
ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "gelu_fast": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


def initialized(layer: M, std: float) -> M:
    """With normally distributed weights, and biases of zero."""
    return layer.map(
        lambda path, x: nn.init.zeros(x) if path == "bias" else nn.init.normal(x, std=std)
    )


def linear(inputs: int, outputs: int, std: float, bias: bool = True) -> nn.Linear:
    return initialized(nn.Linear(inputs, outputs, bias), std)


def embedding(rows: int, width: int, std: float, padding_idx: int | None = None) -> nn.Embedding:
    return nn.Embedding(rows, width, padding_idx).map(lambda _, table: table.detach() * std)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, length, width] -> [batch, heads, length, width / heads]."""
    batch, length, width = x.shape
    return permute_dims(x.reshape(batch, length, heads, width // heads), (0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    """Undo `split_heads`."""
    batch, heads, length, width = x.shape
    return permute_dims(x, (0, 2, 1, 3)).reshape(batch, length, heads * width)


def check_sizes(config: Config, *fields: str) -> None:
    for field in fields:
        checks.integer(type(config).__name__, field, getattr(config, field), least=1)


def check_floats(config: Config, *fields: str, most: float = math.inf) -> None:
    for field in fields:
        checks.between(type(config).__name__, field, getattr(config, field), 0, most)


def check_padding(config: Any) -> None:
    if not -config.vocab_size <= (config.pad_token_id or 0) < config.vocab_size:
        raise ArgumentError(
            f"{type(config).__name__}: pad_token_id={config.pad_token_id} is beyond "
            f"{config.vocab_size} tokens."
        )


def check_heads(config: Config, heads: str, width: str) -> None:
    if getattr(config, width) % getattr(config, heads):
        raise ArgumentError(
            f"{type(config).__name__}: {heads}={getattr(config, heads)} must divide "
            f"{width}={getattr(config, width)}."
        )
