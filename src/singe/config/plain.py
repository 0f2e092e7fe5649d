"""A config as the dicts, lists, numbers and strings that a file can hold."""

from __future__ import annotations

import dataclasses
import enum
from pathlib import PurePath
from typing import Any

from singe.config import schema
from singe.config.base import Config
from singe.core.dtypes import DType
from singe.core.errors import ArgumentTypeError


class FieldTable(dict[str, Any]):
    """A config's fields. TOML has no None, so it omits a None in the fields `none_by_default`."""

    none_by_default: frozenset[str] = frozenset()


def from_config(config: Config, tagged: bool | None = None, where: str = "") -> FieldTable:
    """`tagged` adds the class's name. It defaults to true if a base class might load the file."""
    cls = type(config)
    if tagged is None:
        tagged = Config not in cls.__bases__
    table = FieldTable({schema.TAG: _tag(cls)} if tagged else {})
    table.none_by_default = frozenset(f.name for f in dataclasses.fields(cls) if f.default is None)
    for name, hint in schema.hints_of(cls).items():
        value, place = getattr(config, name), f"{where or cls.__name__}.{name}"
        is_implied = isinstance(value, Config) and type(value) is hint
        table[name] = from_config(value, False, place) if is_implied else _plain(value, place)
    return table


def _tag(cls: type[Config]) -> str:
    """The class's name, with its module only if a related class has the same name."""
    root: type[Config] = next(
        base for base in cls.__mro__ if Config in base.__bases__ or base is Config
    )
    namesakes = {schema.full_name(c) for c in schema.family(root) if c.__name__ == cls.__name__}
    return cls.__name__ if len(namesakes) == 1 else schema.full_name(cls)


def _plain(value: Any, where: str) -> Any:
    if isinstance(value, Config):
        return from_config(value, True, where)
    if isinstance(value, enum.Enum):
        return _plain(value.value, where)
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        return {str(key): _plain(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple | frozenset):
        items = sorted(value, key=repr) if isinstance(value, frozenset) else value
        return [_plain(item, f"{where}[{index}]") for index, item in enumerate(items)]
    if isinstance(value, DType | PurePath):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise ArgumentTypeError(f"{where} holds a {type(value).__name__}, which cannot be saved.")
