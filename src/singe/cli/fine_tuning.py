"""`--pretrained`: the weights to start from, the images that they expect, and how to tune them."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path
from typing import NamedTuple

from singe import models, nn, optim
from singe.cli.recipes import RECIPES, ModelName
from singe.core.errors import FileError, FormatError
from singe.core.extras import MissingExtraError
from singe.data.sources.download import DownloadError

MODEL: ModelName = "resnet18"
PUBLISHED = "timm/resnet18.a1_in1k"
# Copied from the published config.json, so that a run can be continued without that file.
CROP = 0.95
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_HEAD = "fc"
_HEAD_LR_SCALE = 10
_WARMUP = 16


def _rule(lr: float) -> optim.Rule:
    # Unlike cosine decay, this needs no total of steps, so a finished run can get more epochs.
    schedule = optim.Noam(d_model=1, warmup=_WARMUP, factor=lr * math.sqrt(_WARMUP))
    return optim.Adam(lr=schedule, groups={_HEAD: {"lr_scale": _HEAD_LR_SCALE}})


RECIPE = RECIPES[MODEL]._replace(rule=_rule, lr=3e-4, batch_size=16)


class Weights(NamedTuple):
    model: models.ResNet
    identity: str
    """The published name, or a hash that does not depend on where a folder is."""


def load(folder: str | None) -> Weights:
    """Load the weights from a folder, or else from the Hub or its cache."""
    if folder is None:
        return Weights(_published(), PUBLISHED)
    if not Path(folder).is_dir():
        raise FileError(f"--weights must be a folder with config.json and weights, got {folder}.")
    model = models.pretrained(Path(folder))
    if not _is_resnet18(model):
        raise FormatError(f"{folder} holds another model than {MODEL}.")
    digest = hashlib.sha256()
    for values in (x.numpy() for x in model.tensors().values()):
        digest.update(values.astype(values.dtype.newbyteorder("<")).tobytes())
    return Weights(model, f"sha256:{digest.hexdigest()}")


def prepared(model: nn.Module, classes: int) -> nn.Module:
    """The model with a new head, and with batch norm frozen at its published statistics.

    Small batches give poor statistics, and these would also vary with the number of processes.
    """
    assert isinstance(model, models.ResNet)
    # A random head would send random gradients into the backbone.
    head = nn.Linear(model.layer4[-1].bn2.num_features, classes).map(lambda _, x: nn.init.zeros(x))
    norms = [path for path, part in model.modules().items() if isinstance(part, nn.BatchNorm2d)]
    return model.replace({_HEAD: head}).train().freeze(*norms)


def _published() -> models.ResNet:
    way_out = f"give --weights a folder with the config.json and model.safetensors of {PUBLISHED}."
    try:
        model: models.ResNet = models.pretrained(PUBLISHED)
    except MissingExtraError as error:
        raise MissingExtraError(
            f"--pretrained needs singe's hub extra. Run `pip install huggingface_hub`, or {way_out}"
        ) from error
    except DownloadError as error:
        failure = error.__cause__ or error
        cause = str(failure.__cause__ or failure).strip().rstrip(".")
        raise DownloadError(
            f"--pretrained cannot download its weights: {cause}. Check the connection, or {way_out}"
        ) from error
    return model


def _is_resnet18(model: nn.Module) -> bool:
    if type(model) is not models.ResNet:  # transformers' ResNet may have any widths
        return False
    return [len(s) for s in (model.layer1, model.layer2, model.layer3, model.layer4)] == [2] * 4
