"""The `Learner`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from singe import record
from singe.backends.devices import backend_of
from singe.core import callsite
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError
from singe.core.files import PathLike, at_home
from singe.module import Module
from singe.optim import Rule
from singe.tensor import autocast, checks
from singe.tensor.random import stream
from singe.train import loop, plan, signals
from singe.train.display import base as displays
from singe.train.display import notices
from singe.train.display.progress import Progress
from singe.train.display.status import Status
from singe.train.distributed import collectives, group, joining
from singe.train.distributed.data_parallel import programs_for
from singe.train.distributed.stopping import Stopping
from singe.train.events import Callbacks
from singe.train.metrics import Metric
from singe.train.metrics.gauges import Gauge
from singe.train.metrics.metric_sums import MetricSums
from singe.train.metrics.monitor import History, Monitor
from singe.train.plan import require
from singe.train.run import fingerprint, resuming, store
from singe.train.run.checkpoints import Checkpoint
from singe.train.signals import Interruption
from singe.train.step.batches import Batches, Loader
from singe.train.step.programs import Placement, Step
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

    `directory` holds the run; None makes a new folder under `runs/`. A checkpoint is written after
    each epoch and every `checkpoint_every` updates. The last `keep` are kept, and so is the best by
    `monitor`, a history key such as "valid/accuracy". Training stops early after `patience` epochs
    in a row without a new best.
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
        directory: PathLike | None = None,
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
    ) -> None:
        require("model", model, isinstance(model, Module), "an nn.Module")
        require("rule", rule, isinstance(rule, Rule), "a rule such as optim.Adam(), before init")
        require("step", step, callable(step), "a function")
        require("valid_step", valid_step, valid_step is None or callable(valid_step), "a function")
        require("directory", directory, isinstance(directory, str | os.PathLike | None), "a path")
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
            epochs=_positive("epochs", epochs),
            metrics=measured,
            gauges=gauges,
            seed=checks.integer("Learner", "seed", seed),
            accumulate=_positive("accumulate", accumulate),
            placements=[Placement(name, moves_batches, jit) for name in names],
            checkpoint_every=_positive_or_none("checkpoint_every", checkpoint_every),
            patience=_positive_or_none("patience", patience),
            callbacks=Callbacks.of(plan.listed("callbacks", callbacks)),
            free_axes=checked_spec("Learner", free_axes),
            precision=None if precision is None else autocast.checked("Learner", precision),
        )
        self._keep = _positive("keep", keep)
        self._monitor = None if monitor is None else plan.monitor_of(monitor, measured)
        self._display = display
        self._names_directory = directory is not None
        self._directory = None if directory is None else Path(at_home(directory))
        self._folder: Path | None = None
        """The absolute directory, fixed by the first `fit`, in case of a later `chdir`."""
        self._initial = model
        self._latest: M = model
        self._history: History = []
        self._running: tuple[loop.Loop[M], store.Run | joining.RemoteRun[M]] | None = None
        self._remote_run: joining.RemoteRun[M] | None = None
        """Replaces the folder on ranks other than 0."""
        self._is_broadcast = False
        """Whether rank 0's model has been broadcast to the other processes."""

    @property
    def history(self) -> History:
        """A dict per finished epoch, such as {"epoch": 1, "train/loss": 0.4}."""
        history = self._running[0].saved.history if self._running else self._history
        return [dict(entry) for entry in history]

    @property
    def directory(self) -> Path | None:
        """The run's folder. If none was given, the first `fit` makes one."""
        return self._directory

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

    def evaluate(self, loader: Loader) -> dict[str, float]:
        """The metrics of the last model on a loader, such as {"valid/loss": 0.3}."""
        processes = group.current()
        with processes.guard():
            batches, settings = Batches("loader", loader), self._plan
            batches.warn_if_rounded_for(self._initial)
            joining.require_same(
                processes, {"loader": batches.settings(), **self._shard_settings()}
            )
            # A callback may call this while `fit` is running and using the display.
            model = (self._running[0].model if self._running else self._latest).valid()
            if not self._is_broadcast:
                model = joining.broadcast_model(processes, model)
            display = "none" if self._running or processes.rank else self._display
            progress = self._progress(display, None, batches, "valid/loss")
            stopping = Stopping(processes, Interruption(), has_item_hooks=False)
            programs = programs_for(settings, stopping, progress.compiling)
            totals = MetricSums(settings.metrics, "valid")
            progress.begin(1, "valid", 0, totals)
            measured = loop.validation(programs, model, batches, settings.seed, totals)
            with (
                _keeping_random_state(),
                progress.shown(),
                contextlib.closing(programs),
                contextlib.closing(measured),
            ):
                for done, *_ in measured:
                    progress.advance(done)
            return totals.results()

    def best(self) -> M:
        """The model of the best epoch by `monitor`, as `valid()`."""
        if self._running:
            self._running[1].writer.wait()
        folder = self._folder or self._directory
        if self._remote_run is not None:
            if self._remote_run.best is not None:
                return self._remote_run.best.valid()
        elif folder is not None and (folder / store.BEST).exists():
            return record.load(folder / store.BEST, like=self._initial.valid())
        raise ArgumentError("Learner.best: no epoch has finished yet. Call fit first.")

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
        stopping = self._agree(processes, current)
        start = Checkpoint(model, rule.init(model), batching)

        folder: store.Run | joining.RemoteRun[M]
        with contextlib.ExitStack() as deferring:
            with contextlib.ExitStack() as holding:
                if processes.rank:
                    directory, start, folder = joining.join(processes, start, monitor)
                    self._directory, self._remote_run, aside = directory, folder, None
                else:
                    directory, path = self._own_folder(is_branch=source is not None)
                    folder = store.Run(path, self._keep, monitor)
                    holding.enter_context(folder.locked(stopping.interruption))
                    start, aside = folder.open(current, start, restart, source)
                    joining.announce(processes, directory, path, start, folder.best_entry)
                self._latest, self._history, self._is_broadcast = start.model, start.history, True
                if warning := notices.finished(directory, start, self._plan, monitor):
                    if not processes.rank:
                        callsite.warn(warning)
                    return None
                opening = notices.opening(directory, start, aside)
                opening += notices.sharding(
                    self._plan, processes.size, train.settings()["batch_size"]
                )
                folder.connect(self._plan.callbacks.boards, start.step)
                deferring.enter_context(stopping.interruption.deferred())
                display = "none" if processes.rank else self._display
                progress = self._progress(display, train, valid, monitor.key)
                training = loop.Loop(
                    self._plan, monitor, (train, valid), folder, progress, stopping, start
                )
                del start  # don't keep an extra copy of the optimizer's state alive
                self._train(training, folder, progress, opening)
            # A launcher ends all processes when one exits, so wait until the run is saved.
            stopping.synchronize()
        if not stopping.signal:
            return None
        advice = notices.how_to_continue(directory, training.saved, self._names_directory, restart)
        return stopping.signal, "" if processes.rank else advice

    def _shard_settings(self) -> dict[str, Any]:
        """The settings that determine a batch's shards and the layout of their sums."""
        names = [metric.name for metric in self._plan.metrics]
        return {"the number of devices": len(self._plan.placements), "metrics": names}

    def _agree(self, processes: group.ProcessGroup, current: fingerprint.Setup) -> Stopping:
        """Check that all processes have the same settings for this run."""
        length = {"epochs": self._plan.epochs, "patience": self._plan.patience}
        # A model's settings may name the device that it was built on.
        settings = {**current, **length, **self._shard_settings(), "model_settings": None}
        joining.require_same(processes, settings)
        has_item_hooks = any(
            collectives.all_gather(processes, bool(self._plan.callbacks.on_train_item))
        )
        return Stopping(processes, Interruption(), has_item_hooks)

    def _own_folder(self, is_branch: bool) -> tuple[Path, Path]:
        """The run's directory as shown to the user, and as an absolute path."""
        if self._directory is None or (is_branch and not self._names_directory):
            self._directory, self._folder = store.new_folder(), None
        self._folder = self._folder or self._directory.absolute()
        return self._directory, self._folder

    def _train(
        self,
        training: loop.Loop[M],
        folder: store.Run | joining.RemoteRun[M],
        progress: Progress,
        opening: list[str],
    ) -> None:
        def report(line: str) -> None:
            folder.log(line)
            progress.display.say(line)

        self._running = training, folder
        self._latest = self._initial  # release the old weights while training
        try:
            with _keeping_random_state(), progress.shown():
                for line in [*opening, *progress.notices()]:
                    report(line)
                progress.outcome = training.train(report)
                folder.writer.wait()
        except BaseException as error:
            folder.log(f"Ended by {type(error).__name__}: {error}")
            raise
        finally:
            self._running = None
            self._latest, self._history = training.saved.model, training.saved.history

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
            directory="" if train is None else str(self._directory),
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


def _positive(role: str, value: int) -> int:
    return checks.integer("Learner", role, value, least=1)


def _positive_or_none(role: str, value: int | None) -> int | None:
    return None if value is None else _positive(role, value)
