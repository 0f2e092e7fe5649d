"""`pad`, with PyTorch's arguments."""

from collections.abc import Sequence

from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape
from singe.graph.free_sizes import within_limit
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import padding

BORDER_MODES: dict[str, padding.PadMode] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}
"""PyTorch's names for the modes that copy their border from the input, and NumPy's for each."""
_MODES: dict[str, padding.PadMode] = {"constant": "constant", **BORDER_MODES}


@explain_keywords
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pad as PyTorch does: `pad` has (before, after) for the last axis, then the previous one.

    A negative width crops. As in PyTorch, "reflect" and "replicate" take their border from the
    input before it is cropped, and "circular" from the cropped input.
    """
    checks.tensors("pad", input)
    if mode not in _MODES:
        raise ArgumentError(f"pad: mode must be one of {tuple(_MODES)}, got {mode!r}.")
    if value and mode != "constant":
        raise ArgumentError(f"pad: value needs mode='constant', not {mode!r}.")
    if not isinstance(pad, Sequence) or len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ShapeError(
            f"pad: {pad} doesn't fit shape {input.shape}. Give two widths an axis, last axis first."
        )
    widths = [checks.size("pad", "each width", width) for width in pad]
    pairs = [(0, 0)] * (input.ndim - len(pad) // 2)
    pairs += reversed(list(zip(widths[::2], widths[1::2], strict=True)))
    border = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode in ("reflect", "replicate"):
        return _cut(padding.pad(input, border, _MODES[mode]), pairs, pad, input.shape)
    kept = _cut(input, pairs, pad, input.shape)
    return padding.pad(kept, border, _MODES[mode], constant_values=value or None)


def _cut(x: Tensor, pairs: padding.Widths, pad: Sequence[int], shape: Shape) -> Tensor:
    """Crop `x` by the negative widths. `pad` and `shape` are for the error message."""
    kept = []
    for size, (before, after) in zip(x.shape, pairs, strict=True):
        start, stop = max(-before, 0), size if after >= 0 else size + after
        if not within_limit(start, stop):
            raise ShapeError(f"pad: {pad} cuts more than there is of shape {shape}.")
        kept.append(slice(start, stop))
    return x[tuple(kept)]
