"""Low-rank adaptation (Hu et al., 2021): trains small matrices that add to frozen weights."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from singe.core import tree
from singe.core.callsite import returns_new_value
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.module import Module, Param, State
from singe.module.modes import Mode
from singe.module.patterns import matches, matching
from singe.module.traversal import children, members, rewrite
from singe.nn.adapter import SUFFIX, Adapter, MergingModule
from singe.nn.attention.multihead import PROJECTIONS, MultiheadAttention
from singe.nn.linear import Linear
from singe.tensor.base import Tensor
from singe.tensor.ops.movement import concat

M = TypeVar("M", bound=Module)

_PROJECTION_NAMES: dict[str, Sequence[str]] = {"in_proj": PROJECTIONS}
_PROJECTION_NAMES |= {name: [name] for name in PROJECTIONS}
"""What a pattern may name below a `MultiheadAttention`, and the projections that it means."""


class LoRA(Adapter):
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
        self._configure(linear.weight, rank, alpha, dropout)
        is_frozen = all(param.frozen for param in linear.parameters().values())
        self.base = linear if is_frozen else linear.freeze()
        self._draw(linear.weight)

    @property
    def weight(self) -> Tensor:
        """The weight with the adapter merged in, for code that reads it directly."""
        return self._merged(self.base.weight)

    @property
    def bias(self) -> Tensor | None:
        """The base layer's bias."""
        return self.base.bias

    def forward(self, input: Tensor) -> Tensor:
        return self._corrected(input, self.base(input))


@returns_new_value("model = nn.add_lora(model, ...)")
def add_lora(
    model: M, *patterns: str, rank: int = 8, alpha: float | None = None, dropout: float = 0.0
) -> M:
    """Wrap the matching Linear layers, or all of them, in `LoRA`, and freeze everything else.

    A pattern that matches no Linear layer may name `q_proj`, `k_proj`, `v_proj` or, for all three,
    `in_proj` below a `MultiheadAttention`, or any matrix of a model from `from_torch`.

    Layers that share a weight share one adapter, if any of them matches. The mode is kept: dropout
    stays on in training, but running statistics are fixed. If the model already has adapters,
    nothing more is frozen, so that `lora_state` keeps anything that was trained along with them.
    """
    _require_module("add_lora", model)
    matrices = {pattern: _named_matrices(model, pattern) for pattern in map(str, patterns)}
    others = [pattern for pattern in patterns if not matrices[str(pattern)]]
    chosen, projections = _chosen(model, others) if others or not patterns else (set(), set())
    if not _layers(model, Adapter):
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
        raise _adapted_already(again[0])
    model = _with_adapted_attention(_with_layers(model, adapted), projections, rank, alpha, dropout)
    return _with_adapted_matrices(model, set().union(*matrices.values()), rank, alpha, dropout)


@returns_new_value("model = nn.merge_lora(model)")
def merge_lora(model: M, *, untie: bool = False) -> M:
    """Merge each adapter into its weight, and put each Linear layer back at its original path.

    Frozen parameters stay frozen until `unfreeze`. It is an error if a weight is tied to a layer
    without the adapter, such as an embedding; with `untie`, the adapted layer gets its own weight.
    """
    _require_adapters("merge_lora", model)
    sharing: dict[tuple[object, ...], list[_AdaptedWeight]] = collections.defaultdict(list)
    for use in _adapted_weights(model):
        updates = [a and (id(a.lora_A), id(a.lora_B), a.alpha) for _, a in use.blocks]
        sharing[id(use.weight), *updates].append(use)
    everything = dict(members(model))
    merged: dict[str, Tensor] = {}
    for uses in sharing.values():
        first, own = uses[0], [use.path for use in uses]
        weight = first.weight
        if others := [p for p, x in everything.items() if x is weight and p not in own]:
            if not untie:
                raise ArgumentError(
                    f"merge_lora: the weight of {first.layer} is tied to {others[0]}, which "
                    "doesn't have its adapter. Pass untie=True to give the layer a weight of its "
                    "own."
                )
            weight = weight._renamed()
        rows = [block if a is None else a._merged(block) for block, a in first.blocks]
        merged |= dict.fromkeys(own, weight._with_values(concat(rows, axis=-2)))
    model = tree.map_leaves(model, merged.get)
    model = _with_layers(model, {path: x.base for path, x in _layers(model, LoRA).items()})
    for path, part in _layers(model, MergingModule).items():
        if part._adapters():
            model = _with_matrix_adapters(model, path, {})
    return _with_projection_adapters(model, {p: {} for p in _layers(model, MultiheadAttention)})


