"""Turns a user's step and a batch into gradients and an update."""
