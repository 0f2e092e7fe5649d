"""The training loop: epochs, batches, and when to save and to stop."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar, cast

from singe.module import Module
from singe.tensor.random import stream
from singe.train.display import base
from singe.train.display.progress import Progress
from singe.train.distributed import collectives
from singe.train.distributed.data_parallel import DataParallelPrograms, programs_for
from singe.train.distributed.group import GroupError
from singe.train.distributed.joining import RemoteRun
from singe.train.distributed.reports import BatchAbandoned
from singe.train.distributed.stopping import Stopping
from singe.train.events import Event, Hooks
from singe.train.metrics.metric_sums import MetricSums
from singe.train.metrics.monitor import Entry, Monitor
from singe.train.output import Output
from singe.train.plan import Plan
from singe.train.run.checkpoints import Checkpoint, M
from singe.train.run.logs import Row
from singe.train.run.store import Run
from singe.train.step import divergence
from singe.train.step.batches import Batches
from singe.train.step.programs import Programs

T = TypeVar("T")

UPDATES_PER_ROW = 100


def validation(
    programs: Programs | DataParallelPrograms,
    model: Module,
    batches: Batches,
    seed: int,
    totals: MetricSums,
) -> Generator[tuple[int, float, float, Output], None, None]:
    """Yield each batch's number, loss, count and output. Order and draws never vary by epoch."""
    key = stream.derived("valid", seed).seed
    with contextlib.closing(programs.load(batches, 1)) as source:
        for done, batch in enumerate(source, 1):
            _seed_batch(key, done)
            layout, vector, output = programs.validate(batch, batches.items(done), model)
            yield done, *totals.add(layout, vector), output


