"""Errors that end a run."""

from singe.core.errors import FileError, SingeError


class Diverged(SingeError, FloatingPointError, ValueError):
    """The loss is no longer finite. The run's checkpoints are from before that."""


class RunConflict(FileError, ValueError):
    """The directory holds files that this run can neither resume from nor overwrite."""

    def __str__(self) -> str:
        return f"{self.args[0]} Use another directory, or fit(..., restart=True) to move it aside."
