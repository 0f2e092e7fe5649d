"""The `Learner`."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Generic, Literal, TypeVar

from singe import record
from singe.core import callsite
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.core.files import PathLike
from singe.data import DataLoader
from singe.module import Module
from singe.optim import Rule
from singe.tensor import checks, logic, stream
from singe.train import display as displays
from singe.train import programs, run, setup
from singe.train.checkpoints import Checkpoint
from singe.train.errors import Diverged
from singe.train.metrics import Loss, Metric
from singe.train.programs import Step
from singe.train.status import Status
from singe.train.tally import History, Monitor, Tally

M = TypeVar("M", bound=Module)


class Learner(Generic[M]):
    """Trains a model with compiled steps, shows progress, and keeps a run that can be continued.

    `step(model, batch)` returns an `Output` or a `TrainOutput`. `valid_step` defaults to it, and
    is given `model.valid()`. `directory` is the run; None makes a new folder under `runs/`. The
    last `keep` checkpoints are kept, and the best by `monitor`, a key of the history such as
    "valid/accuracy". `seed` fixes the steps' random draws.
    """

    def __init__(
        self,
        model: M,
        rule: Rule,
        *,
        step: Step,
        valid_step: Step | None = None,
        epochs: int = 1,
        metrics: Iterable[Metric] = (),
        directory: PathLike | None = None,
        seed: int = 0,
        keep: int = 2,
        monitor: str | None = None,
        jit: bool = True,
        display: Literal["auto", "dashboard", "plain", "none"] = "auto",
    ) -> None:
        _require("model", model, isinstance(model, Module), "an nn.Module")
        _require("rule", rule, isinstance(rule, Rule), "a rule such as optim.Adam(), before init")
        _require("step", step, callable(step), "a function")
        _require("valid_step", valid_step, valid_step is None or callable(valid_step), "a function")
        _require("directory", directory, isinstance(directory, str | os.PathLike | None), "a path")
        _require("jit", jit, isinstance(jit, bool), "True or False")
        if display not in displays.CHOICES:
            choices = ", ".join(map(repr, displays.CHOICES))
            raise ArgumentError(f"Learner: display must be one of {choices}, got {display!r}.")
        self._initial = model
        self._latest: M = model
        self._rule = rule
        self._step = step
        self._valid_step = step if valid_step is None else valid_step
        self._epochs = checks.integer("Learner", "epochs", epochs, least=1)
        self._metrics = _with_loss(metrics)
        self._directory = None if directory is None else Path(directory)
        self._seed = checks.integer("Learner", "seed", seed)
        self._keep = checks.integer("Learner", "keep", keep, least=1)
        self._monitor = None if monitor is None else _monitor_of(monitor, self._metrics)
        self._jit = jit
        self._display = display
        self._history: History = []

    @property
    def history(self) -> History:
        """A dict per finished epoch, such as {"epoch": 1, "train/loss": 0.4}."""
        return [dict(entry) for entry in self._history]

    @property
    def directory(self) -> Path | None:
        """The run's folder. If none was given, the first `fit` makes one."""
        return self._directory

    def fit(
        self,
        train_loader: DataLoader,
        valid_loader: DataLoader | None = None,
        *,
        restart: bool = False,
    ) -> M:
        """Train until the run has `epochs` epochs, and return the last model as `valid()`.

        A run that exists is continued, unless its set-up differs. `restart` moves it aside.
        """
        _check_loader("train_loader", train_loader)
        if valid_loader is not None:
            _check_loader("valid_loader", valid_loader)
        monitor = self._monitor_given(valid_loader)
        model = self._initial.train()
        current = setup.describe(
            model, self._rule, self._seed, monitor.key, train_loader, valid_loader
        )
        state = Checkpoint(model, self._rule.init(model), step=0, history=[])
        self._directory = self._directory or run.new_folder()
        folder = run.Run(self._directory, self._keep, monitor)

        with folder.locked(), self._session() as display:

            def report(line: str) -> None:
                folder.log(line)
                display.say(line)

            aside = folder.move_aside() if restart else None
            state = folder.open(current, state)
            self._latest, self._history = state.model, state.history
            status = self._status(self._epochs, train_loader, valid_loader, monitor.key)
            display.start(status)
            if aside:
                report(f"Moved the earlier run to {aside}.")
            if state.epoch >= self._epochs:
                callsite.warn(
                    f"the run in {self._directory} has already finished epoch {state.epoch}, so "
                    "nothing is trained. Ask for more epochs, or use another directory."
                )
            elif state.epoch:
                report(f"Continuing the run in {self._directory} after epoch {state.epoch}.")
            else:
                report(f"Starting a run in {self._directory}.")

            update = programs.for_training(self._step, self._metrics, self._jit)
            validate = programs.for_validation(self._valid_step, self._metrics, self._jit)
            while state.epoch < self._epochs:
                started, label = time.monotonic(), f"epoch {state.epoch + 1}/{self._epochs}"
                status.epoch = state.epoch + 1
                state = self._train_epoch(update, state, train_loader, display, status)
                if valid_loader is not None:
                    tally = self._validate(validate, state.model, valid_loader, display, status)
                    _require_finite(tally, "validation loss", "after", state.step, state.epoch)
                    state.history[-1] |= tally.results()
                folder.commit(state)
                self._latest, self._history = state.model, state.history
                results = {key: x for key, x in state.history[-1].items() if key != "epoch"}
                seconds = time.monotonic() - started
                line = f"{label}  {displays.format_results(results)}  {seconds:.1f}s"
                status.history = state.history
                folder.log(line)
                display.epoch_ended(line)
        return self._latest.valid()

    def evaluate(self, loader: DataLoader) -> dict[str, float]:
        """The metrics of the last model on a loader, such as {"valid/loss": 0.3}."""
        _check_loader("loader", loader)
        validate = programs.for_validation(self._valid_step, self._metrics, self._jit)
        with self._session() as display:
            status = self._status(0, None, loader, "valid/loss")
            display.start(status)
            return self._validate(validate, self._latest, loader, display, status).results()

    def best(self) -> M:
        """The model of the best epoch by `monitor`, as `valid()`."""
        if self._directory is None or not (self._directory / run.BEST).exists():
            raise ArgumentError("Learner.best: no epoch has finished yet. Call fit first.")
        return record.load(self._directory / run.BEST, like=self._initial.valid())

    def _status(
        self, epochs: int, train: DataLoader | None, valid: DataLoader | None, monitor: str
    ) -> Status:
        splits = ("train", "valid")
        better = {f"{s}/{m.name}": m.higher_is_better for s in splits for m in self._metrics}
        sizes = len(train or ()), len(valid or ())
        return Status(epochs, *sizes, better, monitor, self._history, str(self._directory or ""))

    def _train_epoch(
        self,
        update: programs.Update,
        state: Checkpoint[M],
        loader: DataLoader,
        display: displays.Display,
        status: Status,
    ) -> Checkpoint[M]:
        model, optimizer = programs.donatable((state.model, state.optimizer))
        epoch, step, tally = state.epoch + 1, state.step, Tally(self._metrics, "train")
        status.split, status.done = "train", 0
        status.results = status.recent = tally.results
        with contextlib.closing(loader.epoch(epoch)) as batches:
            for done, batch in enumerate(batches, 1):
                step += 1
                stream.set_state(stream.derived("train", self._seed, step))
                model, optimizer, measures = update(model, optimizer, batch)
                tally.add(measures)
                _require_finite(tally, "loss", "at", step, epoch)
                status.done = done
                display.update()
        _require_finite_weights(model, step, epoch)
        history = [*state.history, {"epoch": epoch, **tally.results()}]
        return Checkpoint(model, optimizer, step, history)

    def _validate(
        self,
        validate: programs.Validate,
        model: M,
        loader: DataLoader,
        display: displays.Display,
        status: Status,
    ) -> Tally:
        """Always on the same batches and draws, so that epochs can be compared."""
        model, tally = model.valid(), Tally(self._metrics, "valid")
        status.split, status.done = "valid", 0
        status.results = status.recent = tally.results
        with contextlib.closing(loader.epoch(1)) as batches:
            for done, batch in enumerate(batches, 1):
                stream.set_state(stream.derived("valid", self._seed, done))
                tally.add(validate(model, batch))
                status.done = done
                display.update()
        return tally

    @contextlib.contextmanager
    def _session(self) -> Iterator[displays.Display]:
        """A display. Afterwards the terminal and the caller's random state are as they were."""
        random_state, display, outcome = stream.state(), displays.choose(self._display), "failed"
        try:
            yield display
            outcome = "finished"
        finally:
            display.close(outcome)
            stream.set_state(random_state)

    def _monitor_given(self, valid_loader: DataLoader | None) -> Monitor:
        if self._monitor is None:
            return Monitor("train/loss" if valid_loader is None else "valid/loss", False)
        if valid_loader is None and self._monitor.key.startswith("valid/"):
            raise ArgumentError(f"Learner.fit: monitor={self._monitor.key!r} needs a valid_loader.")
        return self._monitor


