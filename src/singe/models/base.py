"""What every published architecture has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Self

from singe import nn
from singe.core.errors import ArgumentTypeError
from singe.core.files import PathLike
from singe.module.sealing import sealed

Task = Literal["classify", "tag"]
Settings = dict[str, Any]
"""The contents of a `config.json`."""


class PublishedModel(nn.Module):
    """A model that other libraries know too."""

    def save_pretrained(self, folder: PathLike) -> None:
        """Write a folder that `models.pretrained` and transformers (or timm) load.

        LoRA adapters are merged in, and the tokenizer and preprocessor files of the model's source
        are copied. A change of structure that the format cannot hold raises, naming its path.
        """
        from singe.models import saving  # which imports every architecture

        saving.save(self, folder)

    def _with_head(self, task: Task, labels: list[str], settings: Settings) -> PublishedModel:
        """The model with a new head, which gives a logit for each label."""
        raise NotImplementedError

    def _with_attributes(self, attributes: Mapping[str, Any]) -> Self:
        """As `replace`, but they need not exist yet."""
        mode, held = self._split()
        return self._join(mode, held | {name: sealed(x, name) for name, x in attributes.items()})

    def _check_config(self, config: object, expected: type) -> None:
        if not isinstance(config, expected):
            raise ArgumentTypeError(
                f"{type(self).__name__}: expected a models.{expected.__name__}, got "
                f"{type(config).__name__}. For published weights, use "
                "models.pretrained(name_or_folder)."
            )
