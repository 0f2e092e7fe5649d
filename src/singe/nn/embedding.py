"""Embedding lookup."""

from typing import Self

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import DTypeError, OutOfRangeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.module import Module, Param
from singe.tensor import checks, dispatch
from singe.tensor.autodiff import used_rows
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, logic
from singe.tensor.random import sampling


@explain_keywords
def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *, sparse: bool = False
) -> Tensor:
    """The rows of a table: ints [...] and [rows, width] -> [..., width].

    A negative index is an error. The row at `padding_idx` gets no gradient. With `sparse`, an
    optimizer updates only the rows that were looked up, unless the table has a dense use too.
    """
    name = "embedding"
    checks.tensors(name, input)
    rows, width = _table_shape(name, weight)
    if not input.dtype.is_int:
        raise DTypeError(f"{name}: indices must be ints, got {input.dtype}.")
    padding = _padding_row(name, padding_idx, rows)
    dispatch.locate(name, (input, weight))

    def error(index: int) -> Exception:
        return OutOfRangeError(
            f"{name}: index {index} is out of range for {rows} rows (0 to {rows - 1})."
        )

    index = input.astype(dtypes.int64).reshape(input.size, 1)
    along_axis.require_none((index < 0) | (index >= rows), index, error)
    y = used_rows.lookup(weight, index, padding) if sparse else along_axis.gather(weight, index, 0)
    if padding is not None and y.tracked:
        y = logic.where(index == padding, y.detach(), y)
    return y.reshape((*input.shape, width))


def _table_shape(name: str, weight: Tensor) -> tuple[int, int]:
    checks.floats(name, weight)
    if weight.ndim != 2 or not len(weight):
        raise ShapeError(
            f"{name}: the table must be [rows, width] with a row or more, got shape {weight.shape}."
        )
    return weight.shape[0], weight.shape[1]


def _padding_row(name: str, padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    row = checks.integer(name, "padding_idx", padding_idx)
    if not -rows <= row < rows:
        raise OutOfRangeError(f"{name}: padding_idx {row} is out of range for {rows} rows.")
    return row % rows


class Embedding(Module):
    """A learned vector for each index: ints [...] -> [..., embedding_dim].

    The vector at `padding_idx` starts as zeros and gets no gradient. With `sparse`, an update
    touches only the rows that the batch used, in the weight and in the optimizer's state.
    """

    # A layer has its own only if it is true, so older pickles need none.
    sparse: bool = False
    """Whether an update touches only the rows that were looked up."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        name = "Embedding"
        self.num_embeddings = checks.integer(name, "num_embeddings", num_embeddings, least=1)
        self.embedding_dim = checks.integer(name, "embedding_dim", embedding_dim, least=0)
        self.padding_idx = _padding_row(name, padding_idx, num_embeddings)
        if sparse:
            self.sparse = True
        table = sampling.normal((num_embeddings, embedding_dim), dtype=dtype, device=device)
        if self.padding_idx is not None:
            table = logic.where(creation.positions_along(table, 0) == self.padding_idx, 0, table)
        self.weight = Param(table)

    @classmethod
    @explain_keywords
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
    ) -> Self:
        """A layer with this table [rows, width], whose row at `padding_idx` is kept as it is."""
        name = "Embedding.from_pretrained"
        rows, width = _table_shape(name, embeddings)
        # Build it empty, to avoid drawing a random table that is thrown away.
        layer = cls(rows, 0, sparse=sparse, device=embeddings.device).replace(
            {
                "embedding_dim": width,
                "padding_idx": _padding_row(name, padding_idx, rows),
                "weight": Param(embeddings),
            }
        )
        return layer.freeze() if freeze else layer

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx, sparse=self.sparse)
