"""What a failed check means, as a text that is fixed when the model is exported."""

from __future__ import annotations

import re

from singe.graph.node import Check
from singe.graph.tracing import WrongGuess

_WITNESSES = (1_000_002, 1_000_003, 7_654_321)
"""Stand-ins for the offending value, so that its place in a message shows."""
_NUMBER = re.compile(r"(\d+(?:,\d{3})*)")
_FOLDERS = re.compile(r"(?<= at ).*[/\\](?=[^/\\]+:\d)")


def text_of(check: Check) -> str:
    """The message that `jit` would raise, with N for the offending value, and the line."""
    errors, origin = list(map(check.error, _WITNESSES)), check.failed.origin
    if isinstance(errors[0], WrongGuess):
        sentences = [f"These inputs and the example's take different paths at {errors[0].line}."]
    else:
        sentences = [_common_text(errors), *[f"It is checked at {origin}."] * bool(origin.line)]
    # The author's folders are no business of those who get the model.
    return " ".join(_FOLDERS.sub("", sentence) for sentence in sentences)


def _common_text(errors: list[Exception]) -> str:
    pieces = [_NUMBER.split(str(error)) for error in errors]
    if all(own[::2] == pieces[0][::2] for own in pieces):
        return "".join(x[0] if len(set(x)) == 1 else "N" for x in zip(*pieces, strict=True))
    # The value chooses among messages, which all start with the op.
    return f"{str(errors[0]).partition(':')[0]} failed with {type(errors[0]).__name__}."
