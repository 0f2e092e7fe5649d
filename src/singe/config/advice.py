"""Suggestions for error messages about a wrong name or value."""

from __future__ import annotations

import difflib
import enum
import re
import typing
from collections.abc import Iterable
from typing import Any

from singe.core.dtypes import DTYPES, DType

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LONGEST = 100


def nearest(wrong: object, names: Iterable[str]) -> str | None:
    by_folded = {_folded(name): name for name in names}
    text = _folded(str(wrong)[:_LONGEST])
    if close := difflib.get_close_matches(text, by_folded, n=1):
        return by_folded[close[0]]
    initials = "".join(word[:1] for word in text.split("_"))
    return by_folded.get(initials) if len(initials) > 1 else None  # lr for learning_rate


def _folded(name: str) -> str:
    return re.sub(r"[-\s]", "_", name.strip().lower())


def for_name(wrong: object, names: list[str]) -> str:
    if (name := nearest(wrong, names)) is not None:
        return f"Did you mean {name!r}?"
    return f"Use one of: {', '.join(names)}." if names else "It takes none."


def for_value(value: Any, hint: Any) -> str:
    """Advice on a value of the wrong type, or "" if there is none."""
    if not isinstance(value, str):
        return ""
    kinds = (hint, *typing.get_args(hint))
    if names := [name for kind in kinds for name in _names_of(kind)]:
        return for_name(value, names)
    is_number = (int in kinds or float in kinds) and _NUMBER.fullmatch(value.strip()[:_LONGEST])
    if is_number or (bool in kinds and value in ("true", "false")):
        return "Write it without quotes."
    return ""


def _names_of(hint: Any) -> list[str]:
    if hint is DType:
        return list(DTYPES)
    choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
    if isinstance(hint, enum.EnumType):
        choices = tuple(member.value for member in hint.__members__.values())  # type: ignore[var-annotated]
    return [choice for choice in choices if isinstance(choice, str)]
