"""The random stream, and the tensors drawn from it."""
