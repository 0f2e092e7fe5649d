"""The files of a C library and of a WebAssembly module."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from singe.backends.numpy import NumpyBackend
from singe.compiler.cpu.target import Target
from singe.compiler.standalone import Standalone, compile_standalone
from singe.core import files
from singe.core.errors import ArgumentError
from singe.export.errors import ExportError
from singe.export.example_call import ExampleCall, require_model_and_path
from singe.export.labels import Labels
from singe.export.standalone import javascript, targets, wasm_linking
from singe.export.standalone.archive import archive
from singe.export.standalone.header import header
from singe.export.standalone.recording import TracedModel, record
from singe.graph.node import gc_paused

_WASM_BYTES = 2**31
"""Of memory. Past this, some engines can't grow it."""


def write_c(
    model: Callable[..., Any],
    folder: files.PathLike,
    examples: Sequence[Any],
    name: str,
    target: str | None,
    labels: Labels,
) -> list[Path]:
    _check_arguments("export.c", model, folder, name)
    full_name, machine = targets.named(target)
    recording, entry = record(ExampleCall("export.c", model, examples, {})), f"{name}_run"
    code, workspace = _compiled(recording, entry, machine)
    text = header(name, recording.interface, labels, workspace, full_name)
    library = archive(code, entry, is_apple="apple" in machine.triple)
    return _write(folder, {f"{name}.h": text.encode(), f"lib{name}.a": library})


def write_wasm(
    model: Callable[..., Any],
    folder: files.PathLike,
    examples: Sequence[Any],
    name: str,
    labels: Labels,
) -> list[Path]:
    _check_arguments("export.wasm", model, folder, name)
    wasm_linking.require_linker()
    recording = record(ExampleCall("export.wasm", model, examples, {}))
    code, workspace = _compiled(recording, "run", targets.WASM)
    interface = recording.interface
    if (size := len(code) + workspace + sum(x.bytes for x in interface.ports)) > _WASM_BYTES:
        raise ExportError(
            f"export.wasm: a call needs {size:,} bytes of memory, and the limit is "
            f"{_WASM_BYTES:,}. Export it with smaller inputs."
        )
    # A browser's cache may pair the ES module with the .wasm file of an earlier export.
    digest = hashlib.sha256(repr((interface, workspace, labels)).encode()).hexdigest()[:16]
    contents = {
        f"{name}.wasm": wasm_linking.linked(code, "run", digest),
        f"{name}.mjs": javascript.module(name, digest, interface, labels, workspace).encode(),
        f"{name}.d.mts": javascript.declarations(interface, labels).encode(),
    }
    return _write(folder, contents)


def _check_arguments(exporter: str, model: object, folder: object, name: object) -> None:
    require_model_and_path(exporter, model, folder)
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name)):
        raise ArgumentError(
            f"{exporter}: name must be an ASCII letter and then up to 63 letters, digits and "
            f"underscores, since it names files and functions. Got {name!r}."
        )


def _compiled(recording: TracedModel, entry: str, target: Target) -> Standalone:
    with gc_paused():
        return compile_standalone(recording.graph, recording.weights, entry, target, NumpyBackend())


def _write(folder: files.PathLike, contents: Mapping[str, bytes]) -> list[Path]:
    placed = {Path(files.at_home(folder), name): content for name, content in contents.items()}
    files.write_together(placed)
    return list(placed)
