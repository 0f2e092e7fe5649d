"""The `Learner`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from singe.backends.devices import backend_of
from singe.core import callsite
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError
from singe.core.files import PathLike
from singe.module import Module
from singe.optim import Rule
from singe.tensor import autocast, checks
from singe.tensor.random import stream
from singe.train import inference, loop, plan, signals
from singe.train.display import base as displays
from singe.train.display import notices
from singe.train.display.progress import Progress
from singe.train.display.status import Status
from singe.train.distributed import collectives, group, joining
from singe.train.distributed.data_parallel import DataParallelPrograms, programs_for
from singe.train.distributed.stopping import Stopping
from singe.train.events import Callbacks
from singe.train.location import Location, Request
from singe.train.metrics import Metric
from singe.train.metrics.gauges import Gauge
from singe.train.metrics.metric_sums import MetricSums
from singe.train.metrics.monitor import History, Monitor, copied
from singe.train.plan import require
from singe.train.plateau import Plateau
from singe.train.run import fingerprint, resuming, store
from singe.train.run.checkpoint import Checkpoint
from singe.train.run.memory import RemoteRun
from singe.train.signals import Interruption
from singe.train.step.average import Average
from singe.train.step.batches import Batches, Loader
from singe.train.step.programs import Placement, Programs, Step
from singe.transforms.jit.free_axes import Spec, checked_spec

M = TypeVar("M", bound=Module)


class Learner(Generic[M]):
    """Trains a model with compiled steps, shows progress, and saves a run that can be resumed.

    `step(model, batch)` returns an `Output` or a `TrainOutput`. `valid_step` defaults to `step`,
    and is given `model.valid()`. Each update uses the gradients of `accumulate` batches. `seed`
    seeds the steps' random draws. Each batch is split among `devices`, and among the processes of
    `mpiexec` or `torchrun`, which must all call `fit` and `evaluate`. The model is moved to the
    first device. `free_axes`, such as `{"ids": ("batch", "length")}`, names the axes of a batch's
    tensors, by key or position, whose sizes may change without a new program.
    `precision="bfloat16"` runs the steps under `autocast`. By default they follow the caller's.

    `directory` holds the run; None makes a new folder under `runs/`, and False keeps it in memory.
    A checkpoint is written after each epoch, or instead every `checkpoint_seconds`, and also every
    `checkpoint_every` updates. The last `keep` are kept, and so is the best by `monitor`, a history
    key such as "valid/accuracy". When that stalls, `plateau` lowers the rate, and training stops
    after `patience` epochs in a row without a new best. `ema` is the decay of a moving average of
    the model, which validation, `evaluate`, `predict` and `best` then use.
    """

    def __init__(
        self,
        model: M,
        rule: Rule,
        *,
        step: Step,
        valid_step: Step | None = None,
        epochs: int = 1,
        metrics: Iterable[Metric | Gauge] = (),
        directory: PathLike | Literal[False] | None = None,
        seed: int = 0,
        accumulate: int = 1,
        devices: Iterable[str] | None = None,
        checkpoint_every: int | None = None,
        keep: int = 2,
        monitor: str | None = None,
        patience: int | None = None,
        callbacks: Iterable[object] = (),
        jit: bool = True,
        free_axes: Spec | None = None,
        display: Literal["auto", "dashboard", "plain", "none"] = "auto",
        precision: DType | str | None = None,
        ema: float | None = None,
        plateau: Plateau | None = None,
        checkpoint_seconds: float | None = None,
    ) -> None:
        require("model", model, isinstance(model, Module), "an nn.Module")
        require("rule", rule, isinstance(rule, Rule), "a rule such as optim.Adam(), before init")
        require("step", step, callable(step), "a function")
        require("valid_step", valid_step, valid_step is None or callable(valid_step), "a function")
        is_place = directory is False or isinstance(directory, str | os.PathLike | None)
        require("directory", directory, is_place, "a path, None or False")
        require("plateau", plateau, isinstance(plateau, Plateau | None), "a train.Plateau")
        require("jit", jit, isinstance(jit, bool), "True or False")
        displays.check_choice(display)
        if directory == "":  # an unset variable would otherwise mean the current folder
            raise ArgumentError("Learner: directory is an empty name. Give a folder, or None.")
        chosen = plan.device_names(devices, model.devices())
        model = model.to(chosen[0]) if chosen else model
        default, own = backend_of(None).device, list(model.devices())
        names = chosen or own[:1] or [default]
        # Loaders put their batches on the default device.
        moves_batches = bool(chosen) or (len(own) == 1 and own != [default])
        measured, gauges = plan.metrics_and_gauges(metrics)
        self._plan = plan.Plan(
            rule=rule,
            steps=(step, step if valid_step is None else valid_step),
            epochs=plan.positive("epochs", epochs),
            metrics=measured,
            gauges=gauges,
            seed=checks.integer("Learner", "seed", seed),
            accumulate=plan.positive("accumulate", accumulate),
            placements=[Placement(name, moves_batches, jit) for name in names],
            checkpoint_every=plan.positive_or_none("checkpoint_every", checkpoint_every),
            checkpoint_seconds=plan.seconds_or_none(checkpoint_seconds),
            patience=plan.positive_or_none("patience", patience),
            ema=plan.decay_or_none(ema),
            plateau=plateau,
            callbacks=Callbacks.of(plan.listed("callbacks", callbacks)),
            free_axes=checked_spec("Learner", free_axes),
            precision=None if precision is None else autocast.checked("Learner", precision),
        )
        if directory is False and not all(x.directory for x in self._plan.callbacks.boards):
            raise ArgumentError("Learner: with directory=False, give TensorBoard a directory.")
        self._location = Location[M](directory, plan.positive("keep", keep))
        self._monitor = None if monitor is None else plan.monitor_of(monitor, measured)
        self._display = display
        self._initial = model
        self._latest: M = model
        self._validated: M = model
        """The latest model's average, or with no `ema` that model."""
        self._history: History = []
        self._running: tuple[loop.Loop[M], store.Run | RemoteRun[M]] | None = None
        self._has_fitted = False
        """Whether `fit` has opened the run, and sent rank 0's model to the other processes."""

    def _share_programs(self, programs: dict[Any, Any]) -> None:
        """Keep the compiled steps in a dict that like learners also use. See `Plan.programs`."""
        self._plan = dataclasses.replace(self._plan, programs=programs)

    @property
    def history(self) -> History:
        """A dict per finished epoch, such as {"epoch": 1, "train/loss": 0.4}."""
        return list(map(copied, self._running[0].state.history if self._running else self._history))

    @property
    def directory(self) -> Path | None:
        """The run's folder. If none was given, the first `fit` makes one. None in memory."""
        return self._location.directory

    def fit(
        self,
        train_loader: Loader,
        valid_loader: Loader | None = None,
        *,
        restart: bool = False,
        resume_from: PathLike | None = None,
    ) -> M:
        """Train until the run has `epochs` epochs, and return the last model as `valid()`.

        An existing run is resumed, and it is an error if its set-up differs. `restart` moves it
        aside instead. `resume_from` starts a new run from a file in another run's `checkpoints/`.
        Ctrl-C and SIGTERM save the run, and then raise `KeyboardInterrupt` and `SystemExit`.
        """
        processes = group.current()
        with processes.guard():
            train = Batches("train_loader", train_loader)
            train.warn_if_rounded_for(self._initial)
            valid = None if valid_loader is None else Batches("valid_loader", valid_loader)
            require("restart", restart, isinstance(restart, bool), "True or False")
            ending = self._fit(processes, train, valid, restart, resuming.checked(resume_from))
        if ending is not None:  # outside the guard, since all processes have agreed to leave
            signals.leave(*ending)
        return self._latest.valid()

    def evaluate(self, loader: Loader) -> dict[str, Any]:
        """The metrics of the last model, or its average, such as {"valid/loss": 0.3}."""
        totals = MetricSums(self._plan.metrics, "valid")
        with self._inference("evaluate", loader, totals) as (programs, model, batches, progress):
            measured = inference.validation(programs, model, batches, self._plan.seed, totals)
            with contextlib.closing(measured):
                for done, *_ in measured:
                    progress.advance(done)
            return totals.results()

    def predict(self, loader: Loader) -> Any:
        """The validation step's `predictions` for every batch, joined in the loader's order.

        They are those of the last model, or of its average, and may be any nesting of tensors.
        Those of a loader with `lengths` are put back in the dataset's order. With `classify` or
        `regress` as the step, a batch needs no labels.
        """
        totals, seed, device = MetricSums((), "valid"), self._plan.seed, self._plan.device
        with self._inference("predict", loader, totals) as (programs, model, batches, progress):
            return inference.predictions(programs, model, batches, seed, device, progress.advance)

    def best(self) -> M:
        """The model of the best epoch by `monitor`, as `valid()`. With `ema`, its average."""
        if self._running:
            if (unsaved := self._running[0].unsaved_best) is not None:
                return unsaved
            self._running[1].writer.wait()
        best = self._location.best(self._initial.valid())
        if best is None:
            raise ArgumentError("Learner.best: no epoch has finished yet. Call fit first.")
        return best.valid()

    def ema(self) -> M:
        """The moving average of the model after the last update, as `valid()`."""
        if self._plan.ema is None:
            raise ArgumentError("Learner.ema: there is no average. Give Learner(..., ema=0.999).")
        if self._running:
            return self._running[0].state.validated
        stored = None if self._has_fitted else self._location.stored(store.AVERAGE, self._initial)
        return (self._validated if stored is None else stored).valid()

    @contextlib.contextmanager
    def _inference(
        self, call: str, loader: Loader, totals: MetricSums
    ) -> Iterator[tuple[Programs | DataParallelPrograms, M, Batches, Progress]]:
        processes = group.current()
        with processes.guard():
            batches = Batches("loader", loader)
            batches.warn_if_rounded_for(self._initial)
            settings = {"the call": call, "loader": batches.settings(), **self._shard_settings()}
            joining.require_same(processes, settings)
            # A callback may call this while `fit` is running and using the display.
            model = self._running[0].state.validated if self._running else self._validated.valid()
            if not self._has_fitted:
                model = joining.broadcast_model(processes, model)
            display = "none" if self._running or processes.rank else self._display
            progress = self._progress(display, None, batches, "valid/loss")
            stopping = Stopping(processes, Interruption(), has_item_hooks=False)
            programs = programs_for(self._plan, stopping, progress.compiling)
            progress.begin(1, "valid", 0, totals)
            with _keeping_random_state(), progress.shown(), contextlib.closing(programs):
                yield programs, model, batches, progress

    def _fit(
        self,
        processes: group.ProcessGroup,
        train: Batches,
        valid: Batches | None,
        restart: bool,
        source: Path | None,
    ) -> tuple[int, str] | None:
        """Train. If a signal ends the run, return it with advice on how to resume."""
        monitor, rule, model = self._monitor_given(valid), self._plan.rule, self._initial.train()
        batching = fingerprint.batching(train, self._plan.accumulate)
        current = fingerprint.describe(model, rule, self._plan.seed, monitor.key, batching, valid)
        current |= self._plan.extras()
        stopping = self._agree(processes, current)
        blank = Checkpoint(model, rule.init(model), batching)
        with contextlib.ExitStack() as deferring:
            with contextlib.ExitStack() as holding:
                run, start, aside = self._location.open(
                    Request(current, monitor, blank, restart, source), stopping, holding
                )
                start, directory = self._adapted(start, monitor), self.directory
                self._remember(start)
                states, device = self._plan.callbacks.states, self._plan.device
                holding.enter_context(states.given(start.callbacks, start.model, device, restart))
                if warning := notices.finished(directory, start, self._plan, monitor):
                    if not processes.rank:
                        callsite.warn(warning)
                    return None
                opening = notices.opening(directory, start, aside)
                opening += notices.sharding(
                    self._plan, processes.size, train.settings()["batch_size"]
                )
                run.connect(self._plan.callbacks.boards, start.step)
                deferring.enter_context(stopping.interruption.deferred())
                display = "none" if processes.rank else self._display
                progress = self._progress(display, train, valid, monitor.key)
                training = loop.Loop(
                    self._plan, monitor, (train, valid), run, progress, stopping, start
                )
                del start, blank  # don't keep extra copies of the optimizer's state alive
                self._train(training, run, progress, opening)
            # A launcher ends all processes when one exits, so wait until the run is saved.
            stopping.synchronize()
        if not stopping.signal:
            return None
        saved = training.saver.latest
        advice = notices.how_to_continue(directory, saved, self._location.is_named, restart)
        return stopping.signal, "" if processes.rank else advice

    def _adapted(self, start: Checkpoint[M], monitor: Monitor) -> Checkpoint[M]:
        """With the average and the plateau that this learner has, and not those of another run."""
        decay, plateau, average = self._plan.ema, self._plan.plateau, None
        if decay is not None:
            average = Average.start(decay, start.model, start.optimizer.updates, start.average)
        state = None if plateau is None else plateau._start(monitor, start.plateau)
        return dataclasses.replace(start, average=average, plateau=state)

    def _remember(self, checkpoint: Checkpoint[M]) -> None:
        self._latest, self._validated = checkpoint.model, checkpoint.validated
        self._history, self._has_fitted = checkpoint.history, True

    def _shard_settings(self) -> dict[str, Any]:
        """The settings that determine a batch's shards and the layout of their sums."""
        names = [metric.name for metric in self._plan.metrics]
        return {"the number of devices": len(self._plan.placements), "metrics": names}

    def _agree(self, processes: group.ProcessGroup, current: fingerprint.Setup) -> Stopping:
        """Check that all processes have the same settings for this run."""
        length: dict[str, Any] = {"epochs": self._plan.epochs, "patience": self._plan.patience}
        length["checkpoint_seconds"] = self._plan.checkpoint_seconds
        # A model's settings may name the device that it was built on.
        settings = {**current, **length, **self._shard_settings(), "model_settings": None}
        joining.require_same(processes, settings)
        has_item_hooks = any(
            collectives.all_gather(processes, bool(self._plan.callbacks.on_train_item))
        )
        return Stopping(processes, Interruption(), has_item_hooks)

    def _train(
        self,
        training: loop.Loop[M],
        run: store.Run | RemoteRun[M],
        progress: Progress,
        opening: list[str],
    ) -> None:
        self._running = training, run
        self._latest = self._validated = self._initial  # release the old weights while training
        try:
            with _keeping_random_state(), progress.shown():
                for line in [*opening, *progress.notices()]:
                    training.report(line)
                progress.outcome = training.train()
                run.writer.wait()
        except BaseException as error:
            run.log(f"Ended by {type(error).__name__}: {error}")
            raise
        finally:
            self._running = None
            self._remember(training.saver.latest)

    def _progress(
        self, display: str, train: Batches | None, valid: Batches | None, monitor: str
    ) -> Progress:
        status = Status(
            epochs=0 if train is None else self._plan.epochs,
            train_batches=len(train or ()),
            valid_batches=len(valid or ()),
            higher_is_better=plan.directions(self._plan.metrics),
            monitor=monitor,
            history=[] if train is None else self._history,
            directory="" if train is None else str(self.directory or ""),
        )
        return Progress(displays.choose(display), status, self._plan)

    def _monitor_given(self, valid: Batches | None) -> Monitor:
        if self._monitor is None:
            return Monitor("train/loss" if valid is None else "valid/loss", False)
        if valid is None and self._monitor.key.startswith("valid/"):
            raise ArgumentError(f"Learner.fit: monitor={self._monitor.key!r} needs a valid_loader.")
        return self._monitor


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    state = stream.state()
    try:
        yield
    finally:
        stream.set_state(state)
