"""Functions that take a function of tensors and return another."""
