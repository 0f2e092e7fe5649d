"""Reverse-mode differentiation over the tape, and the gradients that it returns."""

from singe._moved import forwarding

__getattr__ = forwarding(__name__)