def lora_state(model: Module) -> dict[str, Any]:
    """The adapters and everything else that isn't frozen, by path.

    Save it with `singe.save`. To load it into a model with the same adapters: `model =
    model.replace(singe.load(path, like=nn.lora_state(model)))`.
    """
    _require_adapters("lora_state", model)
    state: dict[str, Any] = {}
    for path, part in model.modules().items():
        if isinstance(part, Adapter):
            names = "lora_A", "lora_B", "alpha"
            state |= {tree.child_path(path, name): getattr(part, name) for name in names}
        for child_path, x in children(part, path):
            is_trained = isinstance(x, Param) and not x.frozen
            if is_trained or (isinstance(x, State) and not part._mode.frozen):
                state[child_path] = x
    return state


def _chosen(model: Module, patterns: Sequence[str]) -> tuple[set[str], set[tuple[str, str]]]:
    """The Linear layers' paths that match, and each attention layer's with a projection's name."""
    everything, linears = dict(members(model)), _layers(model, Linear).keys()
    if not patterns and not linears:
        raise ArgumentError(f"add_lora: this {type(model).__name__} holds no Linear layer.")
    chosen = set() if patterns else set(linears)
    projections: set[tuple[str, str]] = set()
    for pattern in patterns:
        named = _named_projections(model, pattern) if isinstance(pattern, str) else set()
        # Adapter files depend on which layers a pattern chose, so Linear layers take precedence.
        if named and not any(matches(pattern, path) for path in linears):
            projections |= named
            continue
        paths = matching("add_lora", [pattern], [*everything, *_projection_paths(model)])
        if not paths & linears:
            found = [
                f": {path or 'the model'} is of type {type(x).__name__}"
                for path, x in everything.items()
                if path in paths
            ]
            hint = " Of a MultiheadAttention, name out_proj, q_proj, k_proj, v_proj or in_proj."
            raise ArgumentError(
                f"add_lora: {pattern!r} matches no Linear layer{''.join(found[:1])}."
                + (hint if _layers(model, MultiheadAttention) else "")
            )
        chosen |= paths & linears
    return chosen, projections


def _projection_paths(model: Module) -> dict[str, tuple[str, str]]:
    """Each path that stands for projections, with its attention layer's path and its name."""
    return {
        tree.child_path(path, name + suffix): (path, name)
        for path in _layers(model, MultiheadAttention)
        for name in _PROJECTION_NAMES
        for suffix in ("", "_weight")
    }


def _named_projections(model: Module, pattern: str) -> set[tuple[str, str]]:
    """A wildcard alone, as in `*weight`, names none."""
    return {
        (layer, projection)
        for path, (layer, name) in _projection_paths(model).items()
        if name in pattern and matches(pattern, path)
        for projection in _PROJECTION_NAMES[name]
    }


def _with_adapted_attention(
    model: M, chosen: set[tuple[str, str]], rank: int, alpha: float | None, dropout: float
) -> M:
    layers = _layers(model, MultiheadAttention)

    def rows(path: str, name: str) -> tuple[int, str]:
        """Identifies a projection's weight, which may be a third of a parameter."""
        packed = layers[path].in_proj_weight
        return (id(layers[path]._weight_of(name)), "") if packed is None else (id(packed), name)

    wanted = {rows(*projection) for projection in chosen}
    first_of: dict[tuple[int, str], Adapter] = {}
    adapters = {path: layer._adapters() for path, layer in layers.items()}
    for path, layer in layers.items():
        for name in (name for name in PROJECTIONS if rows(path, name) in wanted):
            if name in adapters[path]:
                raise _adapted_already(tree.child_path(path, name))
            if type(layer).forward is not MultiheadAttention.forward or hasattr(layer, name):
                raise ArgumentTypeError(
                    f"add_lora: {type(layer).__name__} has a forward or a {name} of its own, which "
                    "might bypass the adapter."
                )
            new = Adapter(layer._weight_of(name), rank, alpha, dropout)
            new = new if layer._mode.wanted else new.valid()
            adapters[path][name] = first_of.setdefault(rows(path, name), new)
    return _with_projection_adapters(model, adapters)


