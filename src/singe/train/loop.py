"""The training loop: epochs, batches, and when to save and to stop."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar, cast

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
from singe.train.run.checkpoints import Checkpoint, M
from singe.train.run.memory import RemoteRun
from singe.train.run.store import Run
from singe.train.saving import Saver
from singe.train.step import divergence
from singe.train.step.batches import Batches
from singe.train.step.updater import Updater

T = TypeVar("T")

UPDATES_PER_ROW = 100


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
        self.run = run
        self._progress = progress
        self._programs = programs_for(plan, stopping, progress.compiling)
        self._stopping = stopping
        self.saver = Saver(run, stopping, plan.checkpoint_seconds, start)
        self._before_validation: Checkpoint[M] | None = None
        """Validation is repeated whole, so callbacks resume with their state from before it."""

        snapshot, self._plateau = self._programs.snapshot, start.plateau
        lr_scale = None if start.plateau is None else start.plateau.lr_scale
        min_lr = 0.0 if plan.plateau is None else plan.plateau.min_lr
        self._model = snapshot(start.model)
        self._updater = snapshot(Updater(start.optimizer, start.average, lr_scale, min_lr))
        self._accumulator = None if start.accumulator is None else snapshot(start.accumulator)
        self._step, self.history, self._batch = start.step, start.history, start.batch
        self._best = monitor.best(self.history) if self.history else None
        self._totals = MetricSums(plan.metrics, "train", start.sums, start.scores)
        self._logged = start.logged
        progress.step, progress.lr_scale = self._step, 1.0 if lr_scale is None else lr_scale
        progress.begin(self._epoch, "train", self._batch, self._totals)

    @property
    def validated(self) -> M:
        """The current model or its average, as `valid()`. Later steps don't change it."""
        if self._plan.ema is None or (average := self._updater.average) is None:
            return self._model.valid()
        return average.of(self._model, self._updater.optimizer.updates).valid()

    @property
    def unsaved_best(self) -> M | None:
        """The best model, if the run has not been given it yet."""
        if self._best is not None and self._best["epoch"] > self.saver.latest.epoch:
            return self.validated
        return None if (best := self.saver.unsaved_best) is None else best.validated.valid()

    @property
    def _epoch(self) -> int:
        return len(self.history) + 1

    def train(self) -> str:
        """Train until the run ends, save it, and return the reason why it ended."""
        with (
            contextlib.closing(self._programs),
            self._on_error(BaseException, self.saver.flush),
            self._on_error(GroupError, self._save),
        ):
            while (reason := self._reason_to_end()) is None:
                self._run_epoch()
                if self._batch:
                    self._save()
        self.saver.flush()
        place = self.saver.latest.place
        if reason == "interrupted":
            saving = " Saving; Ctrl-C again leaves at once." if isinstance(self.run, Run) else ""
            self.report(f"Interrupted after {place}.{saving}")
        elif reason == "stopped":
            self.report(f"A callback stopped the run after {place}.")
        elif reason == "stopped early" and self._best is not None:
            best = self._best["epoch"]
            self.report(f"Stopped early: {self._monitor.key} has not improved since epoch {best}.")
        return reason

    def report(self, line: str) -> None:
        self.run.log(line)
        self._progress.display.say(line)

    def _reason_to_end(self) -> str | None:
        if self._progress.gauge_error is not None:
            raise self._progress.gauge_error
        self._stopping.synchronize()
        if self._stopping.signal:
            return "interrupted"
        if len(self.history) >= self._plan.epochs:
            return "finished"
        if not self._batch and self._plan.is_out_of_patience(len(self.history), self._best):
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
        with self._on_error(Exception, self._save):
            results = self._totals.results()
        readings, last_event = self._progress.readings(), None
        self._check_weights()
        if self._valid is not None:
            if self._plan.callbacks.states:
                self._before_validation = self._checkpoint()
            if (last_event := self._valid_pass(self._valid, results)) is None:
                return
            with self._on_error(Exception, self._save):
                results = copied(last_event.metrics)
        # Different machines could round a metric differently, and disagree about stopping early.
        entry = collectives.broadcast(self._stopping.group, {"epoch": epoch, **results})
        label, seconds = f"epoch {epoch}/{self._plan.epochs}", time.monotonic() - started
        line = f"{label}  {base.format_results(results)}  {seconds:.1f}s"
        self._end_epoch(entry, {**entry, "step": self._step, **readings}, line, last_event)

    def _end_epoch(self, entry: Entry, row: Entry, line: str, last_event: Event | None) -> None:
        plan = self._plan
        self.history.append(entry)
        if is_best := self._monitor.improves(entry, self._best):
            self._best = entry
        self._batch, self._totals, self._logged = 0, MetricSums(plan.metrics, "train"), {}
        notice = self._watch_for_plateau(entry)
        is_due = bool(plan.checkpoint_every and self._step % plan.checkpoint_every == 0)
        # The epoch is saved before its last hooks, unless it must hold the state that they leave.
        waits_for_hooks = self._before_validation is not None
        if not waits_for_hooks:
            self.saver.end_epoch(self._checkpoint(), row, is_best, is_due)
        self._progress.status.history = self.history
        self.run.log(line)
        self._progress.display.epoch_ended(line)
        if notice:
            self.report(notice)
        if last_event is None:
            return
        if not waits_for_hooks:
            _call(plan.callbacks.on_valid_epoch_end, last_event)
            return
        with self._on_error(BaseException, self._save):
            _call(plan.callbacks.on_valid_epoch_end, last_event)
            checkpoint = self._checkpoint()
        self._before_validation = None
        self.saver.end_epoch(checkpoint, row, is_best, is_due)

    def _watch_for_plateau(self, entry: Entry) -> str | None:
        """Returns a message if the rate has changed."""
        if self._plan.plateau is None or (earlier := self._plateau) is None:
            return None
        self._plateau = self._plan.plateau._after(earlier, self._monitor, entry)
        if (lr_scale := self._plateau.lr_scale) == earlier.lr_scale:
            return None
        self._updater, self._progress.lr_scale = self._updater.with_lr_scale(lr_scale), lr_scale
        rate_at = functools.partial(self._progress.rate_of_update, self._step + 1)
        if (rate := rate_at(lr_scale)) == rate_at(earlier.lr_scale):
            return None
        return f"{self._monitor.key} has stalled, so the learning rate is now {rate:.3g}."

    def _train_pass(self) -> None:
        plan, epoch, total = self._plan, self._epoch, len(self._train)
        key, writer = stream.derived("train", plan.seed, epoch).seed, self.run.writer
        item_hooks, every = plan.callbacks.on_train_item, plan.checkpoint_every
        seed_batch, is_timed = inference.seed_batch, plan.checkpoint_seconds is not None
        source = self._programs.load(self._train, epoch, self._batch)
        with contextlib.closing(self._guarded(source)) as it:
            for done, batch in enumerate(it, self._batch + 1):
                seed_batch(key, done)
                updates = done % plan.accumulate == 0 or done == total
                output = self._learn(batch, done, updates)
                self._progress.advance(done)
                if updates and self._step % UPDATES_PER_ROW == 0:
                    self._log_recent_batches()
                if item_hooks:
                    _call(item_hooks, self._train_event(output))
                if done == total:
                    _call(plan.callbacks.on_train_epoch_end, self._train_event(output))
                self._stopping.synchronize_batch()
                if writer.error is not None:
                    raise writer.error
                if done < total:
                    if self._must_pause():
                        return
                    if (updates and every and self._step % every == 0) or (
                        is_timed and self._stopping.is_checkpoint_due
                    ):
                        self._save()
                del output  # free it before the next step allocates another

    def _must_pause(self) -> bool:
        stopping = self._stopping
        return bool(stopping.is_stopped or stopping.signal or self._progress.gauge_error)

    def _learn(self, batch: Any, done: int, updates: bool) -> Output:
        programs, items = self._programs, self._train.items(done)
        if self._plan.accumulate == 1:
            self._model, self._updater, layout, vector, output = programs.update(
                batch, items, self._model, self._updater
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
            self._model, self._updater = programs.apply_accumulated(
                None, None, self._model, self._updater, self._accumulator
            )
            self._accumulator = None
        self._step, self._batch = self._step + updates, done
        self._progress.step = self._step
        return cast("Output", output)

    def _valid_pass(self, batches: Batches, results: dict[str, Any]) -> Event | None:
        """Validate, and return the last batch's event, or None if a signal interrupted it."""
        if self._stopping.signal:
            return None
        plan, model, totals = self._plan, self.validated, MetricSums(self._plan.metrics, "valid")
        self._progress.begin(self._epoch, "valid", 0, totals)

        def event(done: int, output: Output) -> Event:
            so_far = totals.deferred_results()
            return self._event(done, batches, output, model, lambda: results | so_far())

        last_event = None
        measured = inference.validation(self._programs, model, batches, plan.seed, totals)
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
        epoch, batch = len(self.history), self._batch
        if checkpoint is not None:
            epoch, batch = checkpoint.epoch, checkpoint.batch
        if (epoch, batch) == (latest.epoch, latest.batch):
            self.saver.flush()
        elif checkpoint is not None:
            self.saver.save(checkpoint)
        else:
            self._check_weights()
            self.saver.save(self._checkpoint())

    def _checkpoint(self) -> Checkpoint[M]:
        snapshot = self._programs.snapshot
        return Checkpoint(
            snapshot(self._model),
            self._updater.optimizer,
            self.saver.latest.batching,
            self._step,
            len(self.history),
            self.history,
            self._batch,
            None if self._accumulator is None else snapshot(self._accumulator),
            self._totals.sums,
            self._logged,
            self._totals.scores,
            average=self._updater.average,
            plateau=self._plateau,
            callbacks=self._plan.callbacks.states.take(self._plan.device),
        )

    def _check_weights(self) -> None:
        divergence.check_weights(self._model, self._accumulator, self._after_step())

    def _after_step(self) -> str:
        return f"after step {self._step}, in epoch {self._epoch}"

    def _log_recent_batches(self) -> None:
        place = {"epoch": self._epoch, "batch": self._batch, "step": self._step}
        recent = self._totals.results_since(self._logged)
        self.run.log_row({**place, **recent, **self._progress.readings()})
        self._logged = self._totals.sums

    def _train_event(self, output: Output) -> Event:
        model, metrics = self._programs.snapshot(self._model), self._totals.deferred_results()
        return self._event(self._batch, self._train, output, model, metrics)

    def _event(
        self,
        done: int,
        batches: Batches,
        output: Output,
        model: M,
        metrics: Callable[[], dict[str, Any]],
    ) -> Event:
        return Event._of(
            epoch=self._epoch,
            iteration=done,
            progress=done / len(batches),
            step=self._step,
            output=output,
            model=model,
            _metrics=metrics,
            _readings=functools.partial(
                self._progress.readings, (self._step, self._progress.lr_scale)
            ),
            _stop=self._stopping.stop,
        )


def _call(hooks: Hooks, event: Event) -> None:
    for hook in hooks:
        hook(event)
