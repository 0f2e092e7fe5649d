"""The `torch` devices: PyTorch's kernels beneath singe's own autodiff. This imports PyTorch."""

from singe.backends.torch.hardware import available, open_device

__all__ = ["available", "open_device"]
