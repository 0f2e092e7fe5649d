"""A checkpoint as a record. It is one file, so a model and its optimizer never disagree."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from singe import record
from singe._version import __version__
from singe.core.errors import ArgumentError, FormatError
from singe.optim import Optimizer
from singe.tensor.base import adopt
from singe.train.metrics.monitor import History
from singe.train.run import history as histories
from singe.train.run import optional_parts
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.step.accumulator import Accumulator

VERSION = 3
"""A checkpoint has the lowest format that holds it: 3 if it has optional parts, or else 2 if
it refers to the history log, or else 1.
"""
_VERSION_KEY, _REFERENCE_KEY = "singe_checkpoint_format", "earlier_history"
_ENTRY = re.compile(r"optimizer\.state\.(.+)\.id")
# Skipped when loading into the model and optimizer: the learner has its own rule, and the
# other parts are read directly from the arrays.
_READ_APART = dict.fromkeys(
    [r"^optimizer\.rule$", rf"^(window|sums|logged|{'|'.join(optional_parts.NAMES)})\."]
)


def dumps(checkpoint: Checkpoint[Any]) -> bytes:
    """Serialize a checkpoint without its history, which may not fit."""
    parts, metadata = parts_and_metadata(checkpoint, None)
    return record.dumps(parts, metadata=metadata | {"history": []})


def with_whole_history(contents: record.Record, history: History) -> bytes | None:
    """The file without its reference to the history log, or None if it stays as it is."""
    metadata = contents.metadata
    if (earlier := metadata.pop(_REFERENCE_KEY, None)) is None:
        return None
    metadata["history"] = history[: earlier["epochs"]] + metadata["history"]
    metadata[_VERSION_KEY] = _format_of(metadata)
    try:
        return record.dumps(contents, metadata=metadata)
    except ArgumentError:  # millions of values do not fit a file's header, so they stay in the log
        return None


def _format_of(metadata: dict[str, Any]) -> int:
    return 3 if metadata.keys() & optional_parts.NAMES else 2 if _REFERENCE_KEY in metadata else 1


def parts_and_metadata(
    checkpoint: Checkpoint[Any], earlier: histories.Reference | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    accumulator = checkpoint.accumulator
    parts: dict[str, Any] = {
        "model": checkpoint.model,
        "optimizer": checkpoint.optimizer,
        "window": {} if accumulator is None else accumulator,
        "sums": list(checkpoint.sums.values()),
        "logged": list(checkpoint.logged.values()),
    }
    metadata: dict[str, Any] = {
        "step": checkpoint.step,
        "batch": checkpoint.batch,
        "batching": checkpoint.batching,
        "history": checkpoint.entries[earlier["epochs"] if earlier else 0 : checkpoint.epoch],
        "window": None if accumulator is None else list(accumulator.sums),
        "sums": list(checkpoint.sums),
        "logged": list(checkpoint.logged),
    }
    if earlier is not None:
        metadata[_REFERENCE_KEY] = earlier
    more_parts, more_metadata = optional_parts.stored(checkpoint)
    metadata |= more_metadata
    return parts | more_parts, {_VERSION_KEY: _format_of(metadata), **metadata}


def _of_refrozen_parameters(contents: record.Record, optimizer: Optimizer) -> dict[str, None]:
    """A `rename` map that drops the optimizer state of parameters frozen or unfrozen since."""
    matches = map(_ENTRY.fullmatch, contents._contents.ids)
    changed = {match[1] for match in matches if match} ^ optimizer.state.keys()
    paths = "|".join(map(re.escape, changed))
    return {rf"^optimizer\.state\.({paths})\.(id$|step$|state\b)": None} if changed else {}


def restored(
    contents: record.Record, like: Checkpoint[M], history: History | None = None
) -> Checkpoint[M]:
    """Rebuild a checkpoint from its file, on the devices of `like` and with its rule.

    Unless `history` is given, it is read from the file and the history log.
    """
    # Defaults for older checkpoints, which were written only at the end of an epoch.
    absent = {_VERSION_KEY: 1, "batch": 0, "batching": {}, "window": None, "sums": [], "logged": []}
    metadata: dict[str, Any] = absent | contents.metadata
    arrays = contents._contents.arrays
    if not metadata.keys() >= {"step", "history"}:
        raise FormatError(
            f"{contents._source} is not a checkpoint. To start from its weights, give the learner "
            "singe.load(path, like=model)."
        )
    if metadata[_VERSION_KEY] > VERSION:
        raise FormatError(
            f"{contents._source} has checkpoint format {metadata[_VERSION_KEY]}, and singe "
            f"{__version__} reads up to {VERSION}. Upgrade singe."
        )
    parts: dict[str, Any] = {"model": like.model, "optimizer": like.optimizer}
    refrozen = _of_refrozen_parameters(contents, like.optimizer)
    parts = record.from_record(contents, like=parts, rename=_READ_APART | refrozen)
    if refrozen:
        parts["optimizer"] = parts["optimizer"].sync(parts["model"])
    accumulator = None
    if (paths := metadata["window"]) is not None:
        params, device = like.model.parameters(), like.optimizer.updates.device
        sums = {p: adopt(arrays[f"window.sums.{p}"], params[p].device) for p in paths}
        sparse = [p for p in paths if f"window.uses.{p}" in arrays]
        uses = {p: adopt(arrays[f"window.uses.{p}"], params[p].device) for p in sparse}
        accumulator = Accumulator(sums, adopt(arrays["window.count"], device), uses)
    totals: dict[str, Any] = {
        name: {layout: arrays[f"{name}.{number}"] for number, layout in enumerate(metadata[name])}
        for name in ("sums", "logged")
    }
    if history is None:
        history = metadata["history"]
        if earlier := metadata.get(_REFERENCE_KEY):
            history = histories.completed(history, earlier, Path(contents._source))
    place = {name: metadata[name] for name in ("batching", "step", "batch")}
    parts |= optional_parts.restored(arrays, metadata, like.model)
    return Checkpoint(
        **parts, **place, **totals, epoch=len(history), entries=history, accumulator=accumulator
    )
