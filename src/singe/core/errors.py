"""Every error derives from `SingeError` and from the builtin that a caller would expect."""


class SingeError(Exception):
    """The base of every error that singe raises on purpose."""


class ArgumentError(SingeError, ValueError):
    """An argument has a value that the call cannot use."""


class ArgumentTypeError(SingeError, TypeError):
    """An argument is the wrong kind of object."""


class ShapeError(SingeError, ValueError):
    """Shapes do not fit the operation or each other."""


class AxisError(ShapeError, IndexError):
    """An axis is out of range. Like NumPy's, it is both a `ValueError` and an `IndexError`."""


class DTypeError(SingeError, TypeError):
    """An element type does not fit the operation."""


class DeviceError(SingeError, ValueError):
    """A device is unknown, or one operation was given tensors on several."""


class OutOfRangeError(SingeError, IndexError, ValueError):
    """An index or a label lies outside its range."""


class GradientError(SingeError, ValueError):
    """A gradient cannot be computed or applied."""


class MissingGradientError(GradientError, KeyError):
    """`Gradients` holds nothing for a tensor."""

    # KeyError would print the message in quotes.
    __str__ = Exception.__str__


class TraceError(SingeError, TypeError):
    """A function does something that cannot be compiled."""


class DonatedError(SingeError, ValueError):
    """A value was read after its memory was donated to a compiled function."""


class ImmutableError(SingeError, TypeError, AttributeError):
    """An attempt to change a value in place."""


class FileError(SingeError, OSError):
    """A file or folder cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder is not there."""


class FormatError(FileError, ValueError):
    """A file is damaged, has an unknown format, or does not match what it is loaded into."""


class SingeWarning(UserWarning):
    """The category of every warning that singe gives."""
