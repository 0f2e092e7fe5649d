"""Writing a model in a form that runs without singe."""

from singe.export.errors import ExportError
from singe.export.onnx.exporting import onnx
from singe.export.standalone.exporting import c, wasm

__all__ = ["ExportError", "c", "onnx", "wasm"]
