"""`export.onnx`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from singe.core import extras, files
from singe.core.callsite import warn
from singe.export.labels import Labels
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
    write_onnx(model, path, example_inputs, example_keywords, free_axes, {})


def write_onnx(
    model: Callable[..., Any],
    path: files.PathLike,
    example_inputs: Sequence[Any],
    example_keywords: Mapping[str, Any],
    free_axes: Mapping[str, Sequence[str | None]] | None,
    labels: Labels,
) -> None:
    # Few programs export, so `import singe` doesn't load these.
    from singe.export.example_call import require_model_and_path
    from singe.export.onnx.builder import Port
    from singe.export.onnx.dynamic_axes import general_graph
    from singe.export.onnx.lowering import lowered
    from singe.export.onnx.signature import CallWithAxes
    from singe.export.onnx.writing import write
    from singe.export.tracing import reporting_trace_errors

    require_model_and_path("export.onnx", model, path)
    library = extras.require("onnx", package="onnx", extra="onnx", needed_for="export.onnx")
    call = CallWithAxes("export.onnx", model, example_inputs, example_keywords)
    with gc_paused():
        with reporting_trace_errors(call):
            layout, general = general_graph(call, call.stated(free_axes))
        shapes = call.shapes(layout)
        result = lowered({n: Port(shapes[n], x.dtype) for n, x in call.inputs.items()}, general)
    if result.graph.narrowed:
        warn(
            f"export.onnx: ONNX Runtime has no float64 {', '.join(sorted(result.graph.narrowed))}, "
            "so the graph computes that in float32."
        )
    name = getattr(model, "__name__", type(model).__name__)
    write(library, result, name, labels, Path(files.at_home(path)))