class Loop(Generic[M]):
    """Runs the epochs. Between batches, its fields hold everything that a checkpoint needs."""

    def __init__(
        self,
        plan: Plan,
        monitor: Monitor,
        loaders: tuple[Batches, Batches | None],
        run: Run | RemoteRun[M],
        progress: Progress,
        stopping: Stopping,
        start: Checkpoint[M],
    ) -> None:
        self._plan = plan
        self._monitor = monitor
        self._train, self._valid = loaders
        self._run = run
        self._progress = progress
        self._programs = programs_for(plan, stopping, progress.compiling)
        self._stopping = stopping
        self.saved = start
        """The newest checkpoint. The writer thread may still be saving it."""

        snapshot = self._programs.snapshot
        self._model, self._optimizer = snapshot(start.model), snapshot(start.optimizer)
        self._accumulator = None if start.accumulator is None else snapshot(start.accumulator)
        self._step, self._history, self._batch = start.step, start.history, start.batch
        self._best = monitor.best(self._history) if self._history else None
        self._totals, self._logged = MetricSums(plan.metrics, "train", start.sums), start.logged
        progress.step = self._step
        progress.begin(self._epoch, "train", self._batch, self._totals)

    @property
    def model(self) -> M:
        """A snapshot of the current model, which later steps don't change."""
        return self._programs.snapshot(self._model)

    @property
    def _epoch(self) -> int:
        return len(self._history) + 1

    def train(self, report: Callable[[str], None]) -> str:
        """Train until the run ends, save it, and return the reason why it ended."""
        with contextlib.closing(self._programs), self._saving_on_error(GroupError):
            while (reason := self._reason_to_end()) is None:
                self._run_epoch()
                self._save()
        if reason == "interrupted":
            report(f"Interrupted after {self.saved.place}. Saving; Ctrl-C again leaves at once.")
        elif reason == "stopped":
            report(f"A callback stopped the run after {self.saved.place}.")
        elif reason == "stopped early" and self._best is not None:
            best = self._best["epoch"]
            report(f"Stopped early: {self._monitor.key} has not improved since epoch {best}.")
        return reason

    def _reason_to_end(self) -> str | None:
        if self._progress.gauge_error is not None:
            raise self._progress.gauge_error
        self._stopping.synchronize()
        if self._stopping.signal:
            return "interrupted"
        if len(self._history) >= self._plan.epochs:
            return "finished"
        if not self._batch and self._plan.is_out_of_patience(len(self._history), self._best):
            return "stopped early"
        return "stopped" if self._stopping.is_stopped else None

    def _run_epoch(self) -> None:
        """Run the rest of the epoch, unless a stop is requested first."""
        started, epoch, total = time.monotonic(), self._epoch, len(self._train)
        self._progress.begin(epoch, "train", self._batch, self._totals)
        if self._batch < total:
            with contextlib.suppress(BatchAbandoned):
                self._train_pass()
        if self._batch < total:
            return
        with self._saving_on_error():
            results = self._totals.results()
        readings, last_event = self._progress.readings(), None
        if self._valid is not None:
            self._check_weights()
            if (last_event := self._valid_pass(self._valid, results)) is None:
                return
            with self._saving_on_error():
                results = dict(last_event.metrics)

        # Different machines could round a metric differently, and disagree about stopping early.
        entry = collectives.broadcast(self._stopping.group, {"epoch": epoch, **results})
        self._save({**entry, "step": self._step, **readings}, entry)
        label, seconds = f"epoch {epoch}/{self._plan.epochs}", time.monotonic() - started
        line = f"{label}  {base.format_results(results)}  {seconds:.1f}s"
        self._progress.status.history = self._history
        self._run.log(line)
        self._progress.display.epoch_ended(line)
        if last_event is not None:
            _call(self._plan.callbacks.on_valid_epoch_end, last_event)

    def _train_pass(self) -> None:
        plan, epoch, total = self._plan, self._epoch, len(self._train)
        key, writer = stream.derived("train", plan.seed, epoch).seed, self._run.writer
        item_hooks, every = plan.callbacks.on_train_item, plan.checkpoint_every
        source = self._programs.load(self._train, epoch, self._batch)
        with contextlib.closing(self._guarded(source)) as it:
            for done, batch in enumerate(it, self._batch + 1):
                _seed_batch(key, done)
                updates = done % plan.accumulate == 0 or done == total
                output = self._learn(batch, done, updates)
                self._progress.advance(done)
                if updates and self._step % UPDATES_PER_ROW == 0:
                    self._log_recent_batches()
                if item_hooks:
                    _call(item_hooks, self._train_event(output))
                self._stopping.synchronize_batch()
                if writer.error is not None:
                    raise writer.error
                if done == total:
                    _call(plan.callbacks.on_train_epoch_end, self._train_event(output))
                elif self._must_pause():
                    return
                elif updates and every and self._step % every == 0:
                    self._save()
                del output  # free it before the next step allocates another

    def _must_pause(self) -> bool:
        stopping = self._stopping
        return bool(stopping.is_stopped or stopping.signal or self._progress.gauge_error)

    def _learn(self, batch: Any, done: int, updates: bool) -> Output:
        programs, items = self._programs, self._train.items(done)
        if self._plan.accumulate == 1:
            self._model, self._optimizer, layout, vector, output = programs.update(
                batch, items, self._model, self._optimizer
            )
        else:
            add = programs.start_accumulating if self._accumulator is None else programs.accumulate
            self._model, self._accumulator, layout, vector, output = add(
                batch, items, self._model, self._accumulator
            )
        loss, count = self._totals.add(layout, vector)
        if not divergence.is_valid(loss, count):
            where = f"at step {self._step + 1}, in epoch {self._epoch}, batch {done}"
            divergence.refuse("loss", loss, count, where)
        if updates and self._accumulator is not None:
            self._model, self._optimizer = programs.apply_accumulated(
                None, None, self._model, self._optimizer, self._accumulator
            )
            self._accumulator = None
        self._step, self._batch = self._step + updates, done
        self._progress.step = self._step
        return cast("Output", output)

    def _valid_pass(self, batches: Batches, results: dict[str, float]) -> Event | None:
        """Validate, and return the last batch's event, or None if a signal interrupted it."""
        plan, model, totals = (
            self._plan,
            self._model.valid(),
            MetricSums(self._plan.metrics, "valid"),
        )
        if self._stopping.signal:
            return None
        self._progress.begin(self._epoch, "valid", 0, totals)

        def event(done: int, output: Output) -> Event:
            sums = totals.sums
            return self._event(done, batches, output, model, lambda: results | totals.results(sums))

        last_event = None
        measured = validation(self._programs, model, batches, plan.seed, totals)
        with contextlib.closing(self._guarded(measured)) as it:
            for done, loss, count, output in it:
                if not divergence.is_valid(loss, count):
                    divergence.refuse("validation loss", loss, count, self._after_step())
                self._progress.advance(done)
                if plan.callbacks.on_valid_item:
                    _call(plan.callbacks.on_valid_item, event(done, output))
                if done == len(batches):
                    last_event = event(done, output)
                elif self._stopping.signal:
                    break
        return last_event

    def _guarded(self, source: Generator[T, None, None]) -> Generator[T, None, None]:
        with self._saving_on_error():
            try:
                yield from source
            except Exception:
                if not self._stopping.signal:  # a signal may have killed the loader's workers too
                    raise

    @contextlib.contextmanager
    def _saving_on_error(self, kind: type[Exception] = Exception) -> Iterator[None]:
        """Save the run if a loader, a metric or another process fails: the model is still good."""
        try:
            yield
        except kind as error:
            try:
                self._save()
            except Exception as failure:
                error.add_note(f"The run could not be saved: {failure}")
            raise

    def _save(self, row: Row | None = None, entry: Entry | None = None) -> None:
        """Save a checkpoint unless nothing has changed. Passing `entry` ends the epoch."""
        here = len(self._history), self._batch
        if entry is None and here == (self.saved.epoch, self.saved.batch):
            return
        self._check_weights()
        if entry is not None:
            self._history.append(entry)
            self._batch, self._best = 0, self._monitor.best([self._best or entry, entry])
            self._totals, self._logged = MetricSums(self._plan.metrics, "train"), {}
        snapshot = self._programs.snapshot
        checkpoint = Checkpoint(
            snapshot(self._model),
            snapshot(self._optimizer),
            self.saved.batching,
            self._step,
            len(self._history),
            self._history,
            self._batch,
            None if self._accumulator is None else snapshot(self._accumulator),
            self._totals.sums,
            self._logged,
        )
        self._run.commit(checkpoint, row)
        self.saved = checkpoint

    def _check_weights(self) -> None:
        divergence.check_weights(self._model, self._accumulator, self._after_step())

    def _after_step(self) -> str:
        return f"after step {self._step}, in epoch {self._epoch}"

    def _log_recent_batches(self) -> None:
        place = {"epoch": self._epoch, "batch": self._batch, "step": self._step}
        recent = self._totals.results_since(self._logged)
        self._run.log_row({**place, **recent, **self._progress.readings()})
        self._logged = self._totals.sums

    def _train_event(self, output: Output) -> Event:
        metrics = functools.partial(self._totals.results, self._totals.sums)
        return self._event(self._batch, self._train, output, self.model, metrics)

    def _event(
        self,
        done: int,
        batches: Batches,
        output: Output,
        model: M,
        metrics: Callable[[], dict[str, float]],
    ) -> Event:
        return Event._of(
            epoch=self._epoch,
            iteration=done,
            progress=done / len(batches),
            step=self._step,
            output=output,
            model=model,
            _metrics=metrics,
            _readings=functools.partial(self._progress.readings, self._step),
            _stop=self._stopping.stop,
        )


def _seed_batch(key: int, batch: int) -> None:
    """Give the batch its own random stream, skipping `set_state`'s checks for speed."""
    stream._thread.state = stream.RandomState(key ^ batch, 0)


def _call(hooks: Hooks, event: Event) -> None:
    for hook in hooks:
        hook(event)
