"""Attention, position encodings and transformers."""

from singe._moved import forwarding

__getattr__ = forwarding(__name__)
