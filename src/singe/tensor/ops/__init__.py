"""The checked ops, each with its gradient rule."""
