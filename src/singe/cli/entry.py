"""Parsing the command line, and turning every failure into one line."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from singe._version import __version__
from singe.cli import export, inspect, predict, train
from singe.cli.messages import print_error, print_note
from singe.core.errors import SingeError

# Exit statuses. The last two are the shell's values for death by SIGINT and by SIGPIPE.
_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        try:
            return _run(argv)
        finally:
            _flush()
    except _UsageError as error:
        print_error(f"error: {error}")
        return _MISUSED
    except KeyboardInterrupt as interrupt:
        print_note(f"interrupted. {interrupt}".strip())
        return _INTERRUPTED
    except BrokenPipeError:
        return _PIPE_CLOSED
    except (SingeError, OSError) as error:
        print_error(f"error: {error}")
    except MemoryError as error:
        print_error(f"error: out of memory. {error}")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print_error(
            f"error: unexpected {type(error).__name__}: {error}. For a traceback, run the "
            "command as `python -X dev -m singe ...`."
        )
    return _FAILED


def _run(argv: Sequence[str] | None) -> int:
    parser = _Parser(prog="singe", description="Train neural networks with compiled steps.")
    parser.add_argument("--version", action="version", version=f"singe {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    modules = {"train": train, "predict": predict, "export": export, "inspect": inspect}
    for name, command in modules.items():
        own = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        command.add_arguments(own)
        own.set_defaults(command=command.run)
    arguments = parser.parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_args, **_kwargs: print_note(f"warning: {message}")
        return 0 if arguments.command(arguments) else _FAILED


def _flush() -> None:
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        # Python flushes once more on its way out, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
