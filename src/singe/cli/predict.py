"""`singe predict`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from singe.cli import arguments, trained
from singe.cli.messages import print_error, print_line
from singe.cli.tables import options, predicting
from singe.core.errors import ArgumentError, FileError
from singe.tensor.ops import creation
from singe.train.run.store import LAST

SUMMARY = "Print the class of each image, or CSV with a prediction for each row of a table."

_BATCH_SIZE = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=arguments.path,
        metavar="RUN",
        help="a folder from `singe train`, or weights in it, such as RUN/best.safetensors",
    )
    parser.add_argument(
        "inputs",
        type=arguments.path,
        nargs="+",
        metavar="IMAGE_OR_TABLE",
        help="image files, or one table, as the run was trained on",
    )
    parser.add_argument(
        "--out",
        type=arguments.path,
        metavar="FILE",
        help="for a table, the CSV file to write (default: standard output)",
    )
    options.add_arguments(parser)


def run(flags: argparse.Namespace) -> bool:
    """Whether every input could be read."""
    reading = arguments.given(flags, options.Reading)
    loaded = trained.load(Path(flags.run), image_weights=LAST)
    if isinstance(loaded.model, trained.ImageModel):
        if unfit := [*reading, *(["out"] if flags.out else [])]:
            raise ArgumentError(f"--{unfit[0]} is for tables, but {flags.run} classifies images.")
        return _classify(loaded.model, flags.inputs)
    if len(flags.inputs) > 1:
        raise ArgumentError(f"{flags.run} takes one table, but got {len(flags.inputs)} files.")
    out = None if flags.out is None else Path(flags.out)
    predicting.predict(loaded, flags.inputs[0], options.Reading(**reading), out)
    return True


def _classify(model: trained.ImageModel, images: Sequence[str]) -> bool:
    described, printed = model.described, 0
    for start in range(0, len(images), _BATCH_SIZE):
        paths, pixels = [], []
        for path in images[start : start + _BATCH_SIZE]:
            try:
                pixels.append(described.read(path))
                paths.append(path)
            except FileError as error:
                print_error(f"error: {error}")
        if paths:
            probabilities = model(creation.tensor(np.stack(pixels))).numpy()
            for path, chances in zip(paths, probabilities, strict=True):
                print_line(path, described.classes[chances.argmax()], f"{chances.max():.4f}")
            printed += len(paths)
    return printed == len(images)
