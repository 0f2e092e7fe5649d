"""Published architectures, with the parameter paths of their published weights."""

from singe.models.loading import pretrained
from singe.models.resnet import ResNet, resnet18, resnet50

__all__ = ["ResNet", "pretrained", "resnet18", "resnet50"]
