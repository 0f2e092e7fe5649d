"""Ready architectures."""

__all__: list[str] = []
