"""Lets the tests run without PyTorch, as they do under emulation. Those that use it are skipped."""

import importlib
import importlib.util
import sys

import pytest

HAS_TORCH = importlib.util.find_spec("torch") is not None


class _SkipOnImport:
    """The last of the import system's finders, so it sees only what the others have not found."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch":
            pytest.skip("needs PyTorch", allow_module_level=True)


def skip_whatever_imports_torch():
    sys.meta_path.append(_SkipOnImport)


class _ImportedOnUse:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") and not HAS_TORCH:  # pytest inspects a module's globals
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


# For files in which only some tests need them.
torch = _ImportedOnUse("torch")
safetensors_torch = _ImportedOnUse("safetensors.torch")