def _require_finite(tally: Tally, name: str, when: str, step: int, epoch: int) -> None:
    if not math.isfinite(tally.total_loss):
        raise Diverged(
            f"the {name} is {tally.total_loss} {when} step {step}, in epoch {epoch}. "
            "Lower the learning rate, and look for NaN in the data."
        )


def _require_finite_weights(model: Module, step: int, epoch: int) -> None:
    """A step's loss shows the damage of the step before, so the last step needs this."""
    for path, param in model.parameters().items():
        if not param.frozen and not logic.isfinite(param).all():
            raise Diverged(
                f"{path} is no longer finite after step {step}, in epoch {epoch}. "
                "Lower the learning rate, and look for NaN in the gradients."
            )


def _require(role: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise ArgumentTypeError(f"Learner: {role} must be {expected}, got {found}.")


def _check_loader(role: str, loader: DataLoader) -> None:
    _require(role, loader, isinstance(loader, DataLoader), "a singe.data.DataLoader")
    if not len(loader):
        raise ArgumentError(
            f"Learner: {role} gives no batch: it has {len(loader.dataset)} items, "
            f"batch_size={loader.batch_size} and drop_last={loader.drop_last}."
        )


def _with_loss(metrics: Iterable[Metric]) -> tuple[Metric, ...]:
    _require("metrics", metrics, isinstance(metrics, Iterable), "a list")
    by_name: dict[str, Metric] = {"loss": Loss()}
    for metric in metrics:
        parts = ("name", "higher_is_better", "measure", "compute")
        whole = not isinstance(metric, type) and all(hasattr(metric, part) for part in parts)
        _require("each metric", metric, whole, f"an object with {', '.join(parts)}")
        if metric.name in by_name and type(metric) is not Loss:
            raise ArgumentError(f"Learner: two metrics are called {metric.name!r}.")
        by_name[metric.name] = metric
    return tuple(by_name.values())


def _monitor_of(key: str, metrics: Iterable[Metric]) -> Monitor:
    choices = {f"{split}/{m.name}": m for m in metrics for split in ("valid", "train")}
    if not isinstance(key, str) or key not in choices:
        raise ArgumentError(f"Learner: monitor must be one of {', '.join(choices)}, got {key!r}.")
    return Monitor(key, choices[key].higher_is_better)
