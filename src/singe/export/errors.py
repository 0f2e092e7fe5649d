"""What an export raises when a model has no faithful graph."""

from singe.core.errors import SingeError


class ExportError(SingeError, ValueError):
    """A model does something that the exported graph could not do."""
