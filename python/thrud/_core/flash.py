"""FlashAttention's decoding call, for engines that are written against it."""

from typing import Any

import torch
from torch import Tensor

from thrud._core.arguments import require_tensor
from thrud._core.attention import attention
from thrud._core.cache import PagedCache
from thrud._core.native import UnsupportedError
from thrud._core.scalars import INT32_MAX, flag, int32, integer

_NO_BOUND = -1


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: PagedCache,
    v_cache: PagedCache | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (_NO_BOUND, _NO_BOUND),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
) -> Any:
    """FlashAttention 2's function of this name, over a `PagedCache`, which holds both K and V.

    q is [batch, seqlen_q, heads, head_dim]. k and v, [batch, seqlen_new, kv_heads, head_dim], are
    stored after the `cache_seqlens` tokens that each sequence has. `page_table` is FlashAttention
    3's name for `block_table`. docs/python.md lists the arguments that are refused.
    """
    _check_cache(k_cache, v_cache)
    for name, value, remedy in (
        ("rotary_cos", rotary_cos, "apply RoPE to q and k first"),
        ("rotary_sin", rotary_sin, "apply RoPE to q and k first"),
        ("cache_leftpad", cache_leftpad, "store each sequence without its padding"),
    ):
        if value is not None:
            raise UnsupportedError(f"{name} is not supported: {remedy}")
    if integer("num_splits", num_splits) != 0:
        raise UnsupportedError("num_splits is not supported: Thrud chooses its splits, as for 0")
    if block_table is not None and page_table is not None:
        raise ValueError("block_table and page_table are one argument: give either")

    queries = _token_rows("q", q)
    batch, seqlen_q, heads, _ = q.shape
    table = _table(
        k_cache, batch, block_table if page_table is None else page_table, cache_batch_idx
    )
    if cache_seqlens is None and k is not None:
        raise ValueError("k and v need cache_seqlens, which says where they go")
    lengths = _lengths(k_cache, table, cache_seqlens)
    keys = None if k is None else _token_rows("k", k, batch)
    values = None if v is None else _token_rows("v", v, batch)
    if k is not None:
        lengths = lengths + k.shape[1]

    options: dict[str, Any] = {"scale": softmax_scale, "softcap": softcap, "max_q_len": seqlen_q}
    options |= {"k": keys, "v": values, "alibi_slopes": _slopes(alibi_slopes)}
    options |= _mask(flag("causal", causal), window_size)
    shape = batch, seqlen_q, heads, k_cache.v_head_dim
    if not flag("return_softmax_lse", return_softmax_lse):
        return attention(queries, k_cache, table, lengths, **options).view(shape)
    out, lse = attention(queries, k_cache, table, lengths, return_lse=True, **options)
    return out.view(shape), lse.view(batch, seqlen_q, heads).transpose(1, 2).contiguous()


def _check_cache(k_cache: object, v_cache: object) -> None:
    if not isinstance(k_cache, PagedCache):
        raise TypeError(
            f"k_cache must be a PagedCache, not {type(k_cache).__name__}; "
            "PagedCache.wrap(k_cache, v_cache) makes one of FlashAttention's tensors"
        )
    if v_cache is not None and v_cache is not k_cache:
        raise ValueError("v_cache must be None or k_cache itself: a PagedCache holds both K and V")


def _token_rows(name: str, states: Tensor, batch: int | None = None) -> Tensor:
    require_tensor(name, states)
    if states.ndim != 4 or (batch is not None and len(states) != batch):
        raise ValueError(
            f"{name} has shape {list(states.shape)}, not [batch, seqlen, heads, head_dim]"
        )
    rows = states.flatten(0, 1)
    return rows if rows.stride(2) == 1 else rows.contiguous()


def _table(cache: PagedCache, batch: int, table: Tensor | None, batch_idx: Tensor | None) -> Tensor:
    """Without a table, a page is a whole sequence, as a row of FlashAttention's plain cache is."""
    if batch_idx is not None:
        require_tensor("cache_batch_idx", batch_idx)
        if batch_idx.shape != (batch,) or batch_idx.dtype is not torch.int32:
            raise ValueError(f"cache_batch_idx must be int32 of shape [{batch}]")
    if table is not None:
        require_tensor("block_table", table)
        table = table if batch_idx is None else table.index_select(0, batch_idx)
        if table.ndim != 2 or len(table) != batch:
            raise ValueError(f"block_table has shape {list(table.shape)}, not [{batch}, max_pages]")
        return table
    if batch_idx is not None:
        return batch_idx[:, None]
    if batch > cache.num_pages:
        raise ValueError(f"without block_table, {batch} sequences need a page each")
    return torch.arange(batch, dtype=torch.int32, device=cache.device)[:, None]


def _lengths(cache: PagedCache, table: Tensor, cache_seqlens: Tensor | int | None) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        if cache_seqlens.shape != (len(table),) or cache_seqlens.dtype is not torch.int32:
            raise ValueError(f"cache_seqlens must be an integer, or int32 of shape [{len(table)}]")
        return cache_seqlens
    whole = table.shape[1] * cache.page_size
    length = whole if cache_seqlens is None else int32("cache_seqlens", cache_seqlens)
    return torch.full((len(table),), length, dtype=torch.int32, device=cache.device)


def _slopes(slopes: Tensor | None) -> Tensor | None:
    """FlashAttention also takes a row for each sequence, which is served if it is one row."""
    if not isinstance(slopes, Tensor) or slopes.ndim != 2:
        return slopes
    if len(slopes) != 1 and slopes.stride(0) != 0:
        raise UnsupportedError("alibi_slopes for each sequence are not supported: give [heads]")
    return slopes[0]


def _mask(causal: bool, window_size: tuple[int, int]) -> dict[str, Any]:
    """FlashAttention counts the tokens on each side, and a right side of 0 is causal."""
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"window_size must be (left, right), not {window_size!r:.40}")
    left, right = (max(integer("window_size", side), _NO_BOUND) for side in window_size)
    causal = causal or right == 0
    mask = {"causal": causal, "window": None if left == _NO_BOUND else left + 1}
    if not causal and left != right:
        mask["window_ahead"] = INT32_MAX if right == _NO_BOUND else right + 1
    return mask
