"""Residual networks for images, with the parameter paths of timm and torchvision."""

from collections.abc import Sequence

from singe import nn
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.tensor import checks
from singe.tensor.base import Tensor

_STAGE_WIDTHS = (64, 128, 256, 512)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return layer.map(lambda _, w: nn.init.kaiming_normal(w, mode="fan_out", nonlinearity="relu"))


def _downsample(inputs: int, outputs: int, stride: int) -> nn.Sequential | None:
    """The shortcut's projection, for a block whose input and output shapes differ."""
    if stride == 1 and inputs == outputs:
        return None
    return nn.Sequential(_convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    """Two 3x3 convolutions, added to their input."""

    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1 = _convolution(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _convolution(width, width, 3)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = _downsample(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = nn.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        return nn.relu(y + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(nn.Module):
    """A 3x3 convolution between two 1x1 ones, added to their input."""

    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        outputs = width * self.expansion
        self.conv1 = _convolution(inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width)
        # The paper strides in conv1. The published weights were trained with the stride here.
        self.conv2 = _convolution(width, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _convolution(width, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = _downsample(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = nn.relu(self.bn1(self.conv1(x)))
        y = nn.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return nn.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet(nn.Module):
    """A residual network: images [batch, 3, height, width] -> logits [batch, num_classes].

    `depths` counts the blocks of each of the four stages. Images may have any size.
    """

    def __init__(
        self, depths: Sequence[int], *, bottleneck: bool = False, num_classes: int = 1000
    ) -> None:
        counts = checks.sizes("ResNet", depths, least=1)
        if len(counts) != len(_STAGE_WIDTHS):
            raise ArgumentError(f"ResNet: depths needs a count for each of 4 stages, got {depths}.")
        classes = checks.integer("ResNet", "num_classes", num_classes, least=1)
        block = Bottleneck if bottleneck else BasicBlock
        channels = _STAGE_WIDTHS[0]
        self.conv1 = _convolution(3, channels, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(channels)
        stages = []
        for count, width, stride in zip(counts, _STAGE_WIDTHS, (1, 2, 2, 2), strict=True):
            first = block(channels, width, stride)
            channels = width * block.expansion
            others = (block(channels, width, 1) for _ in range(count - 1))
            stages.append(nn.Sequential(first, *others))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(channels, classes)

    def features(self, images: Tensor) -> Tensor:
        """The input of `fc`: [batch, 3, height, width] -> [batch, 512], or 2048 if bottleneck."""
        checks.tensors("ResNet", images)
        if images.ndim != 4 or images.shape[1] != self.conv1.in_channels:
            raise ShapeError(
                f"ResNet: expected images [batch, {self.conv1.in_channels}, height, width], got "
                f"shape {images.shape}."
            )
        if not images.dtype.is_float:
            raise DTypeError(f"ResNet: the images are {images.dtype}. Give it normalized floats.")
        x = nn.relu(self.bn1(self.conv1(images)))
        x = nn.max_pool2d(x, 3, stride=2, padding=1)
        maps: Tensor = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return maps.mean((2, 3))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.features(images))
        return logits


def resnet18(num_classes: int = 1000) -> ResNet:
    """ResNet-18, with random weights."""
    return ResNet((2, 2, 2, 2), num_classes=num_classes)


def resnet50(num_classes: int = 1000) -> ResNet:
    """ResNet-50, with random weights."""
    return ResNet((3, 4, 6, 3), bottleneck=True, num_classes=num_classes)
