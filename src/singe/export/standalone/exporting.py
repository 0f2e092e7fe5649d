"""`export.c` and `export.wasm`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from singe.core import files


def c(
    model: Callable[..., Any],
    folder: files.PathLike,
    *example_inputs: Any,
    name: str = "model",
    target: str | None = None,
) -> None:
    """Write `model.valid()` as a C library with its weights inside: `model.h` and `libmodel.a`.

    `int model_run(inputs..., outputs..., workspace)` takes arrays of the examples' shapes, and
    returns 0 or an error code. `name` replaces "model" in every name. `target` is "x86-64", "avx2",
    "avx512" or "aarch64", with "-linux", "-macos" or "-windows" for another system than this one.
    The default is "avx2" on x86 and "aarch64" on Arm. What cannot run without Python raises
    `ExportError`.
    """
    from singe.export.standalone.writing import write_c  # which loads the compiler

    write_c(model, folder, example_inputs, name, target, {})


def wasm(
    model: Callable[..., Any], folder: files.PathLike, *example_inputs: Any, name: str = "model"
) -> None:
    """Write `model.valid()` for Node and browsers: `model.wasm`, `model.mjs` and `model.d.mts`.

    After `const model = await load()`, `model.run(...)` takes typed arrays of the examples' sizes,
    and returns one or a list of them. It needs the `wasm` extra, and takes what `export.c` takes.
    """
    from singe.export.standalone.writing import write_wasm

    write_wasm(model, folder, example_inputs, name, {})
