"""Convolutions and transposed convolutions."""

from singe._moved import forwarding

__getattr__ = forwarding(__name__)
