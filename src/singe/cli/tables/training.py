"""`singe train TABLE --target COLUMN`."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from singe import record, tabular
from singe.cli import run_folder
from singe.cli.messages import counted, print_line, shortened
from singe.cli.settings import Settings
from singe.cli.tables import examples
from singe.cli.tables.description import TableRun, TableTraining
from singe.cli.tables.examples import Examples
from singe.cli.tables.table import Table
from singe.config import formats, plain, schema
from singe.data.sources.tables.text import quote
from singe.tabular import recipe
from singe.train.distributed import collectives
from singe.train.distributed.group import ProcessGroup
from singe.train.run import store


def train(chosen: Settings, device: str, processes: ProcessGroup) -> None:
    table = Table(chosen.data or "", chosen)
    source, is_first = examples.take(table, chosen), processes.rank == 0
    fingerprint = source.fingerprint()
    folder = Path(chosen.out or _default_folder(chosen, source.target, fingerprint, device))
    # Only rank 0 needs the folder.
    stored = collectives.broadcast(processes, _stored_recipe(folder) if is_first else None)
    training = tabular.Training(
        source.features,
        source.targets,
        _settings(chosen, stored, len(table)),
        classes=None if source.classes is None else len(source.classes),
        categorical=[name for name, kind in source.kinds.items() if kind == "category"],
        seed=chosen.seed,
    )
    settled = _settled(training)
    wanted = TableRun(
        target=source.target,
        classes=source.classes,
        features=source.kinds,
        missing=chosen.missing or (),
        delimiter=table.delimiter,
        decimal=table.decimal,
        model=_untagged(tabular.Predictor(training.encoding, training.model).describe()),
        training=TableTraining(
            data=str(Path(table.path).absolute()),
            fingerprint=fingerprint,
            epochs=training.epochs,
            patience=settled.n_iter_no_change or training.epochs,
            batch_size=chosen.batch_size,
            lr=chosen.lr,
            seed=chosen.seed,
            device=device,
            recipe=settled.to_dict(),
        ),
    )
    with run_folder.claimed(folder, wanted) if is_first else contextlib.nullcontext():
        if is_first and stored is not None:
            _stretch_schedule(folder, training)
        _announce(wanted, source, training)
        training.fit(training.learner(directory=folder))
        if is_first:
            _report(source, record.load(folder / store.BEST).metadata, folder)


def _default_folder(chosen: Settings, target: str, fingerprint: str, device: str) -> Path:
    """No default is in the hash, so a command finds its run when they have changed."""
    names = "epochs", "patience", "batch_size", "lr", "seed"
    identity = {name: getattr(chosen, name) for name in names}
    name = Path(chosen.data or "").name.partition(".")[0]
    return run_folder.default_for(name, target, identity | {"data": fingerprint, "device": device})


def _stored_recipe(folder: Path) -> dict[str, Any] | None:
    stored = run_folder.begun_in(folder)
    return stored.training.to_dict()["recipe"] if isinstance(stored, TableRun) else None


def _settings(chosen: Settings, stored: dict[str, Any] | None, rows: int) -> tabular.Settings:
    """The flags, over the settings of the run that is continued, or else over the defaults."""
    given = {
        "max_iter": chosen.epochs,
        "n_iter_no_change": chosen.patience or chosen.epochs,
        "batch_size": chosen.batch_size,
        "learning_rate_init": chosen.lr,
    }
    base = tabular.Settings.from_dict(stored or {})
    merged = base.replace(**{name: value for name, value in given.items() if value is not None})
    # Filled in beforehand, so that a continued run is given the very same.
    return merged.replace(
        batch_size=merged.batch_size or recipe.batch_size(merged, rows),
        validation_fraction=recipe.held_out_rows(merged, rows) / rows or None,
    )


def _settled(training: tabular.Training) -> tabular.Settings:
    """The settings, with those that follow from the columns' encoding filled in."""
    settings = training.settings
    return settings.replace(
        max_iter=training.epochs,
        n_iter_no_change=recipe.patience(settings, training.epochs),
        embedding_size=training.model.sizes.embedding_size,
    )


def _untagged(table: dict[str, Any]) -> Any:
    """Without the names of private classes, which a stored run should not depend on."""
    return json.loads(
        json.dumps(table), object_hook=lambda x: {k: v for k, v in x.items() if k != schema.TAG}
    )


def _stretch_schedule(folder: Path, training: tabular.Training) -> None:
    """The rate falls to zero in the last epoch. The learner would refuse a change of that epoch."""
    if not (path := folder / store.CONFIG).exists():
        return
    setup = formats.read(path)
    updates = training.epochs * len(training.train_loader)
    rule = plain.from_config(recipe.rule(training.settings, training.model, updates))
    if isinstance(old := setup.get("rule"), dict) and old.get("lr") != rule["lr"]:
        formats.write(path, setup | {"rule": old | {"lr": rule["lr"]}})


def _announce(wanted: TableRun, source: Examples, training: tabular.Training) -> None:
    task = "Regression" if source.classes is None else "Classification"
    print_line(f"{task} of {quote(source.target)}, {source.reason}.")
    for title, names in wanted.lists():
        print_line(f"  {title} {shortened(names, 300)}")
    model = training.model
    print_line(
        f"Training {counted(model.sizes.members, 'MLP')} ({model.num_params():,} parameters) on "
        f"{wanted.training.device}: {counted(len(source.targets), 'row')}."
    )


def _report(source: Examples, best: dict[str, Any], folder: Path) -> None:
    """The best epoch's score, beside that of a constant prediction."""
    split = "valid" if "valid/loss" in best else "train"
    if source.classes is None:
        unit = abs(source.targets).max()  # squares could overflow
        score = f"RMSE {_amount(best[f'{split}/rmse'])}"
        constant = f"{_amount((source.targets / unit).std() * unit)} for the mean"
    else:
        score = f"accuracy {best[f'{split}/accuracy']:.2%}"
        share = np.bincount(source.targets).max() / len(source.targets)
        constant = f"{share:.2%} for the commonest class"
    if split == "train":
        print_line("There are too few rows to hold any out, so this score is too good.")
    print_line(
        f"{'Held-out' if split == 'valid' else 'Training'} {score} after epoch {best['epoch']}, "
        f"against {constant}. The run is in {folder}."
    )


def _amount(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e12 else f"{value:.4g}"
