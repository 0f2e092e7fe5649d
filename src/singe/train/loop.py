"""The training loop: epochs, batches, and when to save and to stop."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

from singe.tensor.random import stream
from singe.train import inference
from singe.train.display import base
from singe.train.display.progress import Progress
from singe.train.distributed import collectives
from singe.train.distributed.data_parallel import programs_for
from singe.train.distributed.group import GroupError
from singe.train.distributed.reports import BatchAbandoned
from singe.train.distributed.stopping import Stopping
from singe.train.events import Event, Hooks
from singe.train.metrics.metric_sums import MetricSums
from singe.train.metrics.monitor import Entry, Monitor, copied
from singe.train.output import Output
from singe.train.plan import Plan
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.run.memory import RemoteRun
from singe.train.run.store import Run
from singe.train.saving import Saver
from singe.train.state import TrainingState
from singe.train.step import divergence
from singe.train.step.batches import Batches

T = TypeVar("T")

UPDATES_PER_ROW = 100


class Loop(Generic[M]):
    """Runs the epochs. Between batches, its state is always fit for a checkpoint."""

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
        self.saver = Saver(run, stopping, plan.checkpoint_seconds, start)
        self._before_validation: Checkpoint[M] | None = None
        """Validation is repeated whole, so callbacks resume with their state from before it."""

        self.state = state = TrainingState(plan, monitor, self._programs, start)
        progress.step, progress.lr_scale = state.step, state.lr_scale
        progress.begin(state.epoch, "train", state.batch, state.totals)

    @property
    def unsaved_best(self) -> M | None:
        """The best model, if the run has not been given it yet."""
        if self.state.best is not None and self.state.best["epoch"] > self.saver.latest.epoch:
            return self.state.validated
        return None if (best := self.saver.unsaved_best) is None else best.validated.valid()

    def train(self) -> str:
        """Train until the run ends, save it, and return the reason why it ended."""
        with (
            contextlib.closing(self._programs),
            self._on_error(BaseException, self.saver.flush),
            self._on_error(GroupError, self._save),
        ):
            while (reason := self._reason_to_end()) is None:
                self._run_epoch()
                if self.state.batch:
                    self._save()
        self.saver.flush()
        place = self.saver.latest.place
        if reason == "interrupted":
            saving = " Saving; Ctrl-C again leaves at once." if isinstance(self._run, Run) else ""
            self.report(f"Interrupted after {place}.{saving}")
        elif reason == "stopped":
            self.report(f"A callback stopped the run after {place}.")
        elif reason == "stopped early" and self.state.best is not None:
            best = self.state.best["epoch"]
            self.report(f"Stopped early: {self._monitor.key} has not improved since epoch {best}.")
        return reason

    def report(self, line: str) -> None:
        self._run.log(line)
        self._progress.display.say(line)

    def _reason_to_end(self) -> str | None:
        if self._progress.gauge_error is not None:
            raise self._progress.gauge_error
        self._stopping.synchronize()
        if self._stopping.signal:
            return "interrupted"
        if len(self.state.history) >= self._plan.epochs:
            return "finished"
        if not self.state.batch and self._plan.is_out_of_patience(
            len(self.state.history), self.state.best
        ):
            return "stopped early"
        return "stopped" if self._stopping.is_stopped else None

    def _run_epoch(self) -> None:
        """Run the rest of the epoch, unless a stop is requested first."""
        started, epoch, total = time.monotonic(), self.state.epoch, len(self._train)
        self._progress.begin(epoch, "train", self.state.batch, self.state.totals)
        if self.state.batch < total:
            with contextlib.suppress(BatchAbandoned):
                self._train_pass()
        if self.state.batch < total:
            return
        with self._on_error(Exception, self._save):
            results = self.state.totals.results()
        readings, last_event = self._progress.readings(), None
        self.state.check_weights()
        if self._valid is not None:
            if self._plan.callbacks.states:
                self._before_validation = self.state.checkpoint()
            if (last_event := self._valid_pass(self._valid, results)) is None:
                return
            with self._on_error(Exception, self._save):
                results = copied(last_event.metrics)
        # Different machines could round a metric differently, and disagree about stopping early.
        entry = collectives.broadcast(self._stopping.group, {"epoch": epoch, **results})
        label, seconds = f"epoch {epoch}/{self._plan.epochs}", time.monotonic() - started
        line = f"{label}  {base.format_results(results)}  {seconds:.1f}s"
        self._end_epoch(entry, {**entry, "step": self.state.step, **readings}, line, last_event)

    def _end_epoch(self, entry: Entry, row: Entry, line: str, last_event: Event | None) -> None:
        state, every = self.state, self._plan.checkpoint_every
        state.end_epoch(entry)
        is_best, is_due = state.best is entry, bool(every and state.step % every == 0)
        # The epoch is saved before its last hooks, unless it must hold the state that they leave.
        waits_for_hooks = self._before_validation is not None
        if not waits_for_hooks:
            self.saver.end_epoch(state.checkpoint(), row, is_best, is_due)
        self._progress.status.history = state.history
        self._run.log(line)
        self._progress.display.epoch_ended(line)
        if (rate := self._progress.rescale_rate(state.lr_scale)) is not None:
            self.report(f"{self._monitor.key} has stalled, so the learning rate is now {rate:.3g}.")
        if last_event is None:
            return
        if not waits_for_hooks:
            _call(self._plan.callbacks.on_valid_epoch_end, last_event)
            return
        with self._on_error(BaseException, self._save):
            _call(self._plan.callbacks.on_valid_epoch_end, last_event)
            checkpoint = state.checkpoint()
        self._before_validation = None
        self.saver.end_epoch(checkpoint, row, is_best, is_due)

    def _train_pass(self) -> None:
        plan, state, progress, total = self._plan, self.state, self._progress, len(self._train)
        key, writer = stream.derived("train", plan.seed, state.epoch).seed, self._run.writer
        item_hooks, every = plan.callbacks.on_train_item, plan.checkpoint_every
        stopping, is_timed = self._stopping, plan.checkpoint_seconds is not None
        source = self._programs.load(self._train, state.epoch, state.batch)
        with contextlib.closing(self._guarded(source)) as it:
            for done, batch in enumerate(it, state.batch + 1):
                inference.seed_batch(key, done)
                updates = done % plan.accumulate == 0 or done == total
                output = state.learn(batch, self._train.items(done), done, updates)
                progress.step = state.step
                progress.advance(done)
                if updates and state.step % UPDATES_PER_ROW == 0:
                    self._log_recent_batches()
                if item_hooks:
                    _call(item_hooks, self._train_event(output))
                if done == total:
                    _call(plan.callbacks.on_train_epoch_end, self._train_event(output))
                if stopping.synchronizes_batches:
                    stopping.synchronize()
                if writer.error is not None:
                    raise writer.error
                if done < total:
                    if stopping.is_stopped or progress.gauge_error:
                        return
                    is_due = updates and every and state.step % every == 0
                    if is_due or (is_timed and stopping.is_checkpoint_due):
                        self._save()
                del output  # free it before the next step allocates another

    def _valid_pass(self, batches: Batches, results: dict[str, Any]) -> Event | None:
        """Validate, and return the last batch's event, or None if a signal interrupted it."""
        if self._stopping.signal:
            return None
        plan, model, totals = (
            self._plan,
            self.state.validated,
            MetricSums(self._plan.metrics, "valid"),
        )
        self._progress.begin(self.state.epoch, "valid", 0, totals)

        def event(done: int, output: Output) -> Event:
            so_far = totals.deferred_results()
            return self._event(done, batches, output, model, lambda: results | so_far())

        last_event = None
        measured = inference.validation(self._programs, model, batches, plan.seed, totals)
        with contextlib.closing(self._guarded(measured)) as it:
            for done, loss, count, output in it:
                if not divergence.is_valid(loss, count):
                    divergence.refuse("validation loss", loss, count, self.state.place)
                self._progress.advance(done)
                if plan.callbacks.on_valid_item:
                    _call(plan.callbacks.on_valid_item, event(done, output))
                if done == len(batches):
                    last_event = event(done, output)
                elif self._stopping.signal:
                    break
        return last_event

    def _guarded(self, source: Generator[T, None, None]) -> Generator[T, None, None]:
        with self._on_error(Exception, self._save):
            try:
                yield from source
            except Exception:
                if not self._stopping.signal:  # a signal may have killed the loader's workers too
                    raise

    @contextlib.contextmanager
    def _on_error(self, kind: type[BaseException], save: Callable[[], None]) -> Iterator[None]:
        """Save what is still good, as the model is if a loader, a metric or another rank fails."""
        try:
            yield
        except kind as error:
            try:
                if not self._stopping.interruption.is_urgent:
                    save()
            except Exception as failure:
                if failure is not error:
                    error.add_note(f"The run could not be saved: {failure}")
            raise

    def _save(self) -> None:
        """Save the run as it is now, unless that has been done."""
        checkpoint, latest = self._before_validation, self.saver.latest
        epoch, batch = len(self.state.history), self.state.batch
        if checkpoint is not None:
            epoch, batch = checkpoint.epoch, checkpoint.batch
        if (epoch, batch) == (latest.epoch, latest.batch):
            self.saver.flush()
        elif checkpoint is not None:
            self.saver.save(checkpoint)
        else:
            self.state.check_weights()
            self.saver.save(self.state.checkpoint())

    def _log_recent_batches(self) -> None:
        if self._run.has_log():
            place = {"epoch": self.state.epoch, "batch": self.state.batch, "step": self.state.step}
            recent = self.state.totals.results_since(self.state.logged)
            self._run.log_row({**place, **recent, **self._progress.readings()})
        self.state.logged = self.state.totals.sums

    def _train_event(self, output: Output) -> Event:
        model, metrics = self.state.model, self.state.totals.deferred_results()
        return self._event(self.state.batch, self._train, output, model, metrics)

    def _event(
        self,
        done: int,
        batches: Batches,
        output: Output,
        model: M,
        metrics: Callable[[], dict[str, Any]],
    ) -> Event:
        return Event._of(
            epoch=self.state.epoch,
            iteration=done,
            progress=done / len(batches),
            step=self.state.step,
            output=output,
            model=model,
            _metrics=metrics,
            _readings=functools.partial(
                self._progress.readings, (self.state.step, self._progress.lr_scale)
            ),
            _stop=self._stopping.stop,
        )


def _call(hooks: Hooks, event: Event) -> None:
    for hook in hooks:
        hook(event)
