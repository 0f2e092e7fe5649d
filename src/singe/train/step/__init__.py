"""From a user's step and a batch to gradients and an update."""
