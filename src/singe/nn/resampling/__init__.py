"""Resizing, and sampling at given coordinates."""

from singe._moved import forwarding

__getattr__ = forwarding(__name__)
