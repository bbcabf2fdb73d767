"""Attention over a paged cache. docs/attention.md defines the result exactly."""

import functools
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from thrud._core import calls, operators
from thrud._core.arguments import require_tensor
from thrud._core.cache import PagedCache
from thrud._core.device import check_device
from thrud._core.pages import Pages

_check_device_once = functools.cache(check_device)


@overload
def attention(
    q: Tensor,
    cache: PagedCache,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Tensor | float | None,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    cache: PagedCache,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    return_lse: Literal[True],
    **options: Tensor | float | None,
) -> tuple[Tensor, Tensor]: ...


def attention(  # type: ignore[misc]
    q: Tensor,
    cache: PagedCache,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    q_starts: Tensor | None = None,
    max_q_len: int | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    slots: Tensor | None = None,
    scale: float | None = None,
    causal: Tensor | bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends from each row of q to its request's tokens, on the current stream. No gradients.

    Args:
        q: [tokens, q_heads, head_dim]; bfloat16 or float16, or float32 on the CPU.
        cache: The layer's keys and values.
        page_table: int32 [requests, max_pages]: each request's pages, in order.
        seq_lens: int32 [requests]: each request's length, this step's tokens included.
        q_starts: int32 [requests + 1]: request r owns rows q_starts[r]:q_starts[r + 1].
            By default the requests share the rows equally.
        max_q_len: The most rows of one request. Only a hint: any value gives the right result.
        k, v, slots: Appended to the cache first, as by `cache.append`.
        scale: Multiplies q.k. By default 1 / sqrt(head_dim).
        causal: Whether a row sees only positions up to its own; or a flag for each request.
        window: A row sees its own position and window - 1 before it (and after, if not causal).
        softcap: Logits become softcap * tanh(logit / softcap).
        sinks: float32 [q_heads]: one more logit in each denominator.
        tree_mask: int64 [tokens]: bit j says whether the row sees token j of its request's step.
        batch_invariant: Makes a request's bits independent of the other requests.
        return_lse: Also returns the log of each denominator, float32 [tokens, q_heads].
        out: Where to write the result: shaped like q, and overlapping no input.
        workspace: `thrud.workspace_size(...)` bytes. By default taken from torch's allocator.
    """
    if not isinstance(q, Tensor) or not isinstance(cache, PagedCache):
        _refuse_types(q, cache)
    if out is None:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    options = scale, *_causality(causal), window, softcap, sinks, tree_mask, bool(batch_invariant)
    arguments = q, page_table, seq_lens, q_starts, max_q_len, k, v, slots, *options
    if is_compiling():
        operator = operators.attention if k is None else operators.append_and_attend
        with torch.no_grad():
            operator(*cache._pages.operands, *arguments, out, lse, workspace)
    else:
        calls.attention(cache._pages, *arguments, out, lse, workspace)
    return out if lse is None else (out, lse)


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Joins attention over two disjoint sets of keys, from each one's output and LSE.

    Returns the output, in out_a's dtype, and the LSE over both. Pass sinks to one part only.
    """
    require_tensor("out_a", out_a)
    out = torch.empty_like(out_a, memory_format=torch.contiguous_format)
    lse = out_a.new_empty(out_a.shape[:2], dtype=torch.float32)
    if is_compiling():
        with torch.no_grad():
            operators.merge(out_a, lse_a, out_b, lse_b, out, lse)
    else:
        _check_device_once(out_a.device)
        calls.merge(out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


def reference_attention(
    q: Tensor,
    cache: PagedCache,
    page_table: Tensor,
    seq_lens: Tensor,
    *,
    q_starts: Tensor | None = None,
    scale: float | None = None,
    causal: Tensor | bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and LSE of `attention`, computed slowly in float64, to check results against.

    It runs on the CPU, to which it first copies the whole cache, and returns CPU tensors.
    """
    if not isinstance(q, Tensor) or not isinstance(cache, PagedCache):
        _refuse_types(q, cache)
    out = torch.empty(q.shape, dtype=torch.float64, device="cpu")
    lse = out.new_empty(q.shape[:2])
    options = scale, *_causality(causal), window, softcap, sinks, tree_mask, False
    inputs = q, page_table, seq_lens, q_starts, None, None, None, None, *options
    pages = Pages(*_on_host(cache._pages.operands))
    calls.attention(pages, *_on_host((*inputs, out, lse, None)), reference=True)
    return out, lse


def _causality(causal: Tensor | bool) -> tuple[bool, Tensor | None]:
    """One flag, or a tensor of them."""
    if causal is True or not isinstance(causal, Tensor):  # isinstance is slow to say no.
        return bool(causal), None
    return True, causal


def _on_host(values: tuple[object, ...]) -> Any:
    return [value.cpu() if isinstance(value, Tensor) else value for value in values]


def _refuse_types(q: object, cache: object) -> None:
    require_tensor("q", q)
    raise TypeError(f"cache must be a PagedCache, not {type(cache).__name__}")
