"""A run's folder: its checkpoints, history, logs and lock."""
