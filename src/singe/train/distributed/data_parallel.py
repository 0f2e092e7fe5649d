"""Runs the step on each shard of a batch, and makes one update from the summed gradients."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from singe.backends import devices
from singe.core import callsite
from singe.core.errors import ShapeError
from singe.data.loader.epoch import ProcessShards
from singe.graph import tracing
from singe.module import Module
from singe.tensor.base import Tensor, adopt
from singe.tensor.ops import creation
from singe.tensor.random import stream
from singe.train.distributed import collectives, sharding
from singe.train.distributed.reports import Report, Reports
from singe.train.distributed.stopping import Stopping
from singe.train.output import Output
from singe.train.step import divergence, flat_gradients
from singe.train.step.accumulator import Accumulator
from singe.train.step.batches import Batches
from singe.train.step.programs import Items, Programs, WhileCompiling
from singe.train.step.updater import Updater

if TYPE_CHECKING:
    from singe.train.plan import Plan

T = TypeVar("T")
Shards = Sequence[Any]
"""A shard for each device of this process, or None where the shard is empty."""

_LOST: Shards = ()
_BATCH_BITS = 40
"""A shard's random seed has the batch number in this many low bits, and the shard index above."""
_OTHER_BATCH = (
    "gives each process another batch, of which each takes only its shard, so an epoch may miss "
    "items. Use a data.DataLoader, or seed this one alike everywhere and give it no "
    "DistributedSampler."
)
_OTHER_DATASET = (
    "has other items, or another order of them, in each process. An epoch may then miss items, "
    "and one process may train on what another validates with. Seed whatever shuffles or splits "
    "the dataset, and give every process all of it."
)


class _Device(NamedTuple):
    name: str
    part: int
    programs: Programs
    thread: ThreadPoolExecutor | None
    """None for the first device, which runs on the training thread."""


class _Result(NamedTuple):
    report: Report
    flat: Tensor | None
    """The vector from `flat_gradients.flatten`. None in validation."""
    output: Output


