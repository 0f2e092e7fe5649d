"""`singe train`."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from singe import data, nn, train
from singe.backends import devices
from singe.cli import fine_tuning, run_folder, settings, sources
from singe.cli.classifier import Classifier, Training
from singe.cli.messages import mute, print_line
from singe.cli.recipes import RECIPES, Recipe, epochs_for
from singe.cli.tables import training as tables
from singe.cli.training_data import TrainingData
from singe.tensor.base import Tensor
from singe.tensor.random import stream
from singe.train.distributed import group
from singe.train.metrics.monitor import History

SUMMARY = "Train on images or on a table. The same command again continues its run."

add_arguments = settings.add_arguments


def run(flags: argparse.Namespace) -> bool:
    chosen = settings.chosen(flags)
    processes = group.current()
    if processes.rank:
        mute()
    with processes.guard():
        device = devices.backend_of(chosen.device).device
        devices.set_default_device(device)
        if chosen.target is None:
            _train(chosen, device, is_first=processes.rank == 0)
        else:
            tables.train(chosen, device, processes)
    return True


def _train(chosen: settings.Settings, device: str, is_first: bool) -> None:
    # Only rank 0 needs pretrained weights, since it broadcasts its model. A continued run needs
    # none.
    is_fine_tuning, weights = chosen.pretrained and is_first, None
    if is_fine_tuning and (chosen.weights or not run_folder.may_hold_fine_tuning(chosen.out)):
        weights = fine_tuning.load(chosen.weights)  # to fail before the images are read
    source = _source(chosen)
    wanted = _describe(chosen, source, device, weights)
    folder = _default_folder(wanted) if chosen.out is None else Path(chosen.out)
    if is_fine_tuning and weights is None and not run_folder.has_checkpoint(folder):
        weights = fine_tuning.load(None)
    stream.seed(chosen.seed)
    model = wanted.build() if weights is None else weights.model
    if chosen.pretrained:
        model = fine_tuning.prepared(model, len(wanted.classes))

    with run_folder.claimed(folder, wanted) if is_first else contextlib.nullcontext():
        for note in source.notes:
            print_line(note)
        print_line(
            f"Training {wanted.title} ({model.num_params():,} parameters) on {device}: "
            f"{len(source.train.labels):,} training and {len(source.valid.labels):,} validation "
            f"images in {len(source.classes)} classes, {wanted.images}."
        )
        last = _fit(model, wanted, _recipe(chosen), source, folder)[-1]
    split, name = ("valid", "Validation") if "valid/accuracy" in last else ("train", "Training")
    print_line(f"{name} accuracy {last[f'{split}/accuracy']:.2%}. The run is in {folder}.")


def _default_folder(wanted: Classifier) -> Path:
    identity = wanted.to_dict()
    name = Path(identity["training"].pop("data")).name
    return run_folder.default_for(name, wanted.title, identity)


def _recipe(chosen: settings.Settings) -> Recipe:
    return fine_tuning.RECIPE if chosen.pretrained else RECIPES[chosen.image_model]


def _source(chosen: settings.Settings) -> TrainingData:
    recipe = _recipe(chosen)
    if chosen.pretrained:
        source = sources.load(chosen.data, chosen.image_size or recipe.side, crop=fine_tuning.CROP)
        return source._replace(mean=fine_tuning.MEAN, std=fine_tuning.STD)
    source = sources.load(chosen.data, chosen.image_size, recipe.side)
    if recipe.needs_colour and len(source.mean) == 1:
        return source._replace(mean=source.mean * 3, std=source.std * 3)
    return source


def _describe(
    chosen: settings.Settings,
    source: TrainingData,
    device: str,
    weights: fine_tuning.Weights | None,
) -> Classifier:
    recipe, count = _recipe(chosen), len(source.train.labels)
    origin = fine_tuning.PUBLISHED if weights is None else weights.identity
    batch_size = chosen.batch_size or recipe.batch_size_for(count)
    return Classifier(
        model=chosen.image_model,
        classes=tuple(source.classes),
        size=source.size,
        crop=fine_tuning.CROP if chosen.pretrained else None,
        mean=source.mean,
        std=source.std,
        training=Training(
            data=source.name,
            fingerprint=source.fingerprint(),
            pretrained=origin if chosen.pretrained else None,
            epochs=chosen.epochs or epochs_for(count, batch_size),
            batch_size=batch_size,
            lr=chosen.lr or recipe.lr,
            seed=chosen.seed,
            device=device,
        ),
    )


def _fit(
    model: nn.Module, wanted: Classifier, recipe: Recipe, source: TrainingData, folder: Path
) -> History:
    # Inside the compiled step, so that the images stay in memory as bytes.
    def step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> train.Output:
        return train.classify(model, (wanted.standardise(batch[0]), batch[1]))

    training = wanted.training
    learner = train.Learner(
        model,
        recipe.rule(lr=training.lr),
        step=step,
        epochs=training.epochs,
        metrics=[train.Accuracy()],
        directory=folder,
        seed=training.seed,
    )
    learner.fit(*_loaders(source, training, recipe))
    return learner.history


def _loaders(
    source: TrainingData, training: Training, recipe: Recipe
) -> tuple[data.DataLoader, data.DataLoader | None]:
    size = training.batch_size
    shuffled = data.DataLoader(
        source.dataset(source.train),
        size,
        shuffle=True,
        seed=training.seed,
        workers=recipe.workers,
        drop_last=recipe.drops_last_of(len(source.train.labels), size),
    )
    valid = data.DataLoader(source.dataset(source.valid), size, workers=recipe.workers)
    return shuffled, valid if len(valid) else None
