"""The devices: `numpy`, `cpu`, and the backend that records a graph."""
