"""The `Config` class."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Hashable, Mapping
from typing import Any, NoReturn, Self, dataclass_transform

from singe.core import tree
from singe.core.errors import ArgumentTypeError, FormatError, ImmutableError, SingeError
from singe.core.files import PathLike


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,)
)
class Configurable(tree.Opaque):
    """Tells type checkers that `Config` and its subclasses are frozen dataclasses."""


class Config(Configurable):
    """Settings, declared as annotated class attributes and given by keyword.

    Values are checked against the annotations when the config is built, and never change. A field
    annotated with a config class takes any subclass of it. Define `__post_init__` for further
    checks: it runs after those of the types.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        schema.declare(cls)

    def __init__(self, /, *unnamed: NoReturn, **values: Any) -> None:
        if unnamed:
            names = ", ".join(f"{name}=" for name in schema.hints_of(type(self)))
            raise ArgumentTypeError(f"{type(self).__name__} takes keywords only: {names}.")
        vars(self).update(schema.checked_fields(type(self), values, type(self).__name__))
        self.__post_init__()

    def __post_init__(self) -> None:
        """Override this to validate the values. Their types have already been checked."""

    def replace(self, /, **changes: Any) -> Self:
        """A copy with some fields changed, checked like a new config."""
        return type(self)(**(schema.values_of(self) | changes))

    def save(self, path: PathLike) -> None:
        """Write a `.json` or `.toml` file, atomically."""
        formats.write(path, plain.from_config(self))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a `.json` or `.toml` file. Fields that it leaves out take their defaults."""
        table = formats.read(path)
        try:
            return schema.from_table(cls, table, cls.__name__)
        except (SingeError, TypeError, ValueError) as error:
            raise FormatError(f"{path}: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """The config as plain dicts and lists, as `save` writes it. Use it as record `metadata`."""
        table: dict[str, Any] = json.loads(json.dumps(plain.from_config(self)))
        return table

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. It checks the values as `load` does."""
        if not isinstance(table, Mapping):
            raise ArgumentTypeError(
                f"{cls.__name__}.from_dict takes a dict, got a {type(table).__name__}."
            )
        return schema.from_table(cls, table, cls.__name__)

    def _key(self) -> Hashable:
        return _comparable(tuple(schema.values_of(self).values()))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((type(self), self._key()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in schema.values_of(self).items())
        return f"{type(self).__name__}({fields})"

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise ImmutableError(
            f"a {type(self).__name__} cannot be changed. Use config.replace({name}=...)."
        )

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name)


def _comparable(value: Any) -> Hashable:
    """A hashable key. The order of a dict counts, since the first matching entry may win."""
    if isinstance(value, dict):
        return dict, *((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, float) and math.isnan(value):
        return math.nan  # tuples find one object equal to itself, so a config equals its copy
    key: Hashable = value
    return key


from singe.config import formats, plain, schema  # noqa: E402
