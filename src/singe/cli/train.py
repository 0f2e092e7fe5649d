"""`singe train`."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from singe import data, nn, train
from singe.backends import devices
from singe.cli import run_folder, settings, sources
from singe.cli.classifier import Classifier, Training
from singe.cli.messages import mute, say
from singe.cli.recipes import RECIPES, epochs_for
from singe.cli.source import Source
from singe.core.errors import FileError
from singe.tensor import stream
from singe.tensor.base import Tensor
from singe.train import group
from singe.train.errors import RunConflict
from singe.train.tally import History

SUMMARY = "Train an image classifier. The same command again continues its run."

add_arguments = settings.add_arguments


def run(flags: argparse.Namespace) -> bool:
    chosen = settings.chosen(flags)
    processes = group.current()
    if processes.rank:
        mute()
    with processes.guard():
        _train(chosen, is_first=processes.rank == 0)
    return True


def _train(chosen: settings.Settings, is_first: bool) -> None:
    device = devices.backend_of(chosen.device).device
    devices.set_default_device(device)
    source = sources.load(chosen.data, chosen.image_size)
    wanted = _describe(chosen, source, device)
    stream.seed(chosen.seed)
    model = wanted.build()
    folder = run_folder.default_for(wanted) if chosen.out is None else Path(chosen.out)

    with run_folder.claimed(folder, wanted) if is_first else contextlib.nullcontext():
        for note in source.notes:
            say(note)
        say(
            f"Training {wanted.model} ({model.num_params():,} parameters) on {device}: "
            f"{len(source.train.labels):,} training and {len(source.valid.labels):,} validation "
            f"images in {len(source.classes)} classes, {wanted.images}."
        )
        last = _fit(model, wanted, source, folder)[-1]
    split, name = ("valid", "Validation") if "valid/accuracy" in last else ("train", "Training")
    say(f"{name} accuracy {last[f'{split}/accuracy']:.2%}. The run is in {folder}.")


def _describe(chosen: settings.Settings, source: Source, device: str) -> Classifier:
    recipe = RECIPES[chosen.model]
    count, _, height, width = source.train.images.shape
    batch_size = chosen.batch_size or recipe.batch_size_for(count)
    return Classifier(
        model=chosen.model,
        classes=tuple(source.classes),
        size=(height, width),
        mean=source.mean,
        std=source.std,
        training=Training(
            data=source.name,
            fingerprint=source.fingerprint(),
            epochs=chosen.epochs or epochs_for(count, batch_size),
            batch_size=batch_size,
            lr=chosen.lr or recipe.lr,
            seed=chosen.seed,
            device=device,
        ),
    )


def _fit(model: nn.Module, wanted: Classifier, source: Source, folder: Path) -> History:
    # Inside the compiled step, so that the images stay in memory as bytes.
    def step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> train.Output:
        return train.classify(model, (wanted.standardise(batch[0]), batch[1]))

    training = wanted.training
    learner = train.Learner(
        model,
        RECIPES[wanted.model].rule(lr=training.lr),
        step=step,
        epochs=training.epochs,
        metrics=[train.Accuracy()],
        directory=folder,
        seed=training.seed,
    )
    try:
        learner.fit(*_loaders(source, wanted))
    except RunConflict as conflict:
        raise FileError(f"{conflict.args[0]} {run_folder.ELSEWHERE}") from conflict
    return learner.history


def _loaders(source: Source, wanted: Classifier) -> tuple[data.DataLoader, data.DataLoader | None]:
    size, workers = wanted.training.batch_size, RECIPES[wanted.model].workers
    shuffled = data.DataLoader(
        data.ArrayDataset(*source.train),
        size,
        shuffle=True,
        seed=wanted.training.seed,
        workers=workers,
        # One image gives batch norm poor statistics, or none. Each epoch leaves out another.
        drop_last=len(source.train.labels) % size == 1,
    )
    valid = data.DataLoader(data.ArrayDataset(*source.valid), size, workers=workers)
    return shuffled, valid if len(valid) else None