class DataParallelPrograms:
    """Like `Programs`, but takes `Shards` for a batch. All processes make the same calls.

    The model and the optimizer live on each process's first device, and the other devices get a
    copy of the model for each batch. Shards are summed in index order, whichever finishes first.
    """

    def __init__(self, plan: Plan, stopping: Stopping, while_compiling: WhileCompiling) -> None:
        self._stopping = stopping
        self._group = group = stopping.group
        self._split = ProcessShards(group.rank, group.size, len(plan.placements))
        self._reports = Reports(stopping)
        self._devices: list[_Device] = []
        for placement, part in zip(plan.placements, self._split.parts, strict=True):
            thread = ThreadPoolExecutor(1, "singe-device") if self._devices else None
            # The display belongs to the training thread.
            compiling = contextlib.nullcontext if thread else while_compiling
            programs = Programs(
                plan.steps, plan.metrics, placement, compiling, plan.free_axes, plan.rounding()
            )
            self._devices.append(_Device(placement.device, part, programs, thread))
        self._home, self._first = self._devices[0].name, self._devices[0].programs
        self.snapshot, self.apply_accumulated = self._first.snapshot, self._first.apply_accumulated
        self._is_output_read = plan.callbacks.has_hooks
        self._compared: set[Batches] = set()
        self._members: int | None = None
        self._blank: Output | None = None
        """The output to report for an empty shard."""

    def load(self, batches: Batches, epoch: int, start: int = 0) -> Generator[Shards, None, None]:
        try:
            if (shards := batches.shards(epoch, start, self._split)) is not None:
                with contextlib.closing(shards):
                    if self._is_new(batches):
                        self._compare(batches, batches.sample(), _OTHER_DATASET)
                    yield from shards
                return
            with contextlib.closing(batches.epoch(epoch, start)) as whole:
                for batch in whole:
                    if self._is_new(batches):
                        self._compare(batches, batch, _OTHER_BATCH)
                    yield sharding.cut(batch, self._split)
        except Exception:
            if not self._stopping.interruption.signal:  # a signal may have killed the workers too
                raise
            yield _LOST  # the other processes are waiting for this one's report

    def update(
        self, shards: Shards, items: Items, model: Module, updater: Updater
    ) -> tuple[Any, ...]:
        total, reached, measured = self._learn(shards, items, model)
        return *self._first.update_by_sum(total, reached, model, updater), *measured

    def accumulate(
        self, shards: Shards, items: Items, model: Module, accumulator: Accumulator | None
    ) -> tuple[Any, ...]:
        total, reached, measured = self._learn(shards, items, model)
        return *self._first.accumulate_sum(total, reached, model, accumulator), *measured

    start_accumulating = accumulate

    def validate(self, shards: Shards, items: Items, model: Module) -> tuple[Any, ...]:
        results = self._on_each_device(_validate, shards, items, model)
        report = self._reports.combine([r.report for r in results], 0, shards is _LOST)
        return self._measured(report, results)

    def predict(self, shards: Shards, items: Items, model: Module) -> list[Any]:
        """The predictions of each of this process's shards that is not empty."""
        return self._on_each_device(_predict, shards, items, model)

    def close(self) -> None:
        for device in self._devices:
            if device.thread is not None:
                device.thread.shutdown(wait=not self._stopping.interruption.is_urgent)

    def _is_new(self, source: Batches) -> bool:
        return self._group.size > 1 and source not in self._compared

    def _compare(self, source: Batches, sample: Any, fault: str) -> None:
        """Warn if the processes' data differ: the shards would then not add up to one batch."""
        self._compared.add(source)
        first, *others = collectives.all_gather(self._group, sharding.fingerprint(sample))
        if not self._group.rank and any(other != first for other in others):
            callsite.warn(f"Learner: {source.role} {fault}")

    def _learn(
        self, shards: Shards, items: Items, model: Module
    ) -> tuple[Tensor, flat_gradients.Reached, tuple[Any, ...]]:
        if self._members is None:
            self._members = flat_gradients.FLAGS * len(flat_gradients.members(model))
        results = self._on_each_device(_compute_gradients, shards, items, model)
        report = self._reports.combine([r.report for r in results], self._members, shards is _LOST)
        terms = [
            flat_gradients.aligned(model, r.flat, r.report.reached, report.reached).to(self._home)
            for r in results
            if r.flat is not None
        ]
        total = (
            functools.reduce(operator.add, terms)
            if terms
            else flat_gradients.zeros(model, report.reached, self._home)
        )
        return self._group.all_reduce(total), report.reached, self._measured(report, results)

    def _on_each_device(
        self, work: Callable[..., T], shards: Shards, items: Items, model: Module
    ) -> list[T]:
        """Run `work` on each non-empty shard, and return the results in order."""
        seed, spans = stream.state().seed, self._split.spans(items or 0)
        here, elsewhere = [], []
        for device, shard, span in zip(self._devices, shards, spans, strict=False):
            if shard is None:
                continue
            copy = model if device.thread is None else model.to(device.name)
            count = None if items is None else span.stop - span.start
            job = functools.partial(_run, work, device, seed, shard, count, copy)
            if device.thread is None:
                here.append(job)
            else:
                elsewhere.append(device.thread.submit(job))
        try:
            return [job() for job in here] + [future.result() for future in elsewhere]
        except ShapeError as error:  # an unsharded batch might not have raised it
            error.add_note(
                f"Each batch is split into {self._split.processes * self._split.devices} shards, "
                "and the step sees one at a time. Those of an epoch's last batch may have one item."
            )
            raise

    def _measured(self, report: Report, results: list[_Result]) -> tuple[Any, ...]:
        """The metric layout, the metric vector and the output for the whole batch."""
        output = self._output(report, results) if self._is_output_read else None
        return report.layout, adopt(report.vector, "numpy"), output

    def _output(self, report: Report, results: list[_Result]) -> Output:
        """An output with the whole batch's loss and count, and this process's rows of the rest."""
        outputs = [result.output for result in results]
        if outputs and self._blank is None:
            self._blank = sharding.without_rows(outputs[0])
        if len(outputs) > 1:
            outputs = [sharding.joined(outputs, self._home)]
        own = outputs[0] if outputs else self._blank or Output(creation.zeros(()))
        loss, count = report.vector[:2].tolist()
        if isinstance(own.count, Tensor) or not divergence.is_valid(0, count):
            count = creation.tensor(count, getattr(own.count, "dtype", None), self._home)
        elif not isinstance(own.count, float) and count.is_integer():
            count = int(count)
        loss = creation.tensor(loss, own.loss.dtype, self._home)
        return dataclasses.replace(own, loss=loss, count=count)


def _run(work: Callable[..., T], device: _Device, seed: int, *arguments: Any) -> T:
    """Call `work` with the shard's own random stream, creating new tensors on `device`."""
    stream._thread.state = stream.RandomState(seed ^ (device.part << _BATCH_BITS), 0)
    outer, tracing.thread.home = tracing.thread.home, devices.backend_of(device.name)
    try:
        return work(device.programs, *arguments)
    finally:
        tracing.thread.home = outer


def _compute_gradients(programs: Programs, *arguments: Any) -> _Result:
    reached, flat, layout, vector, output = programs.compute_gradients(*arguments)
    return _Result(Report(reached, layout, vector._read()), flat, output)


def _validate(programs: Programs, *arguments: Any) -> _Result:
    layout, vector, output = programs.validate(*arguments)
    return _Result(Report(b"", layout, vector._read()), None, output)


def _predict(programs: Programs, *arguments: Any) -> Any:
    return programs.predict(*arguments)[0]


def programs_for(
    plan: Plan, stopping: Stopping, while_compiling: WhileCompiling
) -> Programs | DataParallelPrograms:
    """Choose the programs. With one device and one process, step and update compile together."""
    if stopping.group.size == len(plan.placements) == 1:
        placement, rounding = key = plan.placements[0], plan.rounding()
        new = Programs(
            plan.steps, plan.metrics, placement, while_compiling, plan.free_axes, rounding
        )
        return new if plan.programs is None else plan.programs.setdefault(key, new)
    return DataParallelPrograms(plan, stopping, while_compiling)
