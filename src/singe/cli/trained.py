"""Loading the model of a run of `singe train`, ready for raw inputs."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from singe import nn, record
from singe.cli import descriptions
from singe.cli.classifier import Classifier
from singe.core.errors import FileError, FormatError, SingeError
from singe.tabular import Predictor
from singe.tensor.base import Tensor
from singe.train.run.store import BEST


class ImageModel(nn.Module):
    """uint8 pixels [batch, channels, height, width] -> probabilities [batch, classes]."""

    def __init__(self, described: Classifier, network: nn.Module) -> None:
        self.described, self.network = described, network

    def forward(self, pixels: Tensor) -> Tensor:
        return nn.softmax(self.network(self.described.standardise(pixels)))


class Trained(NamedTuple):
    described: descriptions.Description
    """Its `classes` name the model's probabilities. They are None if it predicts a number."""
    model: ImageModel | Predictor
    """Both scale their inputs. A `Predictor` has a module, `model`, and its inputs' `encoding`."""
    folder: Path


def load(run: Path, image_weights: str = BEST) -> Trained:
    """The best model in a run's folder, or the one in a file of weights in that folder."""
    if not run.exists():
        raise FileError(f"the run {run} does not exist.")
    folder = run if run.is_dir() else run.parent
    if (described := descriptions.read(folder)) is None:
        lack = f"has no {' or '.join(descriptions.FILES)}"
        raise FileError(
            f"{run} {lack if folder == run else 'is not in the folder of a run'}. The first "
            "argument must be a run that `singe train` has made."
        )
    name = image_weights if isinstance(described, Classifier) else BEST
    weights = folder / name if folder == run else run
    if not weights.exists():
        raise FileError(
            f"{folder} has no {name} yet. Let its `singe train` command finish an epoch."
        )
    if isinstance(described, Classifier):
        network = record.load(weights, like=described.build().valid())
        return Trained(described, ImageModel(described, network).valid(), folder)
    try:
        blank = described.untrained()
    except (SingeError, KeyError) as error:
        raise FormatError(f"{descriptions.path_in(folder)} cannot be used: {error}") from error
    model = record.load(weights, like=blank.model)
    return Trained(described, Predictor(blank.encoding, model), folder)
