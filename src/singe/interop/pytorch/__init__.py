"""PyTorch modules in and out. Importing this package does not import PyTorch."""

from __future__ import annotations

from typing import Any

from singe.core import extras
from singe.module import Module


def from_torch(module: Any) -> Module:
    """A singe module that computes what a PyTorch module does, with a copy of its weights.

    It has the same paths, ties, frozen parameters, mode, arguments and results, and takes inputs of
    any shape. The module's own `forward` runs, and singe computes each of its ops.
    """
    extras.require("torch", package="torch", extra="torch", needed_for="from_torch")
    from singe.interop.pytorch.importing import imported

    return imported(module)


def to_torch(model: Module) -> Any:
    """A copy of the PyTorch module that `from_torch` was given, with this model's tensors and mode.

    LoRA adapters are merged in. Any other change of structure is an error.
    """
    extras.require("torch", package="torch", extra="torch", needed_for="to_torch")
    from singe.interop.pytorch.restoring import restored

    return restored(model)
