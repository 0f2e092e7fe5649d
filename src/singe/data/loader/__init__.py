"""The `DataLoader`, with its threads and worker processes."""

from singe._moved import forwarding

__getattr__ = forwarding(__name__)
