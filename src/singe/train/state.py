"""What training changes from batch to batch."""

from __future__ import annotations

from typing import Any, Generic, cast

from singe.train.distributed.data_parallel import DataParallelPrograms
from singe.train.metrics.metric_sums import MetricSums
from singe.train.metrics.monitor import Entry, Monitor
from singe.train.output import Output
from singe.train.plan import Plan
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.step import divergence
from singe.train.step.programs import Items, Programs
from singe.train.step.updater import Updater


class TrainingState(Generic[M]):
    """A checkpoint in its mutable form. Steps donate its tensors, so it hands out snapshots."""

    def __init__(
        self,
        plan: Plan,
        monitor: Monitor,
        programs: Programs | DataParallelPrograms,
        start: Checkpoint[M],
    ) -> None:
        self._plan = plan
        self._monitor = monitor
        self._programs = programs
        self._batching, self._plateau = start.batching, start.plateau
        snapshot = programs.snapshot
        lr_scale = None if start.plateau is None else start.plateau.lr_scale
        min_lr = 0.0 if plan.plateau is None else plan.plateau.min_lr
        self._model = snapshot(start.model)
        self._updater = snapshot(Updater(start.optimizer, start.average, lr_scale, min_lr))
        self._accumulator = None if start.accumulator is None else snapshot(start.accumulator)
        self.step, self.history, self.batch = start.step, start.history, start.batch
        self.best = monitor.best(self.history) if self.history else None
        self.totals = MetricSums(plan.metrics, "train", start.sums, start.scores)
        self.logged = start.logged

    @property
    def epoch(self) -> int:
        """The number of the unfinished epoch."""
        return len(self.history) + 1

    @property
    def lr_scale(self) -> float:
        return 1.0 if self._plateau is None else self._plateau.lr_scale

    @property
    def model(self) -> M:
        return self._programs.snapshot(self._model)

    @property
    def validated(self) -> M:
        """The model or its average, as `valid()`."""
        if (average := self._updater.average) is None:
            return self._model.valid()
        return average.of(self._model, self._updater.optimizer.updates).valid()

    @property
    def place(self) -> str:
        return f"after step {self.step}, in epoch {self.epoch}"

    def learn(self, batch: Any, items: Items, done: int, updates: bool) -> Output:
        """Train on the epoch's batch number `done`, and make an update if `updates`."""
        programs = self._programs
        if self._plan.accumulate == 1:
            self._model, self._updater, layout, vector, output = programs.update(
                batch, items, self._model, self._updater
            )
        else:
            add = programs.start_accumulating if self._accumulator is None else programs.accumulate
            self._model, self._accumulator, layout, vector, output = add(
                batch, items, self._model, self._accumulator
            )
        loss, count = self.totals.add(layout, vector)
        if not divergence.is_valid(loss, count):
            where = f"at step {self.step + 1}, in epoch {self.epoch}, batch {done}"
            divergence.refuse("loss", loss, count, where)
        if updates and self._accumulator is not None:
            self._model, self._updater = programs.apply_accumulated(
                None, None, self._model, self._updater, self._accumulator
            )
            self._accumulator = None
        self.step, self.batch = self.step + updates, done
        return cast("Output", output)

    def end_epoch(self, entry: Entry) -> None:
        self.history.append(entry)
        if self._monitor.improves(entry, self.best):
            self.best = entry
        self.batch, self.totals, self.logged = 0, MetricSums(self._plan.metrics, "train"), {}
        if self._plan.plateau is not None and self._plateau is not None:
            self._plateau = self._plan.plateau._after(self._plateau, self._monitor, entry)
            self._updater = self._updater.with_lr_scale(self._plateau.lr_scale)

    def check_weights(self) -> None:
        divergence.check_weights(self._model, self._accumulator, self.place)

    def checkpoint(self) -> Checkpoint[M]:
        # Donation empties the updater, but not the objects that were taken from it.
        return Checkpoint(
            self.model,
            self._updater.optimizer,
            self._batching,
            self.step,
            len(self.history),
            self.history,
            self.batch,
            None if self._accumulator is None else self._programs.snapshot(self._accumulator),
            self.totals.sums,
            self.logged,
            self.totals.scores,
            average=self._updater.average,
            plateau=self._plateau,
            callbacks=self._plan.callbacks.states.take(self._plan.device),
        )
