"""Parsing the command line, and turning every expected failure into one line."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from singe._version import __version__
from singe.cli import train
from singe.core.errors import SingeError

# The last two are what a shell reports for a process that the signal ended.
_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = _Parser(prog="singe", description="Train neural networks with compiled steps.")
    parser.add_argument("--version", action="version", version=f"singe {__version__}")
    train.add_command(parser.add_subparsers(title="commands", metavar="COMMAND", required=True))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the encoding
    try:
        arguments = parser.parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_args, **_kwargs: _tell(f"warning: {message}")
            arguments.run(arguments)
        sys.stdout.flush()
    except _UsageError as error:
        _tell(f"error: {error}")
        return _MISUSED
    except KeyboardInterrupt as interrupt:
        _tell(f"interrupted. {interrupt}")
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output once more on its way out, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _tell("stopped, because the output was closed.")
        return _PIPE_CLOSED
    except (SingeError, OSError) as error:
        _tell(f"error: {error}")
        return _FAILED
    except MemoryError as error:
        _tell(f"error: out of memory. {error}")
        return _FAILED
    return 0


def _tell(message: str) -> None:
    """One line on standard error. A file's name must not be able to control the terminal."""
    line = " ".join(part.strip() for part in message.splitlines())
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    try:
        print(f"singe: {shown}", file=sys.stderr, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
