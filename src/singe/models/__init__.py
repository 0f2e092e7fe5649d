"""Published architectures, with the parameter paths of their published weights."""

from singe.models.bert import Bert, BertConfig
from singe.models.gpt2 import Gpt2, Gpt2Config
from singe.models.loading import pretrained
from singe.models.resnet import ResNet, resnet18, resnet50

__all__ = [
    "Bert",
    "BertConfig",
    "Gpt2",
    "Gpt2Config",
    "ResNet",
    "pretrained",
    "resnet18",
    "resnet50",
]
