"""`singe inspect`."""

from __future__ import annotations

import argparse
from pathlib import Path

from singe.cli import arguments, record_report, run_report

SUMMARY = "Show a record's tensors, or a run's curves, settings and checkpoints."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=arguments.path,
        metavar="FILE_OR_RUN",
        help="a file that singe.load reads, or a run's folder",
    )


def run(flags: argparse.Namespace) -> bool:
    path = Path(flags.path)
    (run_report if path.is_dir() else record_report).show(path)
    return True
