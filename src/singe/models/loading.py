"""`pretrained`: a published model, with its weights."""

from pathlib import Path
from typing import Any

from singe import record
from singe.backends import devices
from singe.config import formats
from singe.core.backend import Array
from singe.core.errors import FormatError, SingeError
from singe.core.files import PathLike, naming
from singe.graph import tracing
from singe.models import published, sources
from singe.record import restore
from singe.record.base import Contents
from singe.record.renaming import Renaming


def pretrained(
    name_or_folder: PathLike, *, revision: str | None = None, device: str | None = None
) -> Any:
    """Load a published `ResNet`, `Bert` or `Gpt2`, as `valid()` and in the default float type.

    Give the name of a model on the Hugging Face Hub, which needs the `hub` extra, or a folder with
    its `config.json` and weights. `revision` is a branch, tag or commit on the Hub. A task-specific
    head on top of `Bert` or `Gpt2` is left out, with a warning.
    """
    backend = devices.backend_of(device)
    folder = sources.locate(name_or_folder, revision)
    settings = formats.read(folder.config_file)
    try:
        # Build the model in a trace, which allocates no weights and uses no random numbers.
        with tracing.Trace(backend).recording():
            architecture = published.architecture_of(settings)
            outline = architecture.build(settings)
    except SingeError as error:
        raise FormatError(f"{folder.name}: config.json: {error}") from error
    files = folder.weight_files()
    weights = _read(files)
    outline = architecture.adapt(outline, weights, str(files[0].parent if files[1:] else files[0]))
    contents = Contents(weights, foreign=True)
    return restore.restore(contents, folder.name, outline, True, Renaming(None)).valid()


def _read(files: list[Path]) -> dict[str, Array]:
    """The arrays of all files. Nothing else holds them, so each is freed once it is converted."""
    weights: dict[str, Array] = {}
    for path in files:
        with naming(path, "read"), path.open("rb") as file:
            if file.peek(16).startswith(b"version https://"):
                raise FormatError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        arrays = record.load(path)._contents.arrays
        if twice := weights.keys() & arrays.keys():
            raise FormatError(f"{path} holds {min(twice)!r}, and so does another shard.")
        weights |= arrays
    return weights