def _with_projection_adapters(model: M, adapters: Mapping[str, Mapping[str, Adapter]]) -> M:
    """Give each attention layer exactly these adapters."""

    def change(path: str, layer: Any) -> Any:
        if path not in adapters:
            return layer
        mode, held = layer._split()
        kept = {name: x for name, x in held.items() if name not in layer._adapters()}
        return layer._join(mode, kept | dict(sorted(adapters[path].items())))

    return tree.map_leaves(model, change, stop=MultiheadAttention)


def _matrices(model: Module) -> dict[str, Param]:
    return {
        place: x
        for path, part in _layers(model, MergingModule).items()
        for place, x in children(part, path)
        if isinstance(x, Param) and x.ndim == 2
    }


def _named_matrices(model: Module, pattern: str) -> set[str]:
    if any(matches(pattern, path) for path in _layers(model, Linear)):
        return set()
    return {path for path in _matrices(model) if matches(pattern, path)}


def _with_adapted_matrices(
    model: M, chosen: set[str], rank: int, alpha: float | None, dropout: float
) -> M:
    if chosen and dropout:
        raise ArgumentError(
            f"add_lora: the adapter of {min(chosen)} is merged before each use, since that is no "
            "Linear layer's weight. So it takes no dropout."
        )
    matrices = _matrices(model)
    wanted, first_of = {id(matrices[path]) for path in chosen}, dict[int, Adapter]()
    for place, weight in matrices.items():
        if id(weight) in wanted:
            path, _, name = place.rpartition(".")
            owner = _layers(model, MergingModule)[path]
            if name in owner._adapters() or name + SUFFIX in owner._split()[1]:
                raise _adapted_already(place)
            new = Adapter(weight, rank, alpha, dropout)
            new = first_of.setdefault(id(weight), new if owner._mode.wanted else new.valid())
            model = _with_matrix_adapters(model, path, owner._adapters() | {name: new})
    return model


def _with_matrix_adapters(model: M, path: str, adapters: dict[str, Adapter]) -> M:
    owner: Any = _layers(model, MergingModule)[path]._with_adapters(adapters)
    return model.replace({path: owner}) if path else owner


def _adapted_already(path: str) -> ArgumentError:
    return ArgumentError(
        f"add_lora: {path or 'the layer'} has an adapter already. Choose other layers, or call "
        "nn.merge_lora first."
    )


class _AdaptedWeight(NamedTuple):
    layer: str
    path: str
    weight: Param
    blocks: list[tuple[Tensor, Adapter | None]]
    """The weight's rows, in runs that each have an adapter or none."""


def _adapted_weights(model: Module) -> Iterator[_AdaptedWeight]:
    for path, part in model.modules().items():
        blocks: dict[str, list[tuple[Tensor, Adapter | None]]] = {}
        if isinstance(part, LoRA):
            blocks = {"base.weight": [(part.base.weight, part)]}
        elif isinstance(part, MultiheadAttention) and (held := part._adapters()):
            each = {name: (part._weight_of(name), held.get(name)) for name in PROJECTIONS}
            if part.in_proj_weight is None:
                blocks = {f"{name}_weight": [each[name]] for name in held}
            else:
                blocks = {"in_proj_weight": list(each.values())}
        elif isinstance(part, MergingModule):
            blocks = {name: [(getattr(part, name), x)] for name, x in part._adapters().items()}
        for name, rows in blocks.items():
            yield _AdaptedWeight(path, tree.child_path(path, name), attrgetter(name)(part), rows)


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


def _require_adapters(name: str, model: Module) -> None:
    _require_module(name, model)
    if not _layers(model, Adapter):
        raise ArgumentError(
            f"{name}: this {type(model).__name__} has no adapters. nn.add_lora adds them."
        )


def _require_module(name: str, model: object) -> None:
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"{name}: expected a module, got {type(model).__name__}.")
