"""Wrapping an error from a dataset or a batcher, to re-raise it where the loader is iterated."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

from singe.core.errors import SingeError

# Builtin errors keep these outside their __dict__.
_FIELDS = ("errno", "strerror", "filename", "name")


class DatasetError(SingeError):
    """A dataset or a batcher raised. The original error is the cause."""

    _original: type[BaseException] = BaseException

    def __init__(self, message: str) -> None:
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep the nearest picklable class of the original error, and its picklable attributes."""
        original = next(cls for cls in self._original.__mro__ if _survives_pickling(cls))
        attributes = {k: v for k, v in _attributes(self).items() if _survives_pickling(v)}
        return _build, (str(self), original, attributes)


def located(error: BaseException, place: str) -> DatasetError:
    """Wrap an error with `place` in its message. `except` for the original class still matches."""
    original = error._original if isinstance(error, DatasetError) else type(error)
    message = f"{place} raised {original.__name__}"
    with contextlib.suppress(Exception):  # a broken __str__ must not hide the place
        message += f": {error}" if str(error) else ""
    return _build(message, original, _attributes(error))


def _build(message: str, original: type[BaseException], attributes: dict[str, Any]) -> DatasetError:
    # As a StopIteration or a SystemExit, it could end an epoch or the program quietly.
    if issubclass(original, Exception) and not issubclass(
        original, StopIteration | StopAsyncIteration
    ):
        with contextlib.suppress(Exception):  # a class that is final, or has its own __new__
            members = {"_original": original, "__module__": __name__}
            both: DatasetError = type("DatasetError", (DatasetError, original), members)(message)
            for name, value in attributes.items():
                setattr(both, name, value)
            if isinstance(both, SyntaxError):
                both.msg = message  # which tracebacks print instead of str()
            return both
    return DatasetError(message)


def _attributes(error: BaseException) -> dict[str, Any]:
    attributes = dict(vars(error))
    if isinstance(error, OSError | ImportError):
        attributes |= {name: getattr(error, name) for name in _FIELDS if getattr(error, name, None)}
    return attributes


def _survives_pickling(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:  # pickling runs the object's own code
        return False
    return True
