"""The settings of `singe train`. Flags override a config file, which overrides the defaults."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Literal, get_args

from singe.backends import devices
from singe.cli import arguments, fine_tuning
from singe.cli.classifier import MAX_SIDE
from singe.cli.recipes import RECIPES, ModelName
from singe.cli.sources import DOWNLOADS, is_data_folder
from singe.cli.tables import options
from singe.core.errors import ArgumentError

Task = Literal["classify", "regress"]

_USUAL_MODEL: ModelName = "convnet"
_FOR_IMAGES = ("model", "pretrained", "weights", "image_size")
_FOR_BOTH = ("data", "epochs", "batch_size", "lr", "seed", "device", "out")


class Settings(options.Reading):
    """The keys of a config file. None means a default that depends on the model and the data."""

    data: str | None = None
    model: ModelName | None = None
    pretrained: bool = False
    weights: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int = 42
    image_size: int | None = None
    device: str | None = None
    out: str | None = None
    target: str | None = None
    task: Task | None = None
    ignore: tuple[str, ...] | None = None
    categorical: tuple[str, ...] | None = None
    numeric: tuple[str, ...] | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epochs", "batch_size", "lr", "image_size", "patience"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ArgumentError(f"{name} must be above 0 and finite, got {value}.")
        if (self.image_size or 0) > MAX_SIDE:
            raise ArgumentError(f"image_size must be at most {MAX_SIDE}, got {self.image_size}.")
        for name in ("data", "weights", "out"):
            if getattr(self, name) == "":
                raise ArgumentError(f"{name} must be a path, got an empty name.")

    @property
    def image_model(self) -> ModelName:
        return self.model or _USUAL_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, whole, default = parser.add_argument, arguments.positive, Settings()
    add(
        "data",
        nargs="?",
        type=arguments.path,
        metavar="DATA",
        help="a CSV or JSON Lines file, a folder with a subfolder of images for each class, a "
        f"folder of IDX files, or {' or '.join(DOWNLOADS)} to download (default: 5,000 bundled "
        "MNIST digits)",
    )
    add("--epochs", type=whole, metavar="N", help="default: chosen for the data")
    add("--batch-size", type=whole, metavar="N", help="default: chosen for the data")
    add("--lr", type=float, metavar="RATE", help="the learning rate (default: the model's)")
    add("--seed", type=int, metavar="N", help=f"default: {default.seed}")
    add("--device", metavar="D", help=f"one of {', '.join(devices.NAMES)} (default: cpu)")
    add("--config", type=arguments.path, metavar="FILE", help="these settings in JSON or TOML")
    add(
        "--out",
        type=arguments.path,
        metavar="DIR",
        help="the run's folder (default: one in runs/, named after the data and the settings)",
    )
    _add_for_images(parser)
    _add_for_tables(parser)
    options.add_arguments(parser)


def _add_for_images(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for images").add_argument
    add("--model", choices=RECIPES, help=f"default: {_USUAL_MODEL}")
    add(
        "--pretrained",
        action=argparse.BooleanOptionalAction,
        help=f"fine-tune {fine_tuning.MODEL} from the weights {fine_tuning.PUBLISHED}",
    )
    add(
        "--weights",
        type=arguments.path,
        metavar="DIR",
        help="with --pretrained, a folder to take the weights from in place of the Hub",
    )
    add("--image-size", type=arguments.positive, metavar="N", help="scale images to N by N pixels")


def _add_for_tables(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for a table").add_argument
    add("--target", metavar="COLUMN", help="the column to predict")
    add(
        "--task",
        choices=get_args(Task),
        help="default: classify if the target is text or repeats a few whole numbers",
    )
    for flag, meaning in {
        "--ignore": "to leave out, such as ids",
        "--categorical": "to read as categories, whatever they look like",
        "--numeric": "to read as numbers, even with leading zeros",
    }.items():
        add(flag, action="append", metavar="COLUMN,...", help=f"columns {meaning}")
    add(
        "--patience",
        type=arguments.positive,
        metavar="N",
        help="stop after N epochs without progress (default: only if --epochs is not given)",
    )


def chosen(flags: argparse.Namespace) -> Settings:
    settings = Settings() if flags.config is None else _from_file(Path(flags.config))
    merged = settings.replace(**arguments.given(flags, Settings))
    # Checked after merging, since one setting may come from the file and the other from a flag.
    if flags.pretrained is False and flags.weights is None:
        merged = merged.replace(weights=None)
    usual = Settings().to_dict()
    changed = [name for name, value in merged.to_dict().items() if value != usual[name]]
    (_check_for_images if merged.target is None else _check_for_table)(merged, changed)
    return merged


def _check_for_images(merged: Settings, changed: list[str]) -> None:
    if merged.data is not None and merged.data not in DOWNLOADS and Path(merged.data).is_file():
        raise ArgumentError(
            f"{merged.data} is a file. For a table, name the column to predict with --target. "
            "For images, give the folder that holds them."
        )
    if unfit := [name for name in changed if name not in _FOR_IMAGES + _FOR_BOTH]:
        raise ArgumentError(f"--{unfit[0]} applies only to a table, which needs --target.")
    if merged.pretrained and merged.model != fine_tuning.MODEL:
        raise ArgumentError(
            f"{merged.image_model} has no pretrained weights. Give --model {fine_tuning.MODEL}."
        )
    if merged.weights is not None and not merged.pretrained:
        raise ArgumentError("--weights applies only with --pretrained.")


def _check_for_table(merged: Settings, changed: list[str]) -> None:
    if merged.data is None:
        raise ArgumentError("--target needs a table, as in `singe train houses.csv --target rent`.")
    path = Path(merged.data)
    if path.is_dir() or (merged.data in DOWNLOADS and not path.exists()):
        raise ArgumentError(
            f"--target names a column, but {path} is not a table. Give a CSV or JSON Lines file, "
            "or leave --target out to train on images."
        )
    if unfit := [name for name in changed if name in _FOR_IMAGES]:
        raise ArgumentError(f"--{unfit[0].replace('_', '-')} applies only to images, not a table.")


def _from_file(path: Path) -> Settings:
    """Load a config file. Paths in it are relative to the file, not to the working directory."""
    settings = Settings.load(path)
    folders = {"out": settings.out, "data": settings.data, "weights": settings.weights}
    if settings.data in DOWNLOADS and not is_data_folder(path.parent / settings.data):
        del folders["data"]
    return settings.replace(
        **{key: str(path.parent / arguments.path(name)) for key, name in folders.items() if name}
    )
