"""Checks that a model computes what its saved files will, by comparing it with their outline."""

from typing import Any

from singe import nn
from singe.core.errors import ArgumentError
from singe.module.traversal import children
from singe.tensor.base import Tensor

_HARMLESS = {"_provenance", "config", "labels", "momentum", "padding_idx"}
"""Attributes that are saved as they are, or that act only in training."""
_DERIVED = {"in_features", "out_features", "num_embeddings", "embedding_dim"}
"""These repeat a weight's shape, and are stale if only the weight was replaced."""


def require_same(model: Any, outline: Any, architecture: str, path: str = "") -> None:
    """Raise for the first path at which they differ."""
    if isinstance(outline, nn.Dropout) and isinstance(model, nn.Dropout | nn.Identity):
        return
    if isinstance(outline, nn.Module) and _acts_as(model, outline):
        ours, theirs = dict(children(model, path)), dict(children(outline, path))
        for place in ours | theirs:
            names = place.removeprefix(f"{path}." if path else "").split(".")
            if names[0] not in _HARMLESS | _DERIVED:
                require_same(ours.get(place), theirs.get(place), architecture, place)
    elif isinstance(outline, nn.Module) or not _is_same_leaf(model, outline):
        raise refusal(path, model, f"{architecture} has {_described(outline)}")


def refusal(path: str, found: Any, reason: str) -> ArgumentError:
    return ArgumentError(
        f"save_pretrained: {path or 'the model'} is {_described(found)}, where {reason}. "
        "singe.save stores a model of any structure."
    )


def _acts_as(model: Any, outline: nn.Module) -> bool:
    """A subclass does if it overrides nothing. A ResNet may be saved with or without a config."""
    return isinstance(model, nn.Module) and all(
        getattr(type(model), name, None) is getattr(type(outline), name, None)
        for name in ("forward", "features", "__call__")
    )


def _is_same_leaf(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return ours.shape == theirs.shape
    return not isinstance(ours, Tensor) and not isinstance(theirs, Tensor) and ours == theirs


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {value.shape}"
    if isinstance(value, nn.Module):
        return f"a module of type {type(value).__name__}"
    return "nothing" if value is None else repr(value)
