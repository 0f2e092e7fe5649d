"""Low-rank adaptation (Hu et al., 2021): trains small matrices that add to frozen weights."""

from __future__ import annotations

import collections
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from singe.core import dtypes, tree
from singe.core.callsite import returns_new_value
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.module import Module, Param, State
from singe.module.modes import Mode
from singe.module.patterns import matching
from singe.module.traversal import children, members, rewrite
from singe.nn.attention.multihead import MultiheadAttention
from singe.nn.dropout import dropout
from singe.nn.linear import Linear, linear
from singe.nn.weights import uniform_param
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.conversion import widen

M = TypeVar("M", bound=Module)


class LoRA(Module):
    """A frozen `Linear` plus a trainable low-rank update: [..., in] -> [..., out].

    It computes base(x) + alpha / rank * dropout(x) @ lora_A.T @ lora_B.T. `alpha` defaults to
    `rank`. `lora_B` starts as zeros, so the output starts equal to that of `linear`. Both matrices
    are float32 if the layer is in half precision. For a layer with a tied weight, use `add_lora`.
    """

    def __init__(
        self, linear: Linear, rank: int = 8, alpha: float | None = None, dropout: float = 0.0
    ) -> None:
        if not isinstance(linear, Linear):
            raise ArgumentTypeError(
                f"LoRA: expected an nn.Linear, got {type(linear).__name__}. For the layers "
                "inside a model, use nn.add_lora."
            )
        if type(linear).forward is not Linear.forward:
            raise ArgumentTypeError(
                f"LoRA: {type(linear).__name__} has a forward of its own, so an adapter could "
                "not be merged into it."
            )
        *stacked, outputs, inputs = linear.weight.shape
        self.out_features, self.in_features = outputs, inputs
        self.rank = checks.integer("LoRA", "rank", rank, least=1)
        alpha = self.rank if alpha is None else alpha
        self.alpha = checks.between("LoRA", "alpha", alpha, 0, sys.float_info.max)
        self.dropout = checks.between("LoRA", "dropout", dropout, 0, 1)
        is_frozen = all(param.frozen for param in linear.parameters().values())
        self.base = linear if is_frozen else linear.freeze()
        device, dtype = linear.weight.device, dtypes.widened(linear.weight.dtype)
        self.lora_A = uniform_param((*stacked, self.rank, inputs), inputs, device, dtype)
        zeros = creation.zeros((*stacked, outputs, self.rank), dtype=dtype, device=device)
        self.lora_B = Param(zeros)

    @property
    def weight(self) -> Tensor:
        """The weight with the adapter merged in, for code that reads it directly."""
        change = widen(self.lora_B) @ widen(self.lora_A) * (self.alpha / self.rank)
        return (widen(self.base.weight) + change).astype(self.base.weight.dtype)

    @property
    def bias(self) -> Tensor | None:
        """The base layer's bias."""
        return self.base.bias

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self.base(input)
        x = dropout(widen(input), self.dropout, self.training)
        narrow = linear(x, widen(self.lora_A)) * (self.alpha / self.rank)
        return (widen(y) + linear(narrow, widen(self.lora_B))).astype(y.dtype)


@returns_new_value("model = nn.add_lora(model, ...)")
def add_lora(
    model: M, *patterns: str, rank: int = 8, alpha: float | None = None, dropout: float = 0.0
) -> M:
    """Wrap the matching Linear layers, or all of them, in `LoRA`, and freeze everything else.

    Layers that share a weight share one adapter, if any of them matches. The mode is kept: dropout
    stays on in training, but running statistics are fixed. If the model already has adapters,
    nothing more is frozen, so that `lora_state` keeps anything that was trained along with them.
    """
    _require_module("add_lora", model)
    chosen = _chosen(model, patterns)
    if not _layers(model, LoRA):
        model = _frozen(model)
    linears = _layers(model, Linear)
    weights = {id(linears[path].weight) for path in chosen}
    first_of: dict[int, LoRA] = {}
    adapted: dict[str, Module] = {}
    for path, layer in linears.items():
        if id(layer.weight) not in weights:
            continue
        new = LoRA(layer, rank, alpha, dropout)
        new = first_of.setdefault(id(layer.weight), new if layer._mode.wanted else new.valid())
        adapted[path] = new.replace({"base": layer})
    if again := [path for path in _layers(model, LoRA) if tree.child_path(path, "base") in adapted]:
        raise ArgumentError(
            f"add_lora: {again[0] or 'the layer'} has an adapter already. Choose other layers, or "
            "call nn.merge_lora first."
        )
    return _with_layers(model, adapted)


