"""Residual networks for images, with the parameter paths of timm and torchvision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from singe import nn
from singe.config import Config
from singe.core.errors import ArgumentError
from singe.models import transformer_parts as parts
from singe.models.base import PublishedModel, Settings, Task
from singe.models.images import check_images
from singe.tensor import checks
from singe.tensor.base import Tensor

_STAGE_WIDTHS = (64, 128, 256, 512)


class ResNetConfig(Config):
    """The keys of transformers' `config.json` for a ResNet. The defaults are ResNet-50's."""

    model_type: Literal["resnet"] = "resnet"
    num_channels: int = 3
    embedding_size: int = 64
    hidden_sizes: tuple[int, ...] = (256, 512, 1024, 2048)
    depths: tuple[int, ...] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: parts.Activation = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False

    def __post_init__(self) -> None:
        parts.check_sizes(self, "num_channels", "embedding_size")
        if not self.depths or len(self.depths) != len(self.hidden_sizes):
            raise ArgumentError(
                f"ResNetConfig: depths={self.depths} and hidden_sizes={self.hidden_sizes} need an "
                "entry each for every stage."
            )
        narrowest = Bottleneck.expansion if self.layer_type == "bottleneck" else 1
        for depth, width in zip(self.depths, self.hidden_sizes, strict=True):
            checks.integer("ResNetConfig", "each of depths", depth, least=1)
            checks.integer("ResNetConfig", "each of hidden_sizes", width, least=narrowest)

    def init(self, num_classes: int | None = None) -> ResNet:
        """A `ResNet` with random weights. Without `num_classes`, its `fc` changes nothing."""
        return ConfiguredResNet(self, num_classes)


def usual_config(depths: Sequence[int], bottleneck: bool) -> ResNetConfig:
    """The config of `ResNet(depths, bottleneck=bottleneck)`."""
    expansion = Bottleneck.expansion if bottleneck else 1
    return ResNetConfig(
        embedding_size=_STAGE_WIDTHS[0],
        hidden_sizes=tuple(width * expansion for width in _STAGE_WIDTHS),
        depths=tuple(depths),
        layer_type="bottleneck" if bottleneck else "basic",
    )


def _activated(owner: nn.Module, x: Tensor) -> Tensor:
    """`hidden_act`, which follows the stem and each residual sum. ReLU needs no attribute."""
    y: Tensor = getattr(owner, "activation", nn.relu)(x)
    return y


def _keep_activation(owner: nn.Module, config: ResNetConfig) -> None:
    if config.hidden_act != "relu":
        owner.activation = parts.ACTIVATIONS[config.hidden_act]()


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

    def __init__(self, config: ResNetConfig, inputs: int, width: int, stride: int) -> None:
        _keep_activation(self, config)
        self.conv1 = _convolution(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _convolution(width, width, 3)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = _downsample(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = nn.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        return _activated(self, y + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(nn.Module):
    """A 3x3 convolution between two 1x1 ones, added to their input."""

    expansion = 4

    def __init__(self, config: ResNetConfig, inputs: int, outputs: int, stride: int) -> None:
        _keep_activation(self, config)
        width = outputs // self.expansion
        # The paper strides in conv1. Most published weights were trained with it in conv2.
        first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
        self.conv1 = _convolution(inputs, width, 1, first)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _convolution(width, width, 3, second)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _convolution(width, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = _downsample(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = nn.relu(self.bn1(self.conv1(x)))
        y = nn.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return _activated(self, y + (x if self.downsample is None else self.downsample(x)))


class ResNet(PublishedModel):
    """A residual network: images [batch, 3, height, width] -> logits [batch, num_classes].

    `depths` counts the blocks of each of the four stages. Images may have any size.
    """

    layer1: nn.Sequential
    layer2: nn.Sequential
    layer3: nn.Sequential
    layer4: nn.Sequential

    def __init__(
        self, depths: Sequence[int], *, bottleneck: bool = False, num_classes: int = 1000
    ) -> None:
        counts = checks.sizes("ResNet", depths, least=1)
        if len(counts) != len(_STAGE_WIDTHS):
            raise ArgumentError(f"ResNet: depths needs a count for each of 4 stages, got {depths}.")
        classes = checks.integer("ResNet", "num_classes", num_classes, least=1)
        self._build(usual_config(counts, bottleneck), classes)

    def _build(self, config: ResNetConfig, classes: int | None) -> None:
        _keep_activation(self, config)
        block = Bottleneck if config.layer_type == "bottleneck" else BasicBlock
        channels = config.embedding_size
        self.conv1 = _convolution(config.num_channels, channels, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(channels)
        stages = zip(config.depths, config.hidden_sizes, strict=True)
        for number, (count, width) in enumerate(stages, 1):
            stride = 2 if number > 1 or config.downsample_in_first_stage else 1
            first = block(config, channels, width, stride)
            others = (block(config, width, width, 1) for _ in range(count - 1))
            setattr(self, f"layer{number}", nn.Sequential(first, *others))
            channels = width
        self.fc = nn.Identity() if classes is None else nn.Linear(channels, classes)

    def _stages(self) -> list[nn.Sequential]:
        return [self.layer1, self.layer2, self.layer3, self.layer4]

    def _config(self) -> ResNetConfig:
        """The nearest config, even if stages were replaced."""
        depths = [len(x) or 1 if isinstance(x, nn.Sequential) else 1 for x in self._stages()]
        return usual_config(depths, any(isinstance(x, Bottleneck) for x in self.modules().values()))

    def _with_head(self, task: Task, labels: list[str], settings: Settings) -> ResNet:
        head = nn.Linear(self._config().hidden_sizes[-1], len(labels))
        return self._with_attributes({"fc": head, "labels": labels})

    def features(self, images: Tensor) -> Tensor:
        """The input of `fc`: [batch, 3, height, width] -> [batch, 512], or 2048 if bottleneck."""
        check_images("ResNet", images, self.conv1.in_channels)
        x = _activated(self, self.bn1(self.conv1(images)))
        x = nn.max_pool2d(x, 3, stride=2, padding=1)
        for stage in self._stages():
            x = stage(x)
        pooled: Tensor = x.mean((2, 3))
        return pooled

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.features(images))
        return logits


class ConfiguredResNet(ResNet):
    """A `ResNet` with the stages of a config, from `layer1` on."""

    def __init__(self, config: ResNetConfig, num_classes: int | None) -> None:
        if num_classes is not None:
            num_classes = checks.integer("ResNet", "num_classes", num_classes, least=1)
        self.config = config
        self._build(config, num_classes)

    def _stages(self) -> list[nn.Sequential]:
        return [getattr(self, f"layer{n + 1}") for n in range(len(self.config.depths))]

    def _config(self) -> ResNetConfig:
        return self.config


def resnet18(num_classes: int = 1000) -> ResNet:
    """ResNet-18, with random weights."""
    return ResNet((2, 2, 2, 2), num_classes=num_classes)


def resnet50(num_classes: int = 1000) -> ResNet:
    """ResNet-50, with random weights."""
    return ResNet((3, 4, 6, 3), bottleneck=True, num_classes=num_classes)
