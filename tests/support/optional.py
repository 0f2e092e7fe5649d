"""Packages that the tests under emulation lack. `conftest.py` skips a test that imports one."""

import importlib
import importlib.util

_NAMES = "torch", "safetensors", "ziglang"
MISSING = [name for name in _NAMES if importlib.util.find_spec(name) is None]
HAS_TORCH = "torch" not in MISSING


class _ImportedOnUse:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")) and MISSING:  # pytest inspects a module's globals
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


# For files in which only some tests need them.
torch = _ImportedOnUse("torch")
safetensors = _ImportedOnUse("safetensors")
safetensors_numpy = _ImportedOnUse("safetensors.numpy")
safetensors_torch = _ImportedOnUse("safetensors.torch")
