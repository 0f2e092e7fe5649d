"""Passes over a loader that change nothing: validation and prediction."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from singe import record
from singe.core import tree
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from singe.data.batching import moved
from singe.module import Module
from singe.tensor.base import Tensor
from singe.tensor.random import stream
from singe.train.distributed import collectives, group, sharding
from singe.train.distributed.data_parallel import DataParallelPrograms
from singe.train.metrics.metric_sums import MetricSums
from singe.train.output import Output
from singe.train.run import nesting
from singe.train.step.batches import Batches
from singe.train.step.programs import Programs

_HOST = "numpy"


def validation(
    programs: Programs | DataParallelPrograms,
    model: Module,
    batches: Batches,
    seed: int,
    totals: MetricSums,
) -> Generator[tuple[int, float, float, Output], None, None]:
    """Yield each batch's number, loss, count and output."""
    with contextlib.closing(_numbered(programs, batches, seed)) as source:
        for done, batch in source:
            layout, vector, output = programs.validate(batch, batches.items(done), model)
            yield done, *totals.add(layout, vector), output


def predictions(
    programs: Programs | DataParallelPrograms,
    model: Module,
    batches: Batches,
    seed: int,
    device: str,
    advance: Callable[[int], None],
) -> Any:
    """The predictions of every batch and shard, joined in order on `device`."""
    if batches.is_weighted:
        raise ArgumentError(
            "Learner.predict: the loader has weights, so it repeats some items and misses others. "
            "Give it a loader without them."
        )
    order, own = batches.order_by_length(1), []
    with contextlib.closing(_numbered(programs, batches, seed)) as source:
        for done, batch in source:
            shards = programs.predict(batch, batches.items(done), model)
            if any(shard is None for shard in shards):
                raise ArgumentTypeError(
                    "Learner.predict: the step gave no predictions. Return "
                    "train.Output(loss, predictions) from the validation step."
                )
            own.append(moved(list(shards), _HOST))
            if own[0] and own[-1]:  # so that a mismatch doesn't wait for the last batch
                sharding.joined([own[0][0], own[-1][0]], _HOST, _refuse)
            advance(done)
    by_batch = zip(*_of_every_rank(group.current(), own), strict=True)
    shards = [shard for ranks in by_batch for rank in ranks for shard in rank]
    whole = sharding.joined(shards, _HOST, _refuse)
    return moved(whole if order is None else _reordered(whole, np.argsort(order), ""), device)


def seed_batch(key: int, batch: int) -> None:
    """Give the batch its own random stream, skipping `set_state`'s checks for speed."""
    stream._thread.state = stream.RandomState(key ^ batch, 0)


def _numbered(
    programs: Programs | DataParallelPrograms, batches: Batches, seed: int
) -> Generator[tuple[int, Any], None, None]:
    """The order and the random draws are the same in every pass."""
    key = stream.derived("valid", seed).seed
    with contextlib.closing(programs.load(batches, 1)) as source:
        for done, batch in enumerate(source, 1):
            seed_batch(key, done)
            yield done, batch


def _of_every_rank(processes: group.ProcessGroup, value: Any) -> list[Any]:
    if processes.size == 1:
        return [value]
    payloads = collectives.all_gather_bytes(processes, record.dumps(nesting.pack(value, _HOST)))
    return [nesting.unpack(list(record.loads(x).values()), _HOST) for x in payloads]


def _reordered(value: Any, rows: Array, path: str) -> Any:
    """Joined predictions with their rows in this order."""
    if value is None:
        return None
    is_column = sharding.is_column(value)
    if not is_column and (parts := tree.split(value)):
        form, pairs = parts[0], zip(parts[0].keys, parts[1], strict=True)
        return form.join([_reordered(x, rows, tree.child_path(path, key)) for key, x in pairs])
    if len(value) != len(rows):
        raise ShapeError(
            f"{_named(path)} has {len(value)} rows for {len(rows)} items, so it cannot be put back "
            "in the dataset's order. Give a row for each item, or use a loader without lengths."
        )
    return type(value)(value[row] for row in rows) if is_column else value[rows]


def _named(path: str) -> str:
    return f"Learner.predict: {tree.child_path('predictions', path).rstrip('.')}"


def _refuse(path: str, values: Sequence[Any]) -> Any:
    """For parts that have no rows to join. None, at the same place in every batch, stays None."""
    if all(x is None for x in values):
        return None
    where = _named(path)
    if not all(isinstance(x, Tensor | np.ndarray) for x in values):
        kinds = " and ".join(dict.fromkeys(type(x).__name__ for x in values))
        raise ArgumentTypeError(
            f"{where} cannot be joined from values of type {kinds}. Every batch must give the "
            "same nesting of tensors, or of lists with an entry for each item."
        )
    if not all(x.ndim for x in values):
        raise ShapeError(f"{where} is one number for a batch. It needs a row for each item.")
    rows = " and ".join(map(str, list(dict.fromkeys(x.shape[1:] for x in values))[:2]))
    raise ShapeError(
        f"{where} has rows of shape {rows}, so the batches cannot be joined. In the step, pad the "
        "predictions to one shape, or flatten the axes that change into the first."
    )