@returns_new_value("model = nn.merge_lora(model)")
def merge_lora(model: M, *, untie: bool = False) -> M:
    """Merge each adapter into its Linear layer, and put that layer back at its original path.

    Frozen parameters stay frozen until `unfreeze`. It is an error if a weight is tied to a layer
    without the adapter, such as an embedding; with `untie`, the adapted layer gets its own weight.
    """
    adapters = _adapters("merge_lora", model)
    sharing: dict[tuple[object, ...], list[str]] = collections.defaultdict(list)
    for path, layer in adapters.items():
        sharing[id(layer.base.weight), id(layer.lora_A), id(layer.lora_B), layer.alpha].append(path)
    everything = dict(members(model))
    merged: dict[str, Module] = {}
    for paths in sharing.values():
        layer = adapters[paths[0]]
        weight = layer.base.weight
        own = {tree.child_path(path, "base.weight") for path in paths}
        if others := [p for p, x in everything.items() if x is weight and p not in own]:
            if not untie:
                raise ArgumentError(
                    f"merge_lora: the weight of {paths[0]} is tied to {others[0]}, which doesn't "
                    "have its adapter. Pass untie=True to give the layer a weight of its own."
                )
            weight = weight._renamed()
        new = {"weight": weight._with_values(layer.weight)}
        merged |= {path: adapters[path].base.replace(new) for path in paths}
    return _with_layers(model, merged)


def lora_state(model: Module) -> dict[str, Any]:
    """The adapters and everything else that isn't frozen, by path.

    Save it with `singe.save`. To load it into a model with the same adapters: `model =
    model.replace(singe.load(path, like=nn.lora_state(model)))`.
    """
    _adapters("lora_state", model)
    state: dict[str, Any] = {}
    for path, part in model.modules().items():
        if isinstance(part, LoRA):
            names = "lora_A", "lora_B", "alpha"
            state |= {tree.child_path(path, name): getattr(part, name) for name in names}
        for child_path, x in children(part, path):
            is_trained = isinstance(x, Param) and not x.frozen
            if is_trained or (isinstance(x, State) and not part._mode.frozen):
                state[child_path] = x
    return state


def _chosen(model: Module, patterns: Sequence[str]) -> set[str]:
    """The paths of the Linear layers that the patterns match."""
    everything, linears = dict(members(model)), _layers(model, Linear).keys()
    if not patterns and not linears:
        raise ArgumentError(f"add_lora: this {type(model).__name__} holds no Linear layer.")
    chosen = set() if patterns else set(linears)
    for pattern in patterns:
        paths = matching("add_lora", [pattern], everything)
        if not paths & linears:
            first = next(path for path in everything if path in paths)
            owner = everything.get(first.rpartition(".")[0])
            hint = " Of a MultiheadAttention, only out_proj can be adapted."
            raise ArgumentError(
                f"add_lora: {pattern!r} matches no Linear layer: {first or 'the model'} is of type "
                f"{type(everything[first]).__name__}."
                + (hint if isinstance(owner, MultiheadAttention) else "")
            )
        chosen |= paths & linears
    return chosen


def _frozen(model: M) -> M:
    """Freeze all parameters, but put only modules with running state into inference mode."""

    def freeze(_path: str, x: Tensor, _mode: Mode) -> Tensor:
        return x._set(training=False, frozen=True) if isinstance(x, Param) else x

    def mode_of(_path: str, part: Module) -> Mode:
        has_state = any(isinstance(x, State) for _, x in children(part))
        return part._mode._replace(frozen=True) if has_state else part._mode

    return rewrite(model, freeze, mode_of)


def _layers(model: Module, kind: type[M]) -> dict[str, M]:
    return {path: part for path, part in model.modules().items() if isinstance(part, kind)}


def _with_layers(model: M, layers: Mapping[str, Module]) -> M:
    return tree.map_leaves(model, layers.get, stop=(Linear, LoRA))


def _adapters(name: str, model: Module) -> dict[str, LoRA]:
    _require_module(name, model)
    if not (adapters := _layers(model, LoRA)):
        raise ArgumentError(
            f"{name}: this {type(model).__name__} has no adapters. nn.add_lora adds them."
        )
    return adapters


def _require_module(name: str, model: object) -> None:
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"{name}: expected a module, got {type(model).__name__}.")
