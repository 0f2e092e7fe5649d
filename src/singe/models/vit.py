"""The vision transformer, with the parameter paths and the config of transformers' files."""

from __future__ import annotations

from typing import Literal

from singe import nn
from singe.config import Config
from singe.core.errors import ArgumentError, ShapeError
from singe.models import transformer_parts as parts
from singe.models.base import PublishedModel, Settings, Task
from singe.models.bert import EncoderConfig, Pooler, SelfAttention, intermediate
from singe.models.images import check_images
from singe.module import Param
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.movement import broadcast_to, concat


class VitConfig(EncoderConfig, Config):
    """The settings of a `Vit`, named as in its `config.json`. The defaults are ViT-B/16's."""

    model_type: Literal["vit"] = "vit"
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    image_size: int | tuple[int, int] = 224
    patch_size: int | tuple[int, int] = 16
    num_channels: int = 3
    qkv_bias: bool = True
    pooler_output_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        parts.check_sizes(self, "num_channels")
        if self.pooler_output_size is not None:
            parts.check_sizes(self, "pooler_output_size")
        sides = zip(_pair(self.patch_size), _pair(self.image_size), strict=True)
        if not all(1 <= patch <= image for patch, image in sides):
            raise ArgumentError(
                f"VitConfig: patch_size={self.patch_size} must be from 1 to "
                f"image_size={self.image_size}."
            )

    def init(self, num_classes: int | None = None) -> Vit:
        """A model with random weights, and with a classifier if `num_classes` is given."""
        return Vit(self, num_classes)


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


class PatchEmbeddings(nn.Module):
    """Images -> [batch, 1 + patches, width]: a learned first token, and one for each patch."""

    def __init__(self, config: VitConfig) -> None:
        width, std, patch = config.hidden_size, config.initializer_range, _pair(config.patch_size)
        rows, columns = (a // b for a, b in zip(_pair(config.image_size), patch, strict=True))
        self.cls_token, self.position_embeddings = (
            Param(nn.init.normal(creation.zeros((1, count, width)), std=std))
            for count in (1, 1 + rows * columns)
        )
        projection = parts.initialized(nn.Conv2d(config.num_channels, width, patch, patch), std)
        self.patch_embeddings = nn.Sequential({"projection": projection})
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.patch_embeddings(images)
        batch, width, rows, columns = maps.shape
        first = broadcast_to(self.cls_token, (batch, 1, width))
        x = concat([first, maps.reshape(batch, width, rows * columns).mT], axis=1)
        y: Tensor = self.dropout(x + self.position_embeddings)
        return y


class VitBlock(nn.Module):
    """BERT's layer with its norms before the sublayers: [batch, length, width] -> the same."""

    def __init__(self, config: VitConfig) -> None:
        width = config.hidden_size

        def output(inputs: int) -> nn.Sequential:
            dense = parts.linear(inputs, width, config.initializer_range)
            dropout = nn.Dropout(config.hidden_dropout_prob)
            return nn.Sequential({"dense": dense, "dropout": dropout})

        self.layernorm_before = nn.LayerNorm(width, config.layer_norm_eps)
        attention = SelfAttention(config, config.qkv_bias)
        self.attention = nn.Sequential({"attention": attention, "output": output(width)})
        self.layernorm_after = nn.LayerNorm(width, config.layer_norm_eps)
        self.intermediate = intermediate(config)
        self.output = output(config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.layernorm_before(x))
        y: Tensor = x + self.output(self.intermediate(self.layernorm_after(x)))
        return y


class Vit(PublishedModel):
    """A vision transformer: images [batch, channels, height, width] -> logits [batch, classes].

    The images have the config's `image_size`. If `classifier` is None, the result is that of
    `features`, and `pooler(states)` gives the pooled output if the weights had a pooler.
    """

    def __init__(self, config: VitConfig, num_classes: int | None = None) -> None:
        self._check_config(config, VitConfig)
        self.config = config
        self.embeddings = PatchEmbeddings(config)
        blocks = (VitBlock(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.Sequential({"layer": nn.Sequential(*blocks)})
        self.layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.pooler = Pooler(config, config.pooler_output_size) if num_classes is None else None
        self.classifier = None if num_classes is None else self._new_classifier(num_classes)

    def features(self, images: Tensor) -> Tensor:
        """The last hidden states, [batch, 1 + patches, hidden_size]. The first is classified."""
        check_images("Vit", images, self.config.num_channels)
        if images.shape[2:] != (size := _pair(self.config.image_size)):
            raise ShapeError(f"Vit: the images are {images.shape[2:]}. Resize them to {size}.")
        states: Tensor = self.layernorm(self.encoder(self.embeddings(images)))
        return states

    def forward(self, images: Tensor) -> Tensor:
        states = self.features(images)
        return states if self.classifier is None else self.classifier(states[:, 0])

    def _new_classifier(self, classes: int) -> nn.Linear:
        count = checks.integer("Vit", "num_classes", classes, least=1)
        return parts.linear(self.config.hidden_size, count, self.config.initializer_range)

    def _with_head(self, task: Task, labels: list[str], settings: Settings) -> Vit:
        head = self._new_classifier(len(labels))
        return self._with_attributes({"pooler": None, "classifier": head, "labels": labels})
