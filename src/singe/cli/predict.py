"""`singe predict`."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from singe import nn, record
from singe.cli import arguments, classifier
from singe.cli.classifier import Classifier
from singe.cli.messages import print_error, print_line
from singe.core.errors import FileError
from singe.tensor.ops import creation
from singe.train.run.store import LAST

SUMMARY = "Print each image's path, class and probability, separated by tabs."

_BATCH_SIZE = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=arguments.path,
        metavar="RUN",
        help="a folder from `singe train`, or weights in it, such as RUN/best.safetensors",
    )
    parser.add_argument("images", type=arguments.path, nargs="+", metavar="IMAGE")


def run(flags: argparse.Namespace) -> bool:
    """Whether every image could be read."""
    described, model = _load(Path(flags.run))
    printed = 0
    for start in range(0, len(flags.images), _BATCH_SIZE):
        paths, pixels = [], []
        for path in flags.images[start : start + _BATCH_SIZE]:
            try:
                pixels.append(described.read(path))
                paths.append(path)
            except FileError as error:
                print_error(f"error: {error}")
        if paths:
            logits = model(described.standardise(creation.tensor(np.stack(pixels))))
            for path, chances in zip(paths, nn.softmax(logits).numpy(), strict=True):
                print_line(path, described.classes[chances.argmax()], f"{chances.max():.4f}")
            printed += len(paths)
    return printed == len(flags.images)


def _load(path: Path) -> tuple[Classifier, nn.Module]:
    if not path.exists():
        raise FileError(f"the run {path} does not exist.")
    folder, weights = (path, path / LAST) if path.is_dir() else (path.parent, path)
    if not (folder / classifier.FILE).exists():
        lack = f"has no {classifier.FILE}" if folder == path else "is in no run's folder"
        raise FileError(
            f"{path} {lack}. The first argument must be a run that `singe train` has made."
        )
    described = classifier.read(folder)
    if not weights.exists():
        raise FileError(
            f"{folder} has no {LAST} yet. Let its `singe train` command finish an epoch."
        )
    return described, record.load(weights, like=described.build().valid())
