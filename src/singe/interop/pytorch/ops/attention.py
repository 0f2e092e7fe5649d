"""Scaled dot-product attention."""

from __future__ import annotations

from singe.interop.pytorch.ops.table import op
from singe.nn.attention.dot_product import attend, causal_mask
from singe.tensor.base import Tensor


@op("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    masks = [] if mask is None else [mask]
    if is_causal:  # PyTorch lines the first query up with the first key
        masks.append(causal_mask(query.shape[-2], key.shape[-2], 0, query.device))
    return attend(query, key, value, masks, dropout_p, scale, grouped=enable_gqa)[0]
