"""The trainable part of low-rank adaptation, which layers add to a frozen weight's product."""

import sys
from typing import Self

from singe.core import dtypes
from singe.module import Module, Param
from singe.nn.dropout import dropout
from singe.nn.linear import linear
from singe.nn.weights import uniform_param
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.conversion import widen

SUFFIX = "_adapter"


class Adapter(Module):
    """A low-rank update for a weight of this shape, type and device. It doesn't hold the weight."""

    def __init__(self, weight: Tensor, rank: int, alpha: float | None, dropout: float) -> None:
        self._configure(weight, rank, alpha, dropout)
        self._draw(weight)

    def _configure(self, weight: Tensor, rank: int, alpha: float | None, dropout: float) -> None:
        self.out_features, self.in_features = weight.shape[-2:]
        self.rank = checks.integer("LoRA", "rank", rank, least=1)
        alpha = self.rank if alpha is None else alpha
        self.alpha = checks.between("LoRA", "alpha", alpha, 0, sys.float_info.max)
        self.dropout = checks.between("LoRA", "dropout", dropout, 0, 1)

    def _draw(self, weight: Tensor) -> None:
        *stacked, outputs, inputs = weight.shape
        device, dtype = weight.device, dtypes.widened(weight.dtype)
        self.lora_A = uniform_param((*stacked, self.rank, inputs), inputs, device, dtype)
        zeros = creation.zeros((*stacked, outputs, self.rank), dtype=dtype, device=device)
        self.lora_B = Param(zeros)

    def _merged(self, weight: Tensor) -> Tensor:
        change = widen(self.lora_B) @ widen(self.lora_A) * (self.alpha / self.rank)
        return (widen(weight) + change).astype(weight.dtype)

    def _corrected(self, input: Tensor, output: Tensor) -> Tensor:
        """`output` is what the frozen weight makes of `input`."""
        x = dropout(widen(input), self.dropout, self.training)
        narrow = linear(x, widen(self.lora_A)) * (self.alpha / self.rank)
        return (widen(output) + linear(narrow, widen(self.lora_B))).astype(output.dtype)


class MergingModule(Module):
    """Hands its weights to other code, so an adapter is merged into a weight before each use."""

    def _adapters(self) -> dict[str, Adapter]:
        """By the name of the weight."""
        held = self._split()[1].items()
        return {name.removesuffix(SUFFIX): x for name, x in held if type(x) is Adapter}

    def _with_adapters(self, adapters: dict[str, Adapter]) -> Self:
        mode, held = self._split()
        kept = {name: x for name, x in held.items() if type(x) is not Adapter}
        return self._join(mode, kept | {name + SUFFIX: x for name, x in sorted(adapters.items())})
