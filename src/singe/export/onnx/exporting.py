"""`export.onnx`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from singe.core import extras, files
from singe.core.callsite import warn
from singe.core.errors import ArgumentTypeError, TraceError
from singe.export.errors import ExportError
from singe.graph.node import gc_paused


def onnx(
    model: Callable[..., Any],
    path: files.PathLike,
    *example_inputs: Any,
    free_axes: Mapping[str, Sequence[str | None]] | None = None,
    **example_keywords: Any,
) -> None:
    """Write `model.valid()` as an ONNX file with a free batch size.

    A model's method or a function of tensors will do too. The examples are the arguments of one
    call. Their tensors and NumPy arrays become the graph's inputs, named after the parameters of
    `forward`, and all other arguments are fixed. The batch is the first axis. `free_axes` says
    otherwise for an input, with a name or None for each axis:
    `{"ids": ("batch", "length"), "mask": ()}`. What has no faithful graph raises `ExportError`.
    """
    # Few programs export, so `import singe` doesn't load these.
    from singe.export.onnx.builder import Port
    from singe.export.onnx.dynamic_axes import general_graph
    from singe.export.onnx.lowering import lowered
    from singe.export.onnx.signature import ExampleCall
    from singe.export.onnx.writing import write

    if not callable(model) or isinstance(model, type) or not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(
            "export.onnx: expected a model, a path and example inputs, in that order, got "
            f"{type(model).__name__} and {type(path).__name__}."
        )
    library = extras.require("onnx", package="onnx", extra="onnx", needed_for="export.onnx")
    call = ExampleCall(model, example_inputs, example_keywords)
    with gc_paused():
        try:
            layout, general = general_graph(call, call.stated(free_axes))
        except TraceError as error:
            cause = str(error).removeprefix("jit: ")
            raise ExportError(f"export.onnx traces the model as jit does, and {cause}") from error
        shapes = call.shapes(layout)
        result = lowered({n: Port(shapes[n], x.dtype) for n, x in call.inputs.items()}, general)
    if result.graph.narrowed:
        warn(
            f"export.onnx: ONNX Runtime has no float64 {', '.join(sorted(result.graph.narrowed))}, "
            "so the graph computes that in float32."
        )
    name = getattr(model, "__name__", type(model).__name__)
    write(library, result, name, Path(files.at_home(path)))
