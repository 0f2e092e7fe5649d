"""The table of published architectures: how each is built, and what its files call things."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from singe.core.errors import ArgumentError
from singe.models import settings as builders
from singe.models import weights
from singe.models.base import PublishedModel, Settings, Task
from singe.models.resnet import resnet18, resnet50
from singe.train.run import store


class Head(NamedTuple):
    suffix: str
    """How the name of transformers' class ends."""
    layers: Mapping[str, str]
    """The name in a file for each layer's path. The last one gives the logits."""

    @property
    def last(self) -> str:
        return list(self.layers)[-1]


class Family(NamedTuple):
    name: str
    """How the names of transformers' classes begin. Empty for timm."""
    prefix: str
    """What precedes the names of the model's weights in a file that also has a head."""
    build: Callable[[Settings], PublishedModel]
    tidy: Callable[[Any, weights.FileWeights, str], PublishedModel]
    heads: Mapping[Task, Head]
    names: Mapping[str, str | Callable[[re.Match[str]], str]] = {}
    """Substitutions that turn a path into its name in a file, in order."""

    def name_of(self, path: str) -> str:
        for pattern, replacement in self.names.items():
            path = re.sub(pattern, replacement, path)
        return path


def _text_heads(classify: Mapping[str, str], tag: str = "classifier") -> dict[Task, Head]:
    return {
        "classify": Head("ForSequenceClassification", classify),
        "tag": Head("ForTokenClassification", {"classifier": tag}),
    }


def _image_heads(path: str, name: str) -> dict[Task, Head]:
    return {"classify": Head("ForImageClassification", {path: name})}


_DISTILBERT_NAMES = {
    r"^encoder\.": "transformer.",
    r"\.self\.(q|k|v)\w+\.": r".\1_lin.",
    r"\.attention\.output\.dense\.": ".attention.out_lin.",
    r"\.attention\.output\.LayerNorm\.": ".sa_layer_norm.",
    r"\.intermediate\.dense\.": ".ffn.lin1.",
    r"\.output\.dense\.": ".ffn.lin2.",
    r"\.output\.LayerNorm\.": ".output_layer_norm.",
}
_RESNET_NAMES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^conv1\.": "embedder.embedder.convolution.",
    r"^bn1\.": "embedder.embedder.normalization.",
    r"^layer(\d+)\.": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.",
    r"\.conv(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.convolution.",
    r"\.bn(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.normalization.",
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}
_ROBERTA = Family(
    "Roberta",
    "roberta.",
    builders.roberta,
    weights.roberta,
    _text_heads({"pre_classifier.dense": "classifier.dense", "classifier": "classifier.out_proj"}),
)
_TIMM = Family("", "", builders.resnet, weights.plain, _image_heads("fc", "fc"))

FAMILIES = {
    "bert": Family(
        "Bert", "bert.", builders.bert, weights.bert, _text_heads({"classifier": "classifier"})
    ),
    "distilbert": Family(
        "DistilBert",
        "distilbert.",
        builders.distilbert,
        weights.bert,
        _text_heads({"pre_classifier.dense": "pre_classifier", "classifier": "classifier"}),
        _DISTILBERT_NAMES,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(name="XLMRoberta"),
    "gpt2": Family(
        "GPT2", "transformer.", builders.gpt2, weights.gpt2, _text_heads({"classifier": "score"})
    ),
    "llama": Family(
        "Llama",
        "model.",
        builders.llama,
        weights.llama,
        _text_heads({"classifier": "score"}, tag="score"),
    ),
    "vit": Family(
        "ViT", "vit.", builders.vit, weights.vit, _image_heads("classifier", "classifier")
    ),
    "resnet": Family(
        "ResNet",
        "resnet.",
        builders.resnet,
        weights.plain,
        _image_heads("fc", "classifier.1"),
        _RESNET_NAMES,
    ),
    "resnet18": _TIMM._replace(build=partial(builders.timm_resnet, resnet18)),
    "resnet50": _TIMM._replace(build=partial(builders.timm_resnet, resnet50)),
}


def family_of(settings: Settings) -> Family:
    if store.VERSION_KEY in settings:
        raise ArgumentError(
            "it is a Learner's, and the run needs it as it is. Fill a model with singe.load(path, "
            "like=model), or save the model and its config in another folder."
        )
    # timm writes the first key, and transformers the second.
    name = settings.get("architecture") or settings.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        classes = settings.get("architectures")
        found = f"the architecture {name!r} is unknown" if name else "no model_type is given"
        raise ArgumentError(
            f"{found}{f' (its classes: {classes})' if classes else ''}. Those known are "
            f"{', '.join(FAMILIES)}."
        )
    # A model with custom code may compute anything, whatever its `model_type` says.
    builders.require(settings, auto_map=None, quantization_config=None)
    return FAMILIES[name]


def classes_of(settings: Settings) -> list[str]:
    """The names of the classes of transformers that wrote the files."""
    classes = settings.get("architectures")
    return [str(name) for name in classes] if isinstance(classes, list) else []
