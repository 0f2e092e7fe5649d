"""Transposed convolutions: the gradient of a convolution with respect to its input.

Along each axis a size n becomes
(n - 1) * stride - 2 * padding + dilation * (kernel - 1) + 1 + output_padding.
"""

from collections.abc import Sequence

from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape, StridedSlice, Window
from singe.nn import arguments
from singe.nn.arguments import Sizes, per_axis
from singe.nn.convolution.standard import Filters, check_channels, checked_window, kernel_of
from singe.nn.weights import along_channels, check_operands
from singe.tensor.base import Tensor
from singe.tensor.ops import convolution, movement


@explain_keywords
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """[batch, in, length] and [in, out / groups, kernel] -> [batch, out, new length]."""
    name = "conv_transpose1d"
    window = _window(name, kernel_of(name, weight, 1), stride, padding, dilation, groups)
    return _spread(name, input, weight, bias, window, output_padding)


@explain_keywords
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """[batch, in, height, width] and [in, out / groups, *kernel] -> [batch, out, *new sizes]."""
    name = "conv_transpose2d"
    window = _window(name, kernel_of(name, weight, 2), stride, padding, dilation, groups)
    return _spread(name, input, weight, bias, window, output_padding)


@explain_keywords
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """[batch, in, depth, height, width] and [in, out / groups, *kernel] -> [batch, out, ...]."""
    name = "conv_transpose3d"
    window = _window(name, kernel_of(name, weight, 3), stride, padding, dilation, groups)
    return _spread(name, input, weight, bias, window, output_padding)


def _spread(
    name: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    output_padding: Sizes,
) -> Tensor:
    kernel, channels = weight.shape[2:], weight.shape[1] * window.groups
    x = arguments.batched(name, input, len(kernel))
    check_operands(name, input, weight, bias, channels)
    check_channels(name, input, weight, window.groups, len(weight))
    extras = _checked_extras(name, output_padding, window)
    least = _least_sizes(x.shape[2:], kernel, window)
    sizes = tuple(size + extra for size, extra in zip(least, extras, strict=True))
    if not arguments.are_positive(*x.shape[2:], *sizes):
        raise ShapeError(f"{name}: an input of size {x.shape[2:]} would give one of size {sizes}.")
    shape = (x.shape[0], channels, *sizes)
    if convolution.output_sizes(sizes, kernel, window) == x.shape[2:]:
        y = convolution.input_gradient(x, weight, shape, window)
    else:
        # An output_padding of a stride or more adds positions that no input reaches. Pad the
        # result, since padding the input with zeros would give NaN for an infinite weight.
        reached, window = _reached_part(x.shape[2:], kernel, window, sizes)
        y = convolution.input_gradient(x, weight, (*shape[:2], *reached), window)
        y = movement.place(y, StridedSlice((0,) * x.ndim, (1,) * x.ndim), shape)
    return arguments.batched_as(input, y if bias is None else y + along_channels(bias, y))


def _reached_part(old: Shape, kernel: Shape, window: Window, new: Shape) -> tuple[Shape, Window]:
    """The sizes of the part of the result that the input reaches, and the window that gives it."""
    uncut = _least_sizes(old, kernel, window._replace(padding=((0, 0),) * len(old)))
    sizes, padding = [], []
    for whole, size, (pad, _) in zip(uncut, new, window.padding, strict=True):
        before = min(pad, whole)
        sizes.append(min(size, whole - before))
        padding.append((before, whole - before - sizes[-1]))
    return tuple(sizes), window._replace(padding=tuple(padding))


def _window(
    name: str, kernel: Shape, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
) -> Window:
    if isinstance(padding, str):
        raise ArgumentError(f"{name}: padding must be given as sizes, got {padding!r}.")
    return checked_window(name, kernel, stride, padding, dilation, groups)


def _checked_extras(name: str, output_padding: Sizes, window: Window) -> Shape:
    extras = per_axis(name, "output_padding", output_padding, len(window.stride), least=0)
    for extra, stride, gap in zip(extras, window.stride, window.dilation, strict=True):
        if extra >= max(stride, gap):
            raise ArgumentError(
                f"{name}: output_padding {extras} must be smaller than the stride "
                f"{window.stride} or the dilation {window.dilation}."
            )
    return extras


def _least_sizes(sizes: Shape, kernel: Shape, window: Window) -> Shape:
    """The result's sizes without output_padding."""
    axes = zip(sizes, kernel, window.stride, window.padding, window.dilation, strict=True)
    return tuple(
        (size - 1) * stride - sum(pads) + gap * (taps - 1) + 1
        for size, taps, stride, pads, gap in axes
    )


class _ConvTranspose(Filters):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        name, sizes = type(self).__name__, (in_channels, out_channels, kernel_size)
        if padding_mode != "zeros":
            raise ArgumentError(f"{name}: padding_mode must be 'zeros', got {padding_mode!r}.")
        super().__init__(*sizes, stride, padding, dilation, groups, bias, device, dtype)
        self.output_padding = _checked_extras(name, output_padding, self._own_window())

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size` chooses the result's sizes, in place of `output_padding`."""
        extras = self.output_padding if output_size is None else self._reaching(input, output_size)
        name = type(self).__name__
        return _spread(name, input, self.weight, self.bias, self._own_window(), extras)

    def _own_window(self) -> Window:
        name = type(self).__name__
        return _window(
            name, self.kernel_size, self.stride, self.padding, self.dilation, self.groups
        )

    def _reaching(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        """The output_padding that gives these sizes, which may be a whole shape."""
        name, rank = type(self).__name__, self._rank
        x = arguments.batched(name, input, rank)
        if isinstance(output_size, Sequence) and len(output_size) == input.ndim:
            output_size = output_size[-rank:]
        wanted = arguments.sizes_per_axis(name, "output_size", output_size, rank, least=1)
        least = _least_sizes(x.shape[2:], self.kernel_size, self._own_window())
        extras = tuple(size - base for size, base in zip(wanted, least, strict=True))
        if not all(0 <= extra < stride for extra, stride in zip(extras, self.stride, strict=True)):
            most = tuple(base + stride - 1 for base, stride in zip(least, self.stride, strict=True))
            raise ShapeError(
                f"{name}: an input of size {x.shape[2:]} gives sizes from {least} to {most}, "
                f"not {wanted}."
            )
        return extras


class ConvTranspose1d(_ConvTranspose):
    """[batch, in_channels, length] -> [batch, out_channels, about length * stride]."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """[batch, in_channels, height, width] -> [batch, out_channels, about each size * stride]."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """As `ConvTranspose2d`, for [batch, in_channels, depth, height, width]."""

    _rank = 3
