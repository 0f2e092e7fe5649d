"""`singe export`."""

from __future__ import annotations

import argparse
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from singe import nn
from singe.cli import arguments, trained
from singe.cli.messages import print_line
from singe.cli.tables.description import TableRun
from singe.cli.tables.exporting import RowModel
from singe.core.errors import ArgumentError, FileError
from singe.export.onnx.exporting import write_onnx
from singe.tensor.base import Tensor

if TYPE_CHECKING:
    from singe.export.labels import Labels

SUMMARY = "Write a run's best model as ONNX, a C library or a WebAssembly module."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=arguments.path,
        metavar="RUN",
        help="a folder from `singe train`, or weights in it, such as RUN/model.safetensors",
    )
    parser.add_argument("--format", required=True, choices=["onnx", "c", "wasm"])
    parser.add_argument(
        "--out",
        type=arguments.path,
        required=True,
        metavar="PATH",
        help="the file for onnx, and the folder for c and wasm",
    )
    parser.add_argument(
        "--name", help="for c and wasm, the name in files and functions (default: model)"
    )
    parser.add_argument(
        "--target",
        help="for c, the CPU: x86-64, avx2, avx512 or aarch64 (default: avx2 on x86)",
    )


def run(flags: argparse.Namespace) -> bool:
    for flag, formats in (("name", ["c", "wasm"]), ("target", ["c"])):
        if getattr(flags, flag) is not None and flags.format not in formats:
            raise ArgumentError(f"--{flag} is only for --format {' and '.join(formats)}.")
    model, examples, labels = _for_export(trained.load(Path(flags.run)))
    out, name = Path(flags.out), "model" if flags.name is None else flags.name
    if flags.format == "onnx":
        if out.exists() and (out.suffix != ".onnx" or out.is_dir()):
            raise FileError(f"{out} exists, and is no .onnx file. Give --out another file's name.")
        names = zip(inspect.signature(model.forward).parameters, examples, strict=True)
        free_axes = {own: ["batch"] for own, example in names if example is not None}
        write_onnx(model, out, examples, {}, free_axes, labels)
        written = [out]
    else:
        from singe.export.standalone.writing import write_c, write_wasm  # these load the compiler

        if flags.format == "c":
            written = write_c(model, out, examples, name, flags.target, labels)
        else:
            written = write_wasm(model, out, examples, name, labels)
    for path in written:
        print_line(str(path), f"{path.stat().st_size:,} bytes")
    return True


class _Named(nn.Module):
    """Gives an image model's result a name."""

    def __init__(self, model: trained.ImageModel) -> None:
        self.model = model

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"probabilities": self.model(pixels)}


def _for_export(loaded: trained.Trained) -> tuple[nn.Module, list[Any], Labels]:
    described, model, _ = loaded
    classes = {} if described.classes is None else {"classes": list(described.classes)}
    if isinstance(model, trained.ImageModel):
        shape = 1, len(model.described.mean), *model.described.size
        return _Named(model), [np.zeros(shape, np.uint8)], classes
    assert isinstance(described, TableRun)
    rows = RowModel(model)
    labels = {**classes, "targets": [described.target], "missing": list(described.missing)}
    return rows, rows.examples(), {**labels, **rows.labels()}
