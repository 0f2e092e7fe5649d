"""How the configs and weights that others publish map onto the models here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from singe import nn
from singe.core.backend import Array
from singe.core.errors import ArgumentError
from singe.models.resnet import ResNet, resnet18, resnet50

Settings = dict[str, Any]
Weights = dict[str, Array]


class Architecture(NamedTuple):
    build: Callable[[Settings], nn.Module]
    """The model that a `config.json` describes."""
    adapt: Callable[[Any, Weights, str], nn.Module]
    """Gives the weights the model's paths and layouts, in place. Returns the model to fill."""


def architecture_of(settings: Settings) -> Architecture:
    # timm writes the first key, and transformers the second.
    name = settings.get("architecture") or settings.get("model_type")
    if not isinstance(name, str) or name not in _KNOWN:
        classes = settings.get("architectures")
        found = f"the architecture {name!r} is unknown" if name else "no model_type is given"
        raise ArgumentError(
            f"{found}{f' (its classes: {classes})' if classes else ''}. Those known are "
            f"{', '.join(_KNOWN)}."
        )
    # Code that comes with a model may compute anything, whatever its type is said to be.
    _require(settings, auto_map=None, quantization_config=None)
    return _KNOWN[name]


def _require(settings: Settings, **implemented: object) -> None:
    """Refuse settings that would change the maths. One that is left out or empty is as usual."""
    for key, usual in implemented.items():
        if settings.get(key) and settings[key] != usual:
            only = "" if usual is None else f", only {usual!r}"
            raise ArgumentError(f"{key}={settings[key]!r} is not supported{only}.")


def _timm(make: Callable[[int], ResNet]) -> Architecture:
    def build(settings: Settings) -> ResNet:
        _require(settings, model_args=None, global_pool="avg")
        if settings.get("global_pool") == "":
            raise ArgumentError("global_pool='' is not supported, only 'avg'.")
        classes = settings.get("num_classes", 1000)
        return make(1).replace({"fc": nn.Identity()}) if classes == 0 else make(classes)

    return Architecture(build, _adapt_resnet)


def _adapt_resnet(model: ResNet, weights: Weights, _: str) -> ResNet:
    for path in model.tensors():
        if path.endswith(".num_batches_tracked"):  # older files have no such counters
            weights.setdefault(path, np.zeros((), np.int64))
    return model


_KNOWN = {
    "resnet18": _timm(resnet18),
    "resnet50": _timm(resnet50),
}
