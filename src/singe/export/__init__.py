"""Writing a model in a form that runs without singe."""

from singe.export.errors import ExportError
from singe.export.onnx.exporting import onnx

__all__ = ["ExportError", "onnx"]
