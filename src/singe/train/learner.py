"""The `Learner`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Generic, Literal, TypeVar

from singe import record
from singe.backends.devices import backend_of
from singe.core import callsite
from singe.core.errors import ArgumentError
from singe.core.files import PathLike, at_home
from singe.module import Module
from singe.optim import Rule
from singe.tensor import checks, stream
from singe.train import display as displays
from singe.train import loop, origin, plan, run, setup
from singe.train.batches import Batches, Loader
from singe.train.checkpoints import Checkpoint
from singe.train.events import Callbacks
from singe.train.metrics import Metric
from singe.train.plan import require
from singe.train.programs import Placement, Programs, Step
from singe.train.progress import Progress
from singe.train.signals import Interruption
from singe.train.status import Status
from singe.train.system import Gauge
from singe.train.tally import History, Monitor, Tally

M = TypeVar("M", bound=Module)


class Learner(Generic[M]):
    """Trains a model with compiled steps, shows progress, and keeps a run that can be continued.

    `step(model, batch)` returns an `Output` or a `TrainOutput`. `valid_step` defaults to it, and
    is given `model.valid()`. `accumulate` batches make one update. `seed` fixes the steps' random
    draws. `devices` may name one device, to which the model and the batches are moved.

    `directory` is the run; None makes a new folder under `runs/`. A checkpoint is written after
    each epoch and every `checkpoint_every` updates. The last `keep` are kept, and the best by
    `monitor`, a key of the history such as "valid/accuracy". Training ends once `patience` epochs
    in a row have brought no new best.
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
        display: Literal["auto", "dashboard", "plain", "none"] = "auto",
    ) -> None:
        require("model", model, isinstance(model, Module), "an nn.Module")
        require("rule", rule, isinstance(rule, Rule), "a rule such as optim.Adam(), before init")
        require("step", step, callable(step), "a function")
        require("valid_step", valid_step, valid_step is None or callable(valid_step), "a function")
        require("directory", directory, isinstance(directory, str | os.PathLike | None), "a path")
        require("jit", jit, isinstance(jit, bool), "True or False")
        if display not in displays.CHOICES:
            choices = ", ".join(map(repr, displays.CHOICES))
            raise ArgumentError(f"Learner: display must be one of {choices}, got {display!r}.")
        if directory == "":  # an unset variable would otherwise mean the current folder
            raise ArgumentError("Learner: directory is an empty name. Give a folder, or None.")
        chosen = plan.only_device(devices)
        model = model if chosen is None else model.to(chosen)
        default, own = backend_of(None).device, list(model.devices())
        device = chosen or next(iter(own), default)
        # Loaders put their batches on the default device.
        moves_batches = chosen is not None or (len(own) == 1 and device != default)
        measured, gauges = plan.metrics_and_gauges(metrics)
        self._plan = plan.Plan(
            rule=rule,
            steps=(step, step if valid_step is None else valid_step),
            epochs=_positive("epochs", epochs),
            metrics=measured,
            gauges=gauges,
            seed=checks.integer("Learner", "seed", seed),
            accumulate=_positive("accumulate", accumulate),
            placement=Placement(device, moves_batches=moves_batches, jit=jit),
            checkpoint_every=_positive_or_none("checkpoint_every", checkpoint_every),
            patience=_positive_or_none("patience", patience),
            callbacks=Callbacks.of(plan.listed("callbacks", callbacks)),
        )
        self._keep = _positive("keep", keep)
        self._monitor = None if monitor is None else plan.monitor_of(monitor, measured)
        self._display = display
        self._names_directory = directory is not None
        self._directory = None if directory is None else Path(at_home(directory))
        self._folder: Path | None = None
        """The directory as the first `fit` found it. A program may change its working directory."""
        self._initial = model
        self._latest: M = model
        self._history: History = []
        self._running: tuple[loop.Loop[M], run.Run] | None = None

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

        A run that exists is continued, unless its set-up differs. `restart` moves it aside.
        `resume_from` starts a new run from a file in another's `checkpoints/`. Ctrl-C and SIGTERM
        save the run, and then raise `KeyboardInterrupt` and `SystemExit`.
        """
        train = Batches("train_loader", train_loader)
        valid = None if valid_loader is None else Batches("valid_loader", valid_loader)
        require("restart", restart, isinstance(restart, bool), "True or False")
        source, monitor = origin.checked(resume_from), self._monitor_given(valid)
        rule, model = self._plan.rule, self._initial.train()
        batching = setup.batching(train, self._plan.accumulate)
        current = setup.describe(model, rule, self._plan.seed, monitor.key, batching, valid)
        start = Checkpoint(model, rule.init(model), batching)

        if self._directory is None or (source is not None and not self._names_directory):
            self._directory, self._folder = run.new_folder(), None
        self._folder = self._folder or self._directory.absolute()
        folder, interruption = run.Run(self._folder, self._keep, monitor), Interruption()
        with contextlib.ExitStack() as deferring, folder.locked(interruption):
            start, aside = folder.open(current, start, restart, source)
            self._latest, self._history = start.model, start.history
            if self._warn_if_finished(start, monitor):
                return self._latest.valid()
            opening = [f"Moved the earlier run to {aside}."] if aside else []
            if start.epoch or start.batch:
                opening += [f"Continuing the run in {self._directory} after {start.place}."]
            else:
                opening += [f"Starting a run in {self._directory}."]
            folder.connect(self._plan.callbacks.boards, start.step)
            deferring.enter_context(interruption.deferred())
            progress = self._progress(self._display, train, valid, monitor.key)
            training = loop.Loop(
                self._plan, monitor, (train, valid), folder, progress, interruption, start
            )
            del start  # with many parameters, one more copy of the optimizer would be felt
            self._train(training, folder, progress, opening)
        if interruption.signal:
            interruption.leave(self._advice(training.saved, restart))
        return self._latest.valid()

    def evaluate(self, loader: Loader) -> dict[str, float]:
        """The metrics of the last model on a loader, such as {"valid/loss": 0.3}."""
        batches, settings = Batches("loader", loader), self._plan
        # A callback may ask, while `fit` has the screen.
        model = (self._running[0].model if self._running else self._latest).valid()
        display = "none" if self._running else self._display
        progress = self._progress(display, None, batches, "valid/loss")
        programs = Programs(
            settings.steps, settings.metrics, settings.placement, progress.compiling
        )
        tally = Tally(settings.metrics, "valid")
        progress.begin(1, "valid", 0, tally)
        measured = loop.validation(programs, model, batches, settings.seed, tally)
        with _keeping_random_state(), progress.shown(), contextlib.closing(measured):
            for done, *_ in measured:
                progress.advance(done)
        return tally.results()

    def best(self) -> M:
        """The model of the best epoch by `monitor`, as `valid()`."""
        if self._running:
            self._running[1].writer.wait()
        folder = self._folder or self._directory
        if folder is None or not (folder / run.BEST).exists():
            raise ArgumentError("Learner.best: no epoch has finished yet. Call fit first.")
        return record.load(folder / run.BEST, like=self._initial.valid())

    def _train(
        self, training: loop.Loop[M], folder: run.Run, progress: Progress, opening: list[str]
    ) -> None:
        def report(line: str) -> None:
            folder.log(line)
            progress.display.say(line)

        self._running = training, folder
        self._latest = self._initial  # until the end, so as not to hold on to old weights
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

    def _warn_if_finished(self, state: Checkpoint[M], monitor: Monitor) -> bool:
        if state.epoch >= self._plan.epochs:
            reason, wish = f"has already finished epoch {state.epoch}", "epochs"
        elif not state.batch and self._plan.is_out_of_patience(state.history, monitor):
            reason, wish = f"has already finished early, after epoch {state.epoch}", "patience"
        else:
            return False
        callsite.warn(
            f"the run in {self._directory} {reason}, so nothing is trained. Ask for more {wish}, "
            "or use another directory."
        )
        return True

    def _advice(self, saved: Checkpoint[M], restarted: bool) -> str:
        if not (saved.epoch or saved.batch):
            return "Nothing was trained yet."
        how = "run the same command or code again"
        if not self._names_directory:
            how = f"fit with directory={str(self._directory)!r}"
        if restarted:
            how += ", without restart=True"
        advice = f"The run in {self._directory} is saved after {saved.place}. To continue, {how}."
        return displays.printable(advice)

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
