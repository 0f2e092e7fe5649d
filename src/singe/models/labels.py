"""The names of a head's logits, as callers give them and as a `config.json` holds them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from singe.core.errors import ArgumentError, ArgumentTypeError, FormatError
from singe.models.base import Settings
from singe.tensor import checks

Labels = int | Sequence[str]

KEYS = ("id2label", "label2id", "num_labels", "_num_labels", "label_names", "label_descriptions")
"""The keys under which transformers and timm describe labels."""


def checked(labels: Any) -> int | list[str]:
    if not isinstance(labels, Iterable):
        return checks.integer("pretrained", "labels", labels, least=1)
    names = [] if isinstance(labels, str | Set | Mapping) else list(labels)
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(
            f"pretrained: labels must be a count or a list of names, got {labels!r:.80}."
        )
    return [str(name) for name in names]


def numbered(count: int) -> list[str]:
    """transformers' names for labels that have none."""
    return [f"LABEL_{number}" for number in range(count)]


def for_new_head(labels: int | list[str]) -> list[str]:
    if isinstance(labels, int):
        return numbered(labels)
    if len(set(labels)) < len(labels):
        twice = next(name for name in labels if labels.count(name) > 1)
        raise ArgumentError(f"pretrained: labels has {twice!r} twice. Name each class once.")
    return labels


def stored(settings: Settings, count: int, source: str) -> list[str]:
    """The names for a stored head with this many logits."""
    key = "id2label" if settings.get("id2label") else "label_names"
    table = settings.get(key)
    if not table:
        return numbered(count)
    if isinstance(table, list):
        table = {str(number): name for number, name in enumerate(table)}
    is_complete = isinstance(table, dict) and table.keys() == set(map(str, range(count)))
    if not is_complete or None in table.values():
        raise FormatError(
            f"{source} has a head for {count} labels, so {key} in its config.json must name the "
            f"numbers from 0 to {count - 1}."
        )
    return [str(table[str(number)]) for number in range(count)]


def as_settings(names: Sequence[str]) -> Settings:
    return {
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
    }
