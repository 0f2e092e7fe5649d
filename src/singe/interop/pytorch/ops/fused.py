"""Operators that only make PyTorch faster, in terms of what they compute."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from singe.interop.pytorch.ops.table import rewrite

_PADDING = 1
"""The kind of mask that is [batch, keys]."""


@rewrite("_native_multi_head_attention")
def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*x).unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    y = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (weights.mean(1) if average_weights else weights) if need_weights else None


@rewrite("_transformer_encoder_layer_fwd")
def encoder_layer(x: Any, width: int, heads: int, *args: Any) -> Any:
    attention: Any = args[:4]
    is_gelu, norm_first, eps = args[4:7]
    norms, first, second = (args[7:9], args[9:11]), args[11:13], args[13:15]
    mask, mask_type = (*args[15:], None, None)[:2]
    options: Any = mask, False, False, mask_type

    def attend(x: Any) -> Any:
        return multi_head_attention(x, x, x, width, heads, *attention, *options)[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *first)), *second)

    for branch, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + branch(functional.layer_norm(x, (width,), *norm, eps))
        else:
            x = functional.layer_norm(x + branch(x), (width,), *norm, eps)
    return x
