"""The `rename` argument of `load`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from singe.core.errors import ArgumentError, ArgumentTypeError

Rename = Mapping[str, str | None]


class Renaming:
    """Regular expressions with their replacements, applied one after another."""

    def __init__(self, rules: Rename | None) -> None:
        if rules is not None and not isinstance(rules, Mapping):
            raise ArgumentTypeError(f"rename must map patterns to replacements, got {rules!r}.")
        self._rules = []
        for pattern, replacement in (rules or {}).items():
            try:
                compiled = re.compile(pattern)
                if replacement is not None:
                    compiled.sub(replacement, "")
            except (re.error, IndexError, TypeError) as error:
                raise ArgumentError(f"rename: {pattern!r} to {replacement!r}: {error}.") from error
            self._rules.append((compiled, replacement))

    def apply(self, paths: Iterable[str]) -> tuple[dict[str, str], set[str]]:
        """A map from new path to old path, and the new paths of the dropped entries."""
        sources: dict[str, str] = {}
        dropped = set()
        for old in paths:
            new, drop = old, False
            for pattern, replacement in self._rules:
                if replacement is None:
                    drop = drop or pattern.search(new) is not None
                else:
                    new = pattern.sub(replacement, new)
            if drop:
                dropped.add(new)
            elif sources.setdefault(new, old) != old:
                raise ArgumentError(f"rename: {sources[new]!r} and {old!r} both become {new!r}.")
        return sources, dropped

    def drops(self, path: str) -> bool:
        return any(new is None and pattern.search(path) for pattern, new in self._rules)
