"""The texts that `singe export` stores with a model, such as its class names."""

from collections.abc import Mapping, Sequence

Labels = Mapping[str, Sequence[str] | Sequence[Sequence[str]]]
"""Each key is an identifier. A list of lists has one for each column of a table."""


def is_nested(texts: Sequence[object]) -> bool:
    return any(not isinstance(text, str) for text in texts)
