"""The limit on nesting in a file, which keeps recursive code from overflowing the stack."""

from typing import Any

LIMIT = 64
TOO_DEEP = f"nests deeper than {LIMIT} levels"


def is_too_deep(value: Any) -> bool:
    """Whether parsed dicts and lists nest deeper than `LIMIT`."""
    level = [value]
    for _ in range(LIMIT + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            x for item in containers for x in (item.values() if isinstance(item, dict) else item)
        ]
    return True
