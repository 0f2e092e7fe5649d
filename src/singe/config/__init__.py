"""Typed, frozen settings that can be saved and loaded."""

from singe.config.base import Config

__all__ = ["Config"]
