"""Heads that label a text, or each of its tokens."""

from __future__ import annotations

from typing import NamedTuple

from singe import nn
from singe.models import transformer_parts as parts
from singe.models.base import PublishedModel, Settings, Task
from singe.models.tokens import Tokens
from singe.tensor.base import Tensor


class HeadRecipe(NamedTuple):
    backbone: TextModel
    """With the parts that the head needs, and without those that it makes needless."""
    layers: dict[str, nn.Module]
    """What comes before the last Linear layer."""
    width: int
    std: float
    bias: bool = True


class TextModel(PublishedModel):
    """A model that gives each token a state, on which a head can be put."""

    def _head_recipe(self, task: Task, settings: Settings) -> HeadRecipe:
        raise NotImplementedError

    def _token_states(self, ids: Tokens, mask: Tokens | None, **options: Tokens) -> Tensor:
        states: Tensor = self(ids, mask, **options)
        return states

    def _summary(self, states: Tensor, ids: Tokens, mask: Tokens | None, pad: int | None) -> Tensor:
        """What stands for a whole text: [batch, length, width] -> [batch, width]."""
        return states[:, 0]

    def _with_head(self, task: Task, labels: list[str], settings: Settings) -> TextClassifier:
        recipe = self._head_recipe(task, settings)
        return TextClassifier(recipe, task, labels, settings.get("pad_token_id"))


class TextClassifier(PublishedModel):
    """Ids [batch, length] -> logits [batch, labels], or [batch, length, labels] for tags.

    `models.pretrained` makes one when given a `task`. The inputs are those of `backbone`, and
    `labels` names the logits. The head is `pre_classifier` and then the Linear layer `classifier`.
    """

    def __init__(
        self, recipe: HeadRecipe, task: Task, labels: list[str], pad_token_id: int | None
    ) -> None:
        self.backbone = recipe.backbone
        self.pre_classifier = nn.Sequential(recipe.layers)
        self.classifier = parts.linear(recipe.width, len(labels), recipe.std, recipe.bias)
        self.task = task
        self.labels = labels
        self.pad_token_id = pad_token_id

    @property
    def config(self) -> object:
        """The backbone's config."""
        return getattr(self.backbone, "config", None)

    def forward(
        self,
        ids: Tokens,
        attention_mask: Tokens | None = None,
        token_type_ids: Tokens | None = None,
        *,
        position_ids: Tokens | None = None,
    ) -> Tensor:
        options = {"token_type_ids": token_type_ids, "position_ids": position_ids}
        given = {name: x for name, x in options.items() if x is not None}
        x = self.backbone._token_states(ids, attention_mask, **given)
        if self.task == "classify":
            x = self.backbone._summary(x, ids, attention_mask, self.pad_token_id)
        logits: Tensor = self.classifier(self.pre_classifier(x))
        return logits


def head_dropout(settings: Settings, default: float) -> nn.Dropout:
    rate = settings.get("classifier_dropout")
    return nn.Dropout(default if rate is None else rate)
