"""Importing an optional dependency."""

import importlib
from typing import Any

from singe.core.errors import SingeError


class MissingExtraError(SingeError, ImportError):
    """A feature needs a package that one of singe's extras installs."""


def require(module: str, *, package: str, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{needed_for} needs {package}, which cannot be imported ({error}). "
            f"Install singe's {extra} extra, or run: pip install {package}"
        ) from error
