"""`singe train`."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from singe import data, nn, optim, train
from singe.backends import devices
from singe.cli import images
from singe.core.errors import FileError
from singe.models import digits
from singe.tensor import stream
from singe.train.errors import RunConflict

_SEED = 42
_PIXEL_MEAN, _PIXEL_STD = 0.1307, 0.3081  # of MNIST, as in Burn's example


class _Recipe(NamedTuple):
    build: Callable[[tuple[int, int], int], nn.Module]
    rule: optim.Rule
    batch_size: int
    workers: int


_RECIPES = {
    "convnet": _Recipe(digits.convnet, optim.Adam(lr=1e-3), batch_size=64, workers=0),
    "mlp": _Recipe(digits.mlp, optim.SGD(lr=0.055), batch_size=128, workers=8),
}


def add_command(commands: Any) -> None:
    summary = "train an image classifier"
    parser = commands.add_parser("train", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument(
        "data",
        nargs="?",
        type=_path,
        metavar="DATA",
        help="a folder of IDX files (default: 5,000 bundled MNIST digits)",
    )
    parser.add_argument("--model", choices=_RECIPES, default="convnet", help="default: convnet")
    parser.add_argument("--epochs", type=_positive, default=6, metavar="N", help="default: 6")
    parser.add_argument(
        "--device", metavar="D", help=f"one of {', '.join(devices.NAMES)} (default: cpu)"
    )
    parser.add_argument(
        "--out",
        type=_path,
        metavar="DIR",
        help="the run's folder; a run that is there is continued (default: a new one in runs/)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    device = devices.backend_of(arguments.device).device
    devices.set_default_device(device)
    recipe = _RECIPES[arguments.model]
    source = images.bundled() if arguments.data is None else images.from_folder(arguments.data)
    stream.seed(_SEED)
    model = recipe.build(source.size, source.classes)
    for note in source.notes:
        print(note)
    print(
        f"Training {arguments.model} ({model.num_params():,} parameters) on {device}: "
        f"{len(source.train.labels):,} training and {len(source.valid.labels):,} validation "
        f"images in {source.classes} classes."
    )

    learner = train.Learner(
        model,
        recipe.rule,
        step=train.classify,
        epochs=arguments.epochs,
        metrics=[train.Accuracy()],
        directory=arguments.out,
        seed=_SEED,
    )
    try:
        learner.fit(_loader(source.train, recipe, True), _loader(source.valid, recipe, False))
    except RunConflict as conflict:
        raise FileError(f"{conflict.args[0]} Give --out another folder.") from conflict
    except KeyboardInterrupt:
        if not learner.history:
            raise
        raise KeyboardInterrupt(
            f"To continue after epoch {len(learner.history)}, repeat the command with "
            f"--out {shlex.quote(str(learner.directory))}"
        ) from None
    accuracy = learner.history[-1]["valid/accuracy"]
    print(f"Validation accuracy {accuracy:.2%}. The run is in {learner.directory}.")


def _loader(part: images.Part, recipe: _Recipe, shuffle: bool) -> data.DataLoader:
    levels = ((np.arange(256) / 255 - _PIXEL_MEAN) / _PIXEL_STD).astype(np.float32)
    dataset = data.ArrayDataset(levels[part.images[:, None]], part.labels.astype(np.int64))
    return data.DataLoader(
        dataset, recipe.batch_size, shuffle=shuffle, seed=_SEED, workers=recipe.workers
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def _path(text: str) -> Path:
    # An unset shell variable would otherwise mean the current folder.
    if not text:
        raise argparse.ArgumentTypeError("expected a folder, got an empty name")
    return Path(text)
