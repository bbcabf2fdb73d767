"""transformers' own attention, for the layers that `enable(..., fallback=True)` leaves alone."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from thrud import UnsupportedError
from thrud.integrations.transformers.step import Step

# The attribute under which such a layer's attention module holds the function that it runs.
STOCK_ATTENTION = "_thrud_stock_attention"

Attention = Callable[..., tuple[torch.Tensor, Any]]


def stock_attention(module: torch.nn.Module, implementation: str) -> Attention:
    """`implementation` is "sdpa" or "eager". Each model's file has an eager function of its own."""
    if implementation == "sdpa":
        return sdpa_attention_forward
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None:
        raise UnsupportedError("it has no stock attention function to fall back to")
    return eager  # type: ignore[no-any-return]


def attend_as_stock(
    attention: Attention,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    step: Step,
    options: dict[str, Any],
) -> tuple[torch.Tensor, Any]:
    is_sdpa = attention is sdpa_attention_forward
    mask = step.stock_mask(may_skip=is_sdpa and query.shape[2] == step.tokens)
    if mask is not None:
        # The mask may have been sized by a paged layer, which counts what left its window too.
        mask = mask[..., -query.shape[2] :, -key.shape[2] :].to(query.device)
        if not is_sdpa:
            mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    return attention(module, query, key, value, mask, **options)
