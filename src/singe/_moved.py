"""Keeps the private names working that a release wrote into pickles and run folders."""

from __future__ import annotations

import importlib
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

MOVED = {
    "data.digits": "data.sources.digits",
    "data.hugging_face": "data.sources.hugging_face.parquet",
    "data.idx": "data.sources.idx",
    "data.image_folder": "data.sources.images.folder",
    "data.loader": "data.loader.data_loader",
    "data.mnist": "data.sources.mnist",
    "data.tables.csv_file": "data.sources.tables.csv_file",
    "data.tables.json_lines": "data.sources.tables.json_lines",
    "export.exporting": "export.onnx.exporting",
    "nn.activation_layers": "nn.activations.layers",
    "nn.activations": "nn.activations.functions",
    "nn.adaptive_pooling": "nn.pooling.adaptive",
    "nn.attention": "nn.attention.dot_product",
    "nn.attention_cache": "nn.attention.cache",
    "nn.attention_layer": "nn.attention.multihead",
    "nn.class_losses": "nn.losses.classification",
    "nn.convolution": "nn.convolution.standard",
    "nn.losses": "nn.losses.elementwise",
    "nn.normalization": "nn.norms.per_item",
    "nn.pooling": "nn.pooling.sliding",
    "nn.positions": "nn.attention.positions",
    "nn.recurrent": "nn.recurrent.layers",
    "nn.recurrent_cells": "nn.recurrent.cells",
    "nn.resampling": "nn.resampling.interpolation",
    "nn.running_norms": "nn.norms.running",
    "nn.transformer": "nn.attention.transformer",
    "nn.transposed_convolution": "nn.convolution.transposed",
    "tensor.arithmetic": "tensor.ops.arithmetic",
    "tensor.autodiff": "tensor.autodiff.engine",
    "tensor.conversion": "tensor.ops.conversion",
    "tensor.creation": "tensor.ops.creation",
    "tensor.cumulative": "tensor.ops.cumulative",
    "tensor.custom": "tensor.autodiff.custom",
    "tensor.distributions": "tensor.random.sampling",
    "tensor.einsum": "tensor.ops.einsum",
    "tensor.functions": "tensor.ops.functions",
    "tensor.gradients": "tensor.autodiff.gradients",
    "tensor.grids": "tensor.ops.grids",
    "tensor.jit.function": "transforms.jit.function",
    "tensor.linalg": "tensor.ops.linalg",
    "tensor.logic": "tensor.ops.logic",
    "tensor.manipulation": "tensor.ops.manipulation",
    "tensor.movement": "tensor.ops.movement",
    "tensor.padding": "tensor.ops.padding",
    "tensor.pieces": "tensor.ops.stacking",
    "tensor.reduction": "tensor.ops.reduction",
    "tensor.rounding": "tensor.ops.rounding",
    "tensor.selection": "tensor.ops.selection",
    "tensor.sets": "tensor.ops.sets",
    "tensor.sorting": "tensor.ops.sorting",
    "tensor.statistics": "tensor.ops.statistics",
    "tensor.stream": "tensor.random.stream",
    "tensor.typeinfo": "tensor.ops.typeinfo",
    "train.system": "train.metrics.gauges",
    "train.tensorboard": "train.run.tensorboard",
}

_STORED_NAMES = {"singe.models.gpt2.CausalAttention": "Attention"}


def stored_name(cls: type) -> str:
    """The name that a run's folder knows a class by, which a rename must not change."""
    return _STORED_NAMES.get(f"{cls.__module__}.{cls.__name__}", cls.__name__)


def forwarding(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of an old module, or of a package that has taken its name."""

    def find(name: str) -> Any:
        if not name.startswith("__") and (new := MOVED.get(module.removeprefix("singe."))):
            moved = importlib.import_module(f"singe.{new}")
            if name in vars(moved) and not isinstance(vars(moved)[name], ModuleType):
                return vars(moved)[name]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _Importer:
    """Comes last among Python's finders, so it is asked only for modules that don't exist."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if not any(f"singe.{old}.".startswith(f"{name}.") for old in MOVED):
            return None
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader, is_package=True)

    def create_module(self, _spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarding(module.__name__)


sys.meta_path.append(_Importer())
