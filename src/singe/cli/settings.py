"""The settings of `singe train`. Flags override a config file, which overrides the defaults."""

from __future__ import annotations

import argparse
import dataclasses
import math
from pathlib import Path

from singe.backends import devices
from singe.cli import arguments, fine_tuning
from singe.cli.classifier import MAX_SIDE
from singe.cli.recipes import RECIPES, USUAL_EPOCHS, ModelName
from singe.cli.sources import DOWNLOADS, is_data_folder
from singe.config import Config
from singe.core.errors import ArgumentError


class Settings(Config):
    """The keys of a config file. None means a default that depends on the model and the data."""

    data: str | None = None
    model: ModelName = "convnet"
    pretrained: bool = False
    weights: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int = 42
    image_size: int | None = None
    device: str | None = None
    out: str | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "lr", "image_size"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ArgumentError(f"{name} must be above 0 and finite, got {value}.")
        if (self.image_size or 0) > MAX_SIDE:
            raise ArgumentError(f"image_size must be at most {MAX_SIDE}, got {self.image_size}.")
        for name in ("data", "weights", "out"):
            if getattr(self, name) == "":
                raise ArgumentError(f"{name} must be a folder, got an empty name.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, whole, default = parser.add_argument, arguments.positive, Settings()
    add(
        "data",
        nargs="?",
        type=arguments.path,
        metavar="DATA",
        help="a folder with a subfolder of images for each class, a folder of IDX files, or "
        f"{' or '.join(DOWNLOADS)} to download (default: 5,000 bundled MNIST digits)",
    )
    add("--model", choices=RECIPES, help=f"default: {default.model}")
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
    add("--epochs", type=whole, metavar="N", help=f"default: {USUAL_EPOCHS}, more for few images")
    add("--batch-size", type=whole, metavar="N", help="default: the model's, less for few images")
    add("--lr", type=float, metavar="RATE", help="the learning rate (default: the model's)")
    add("--seed", type=int, metavar="N", help=f"default: {default.seed}")
    add("--image-size", type=whole, metavar="N", help="scale images to N by N pixels")
    add("--device", metavar="D", help=f"one of {', '.join(devices.NAMES)} (default: cpu)")
    add("--config", type=arguments.path, metavar="FILE", help="these settings in JSON or TOML")
    add(
        "--out",
        type=arguments.path,
        metavar="DIR",
        help="the run's folder (default: one in runs/, named after the data and the settings)",
    )


def chosen(flags: argparse.Namespace) -> Settings:
    settings = Settings() if flags.config is None else _from_file(Path(flags.config))
    given = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Settings)}
    merged = settings.replace(**{name: value for name, value in given.items() if value is not None})
    # Checked after merging, since one setting may come from the file and the other from a flag.
    if merged.pretrained and merged.model != fine_tuning.MODEL:
        raise ArgumentError(
            f"{merged.model} has no pretrained weights. Give --model {fine_tuning.MODEL}."
        )
    if flags.pretrained is False and flags.weights is None:
        return merged.replace(weights=None)
    if merged.weights is not None and not merged.pretrained:
        raise ArgumentError("--weights applies only with --pretrained.")
    return merged


def _from_file(path: Path) -> Settings:
    """Load a config file. Paths in it are relative to the file, not to the working directory."""
    settings = Settings.load(path)
    folders = {"out": settings.out, "data": settings.data, "weights": settings.weights}
    if settings.data in DOWNLOADS and not is_data_folder(path.parent / settings.data):
        del folders["data"]
    return settings.replace(
        **{key: str(path.parent / arguments.path(name)) for key, name in folders.items() if name}
    )
