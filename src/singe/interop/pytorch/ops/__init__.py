"""PyTorch's operators in singe's terms. Importing a file adds its entries to the table."""

from singe.interop.pytorch.ops import (  # noqa: F401
    attention,
    creation,
    indexing,
    layers,
    linalg,
    losses,
    norms,
    pointwise,
    reading,
    recurrent,
    reductions,
    shapes,
    views,
)
