"""The devices: `numpy`, `cpu` and `torch`."""
