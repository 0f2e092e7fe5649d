"""The parts that only some checkpoints have, as a file holds them."""

from __future__ import annotations

from typing import Any

from singe.core import dtypes
from singe.core.backend import Array
from singe.module import Module
from singe.tensor.base import adopt
from singe.train.metrics.ranking import Scores
from singe.train.plateau import PlateauState
from singe.train.run.checkpoint import Checkpoint
from singe.train.step.average import Average

NAMES = ("average", "plateau", "callbacks", "scores")
"""Each is a field of `Checkpoint`, a key of the file's metadata, and the start of its paths."""


def stored(checkpoint: Checkpoint[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and the metadata."""
    parts: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    if (average := checkpoint.average) is not None:
        parts["average"], metadata["average"] = average, {"decay": average.decay}
    if checkpoint.plateau is not None:
        metadata["plateau"] = checkpoint.plateau._asdict()
    scores = {name: rows.arrays() for name, rows in checkpoint.scores.items()}
    for part, lists in (("callbacks", checkpoint.callbacks), ("scores", scores)):
        if lists:
            parts[part] = list(lists.values())
            metadata[part] = {name: len(arrays) for name, arrays in lists.items()}
    return parts, metadata


def restored(arrays: dict[str, Array], metadata: dict[str, Any], model: Module) -> dict[str, Any]:
    """The fields of a `Checkpoint`. They are the file's, even if a new run's settings differ."""

    def lists(part: str) -> dict[str, list[Array]]:
        counts = enumerate(metadata.get(part, {}).items())
        return {
            name: [arrays[f"{part}.{n}.{i}"] for i in range(size)] for n, (name, size) in counts
        }

    scores = {name: Scores.from_arrays(*vectors) for name, vectors in lists("scores").items()}
    found: dict[str, Any] = {"callbacks": lists("callbacks"), "scores": scores}
    if "plateau" in metadata:
        found["plateau"] = PlateauState(**metadata["plateau"])
    if "average" in metadata:
        values, reached = {}, {}
        for path, x in model.tensors().items():
            if (array := arrays.get(f"average.values.{path}")) is not None:
                values[path] = adopt(array, x.device).astype(dtypes.widened(x.dtype))
            if (array := arrays.get(f"average.reached.{path}")) is not None:
                reached[path] = adopt(array, x.device)
        found["average"] = Average(metadata["average"]["decay"], values, reached)
    return found
