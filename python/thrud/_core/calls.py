"""One function for each C call that launches work: tensors in, results written in place.

Eager code calls these directly. Compiled code reaches them through the operators of `operators`.
"""

import functools

import torch
from torch import Tensor

from thrud._core import native
from thrud._core.arguments import Arguments, sizing_context
from thrud._core.native import INT32_MAX
from thrud._core.pages import Pages

_FLOAT32 = torch.finfo(torch.float32)
_FLOAT32_TINY, _FLOAT32_MAX = _FLOAT32.tiny, _FLOAT32.max

_workspace_size = functools.lru_cache(maxsize=4096)(native.workspace_size)


def append(pages: Pages, k: Tensor, v: Tensor, slots: Tensor) -> None:
    call = Arguments(pages.device)
    native.append(call.context(), pages.struct(), *_step(call, k, v, slots))


def read(pages: Pages, slots: Tensor, k: Tensor, v: Tensor) -> None:
    call = Arguments(pages.device)
    address = call.array("slots", slots, torch.int64, k.shape[:1], "tokens")
    native.read(call.context(), pages.struct(), address, call.rows("k", k), call.rows("v", v))


def _step(
    call: Arguments, k: Tensor, v: Tensor, slots: Tensor
) -> tuple[native.Fields, native.Fields, int]:
    keys, values = call.rows("k", k), call.rows("v", v)
    return keys, values, call.array("slots", slots, torch.int64, keys[3:4], "tokens")


def attention(
    pages: Pages,
    q: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    q_starts: Tensor | None,
    max_q_len: int | None,
    k: Tensor | None,
    v: Tensor | None,
    slots: Tensor | None,
    scale: float | None,
    causal: bool,
    causal_flags: Tensor | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    tree_mask: Tensor | None,
    batch_invariant: bool,
    out: Tensor,
    lse: Tensor | None,
    workspace: Tensor | None,
    *,
    reference: bool = False,
) -> None:
    """With `reference`, everything is on the CPU, and `out` and `lse` are contiguous float64."""
    device = pages.device
    call = Arguments(device)
    queries = call.rows("q", q)
    _, _, _, tokens, q_heads, _, _, _ = queries
    if scale is None:
        scale = 0.0
    elif not _FLOAT32_TINY <= abs(scale) <= _FLOAT32_MAX:
        if not abs(scale) < _FLOAT32_TINY:
            raise ValueError(f"scale is {scale}, but must be a finite float32")
        q, scale = q * 0, 0.0  # To C a scale of 0 means the default, so q makes the logits 0.
        queries = call.rows("q", q)
    if softcap and not _FLOAT32_TINY <= softcap <= _FLOAT32_MAX:
        raise ValueError(f"softcap is {softcap}, but must be a positive float32, or None")
    if window is not None and _count("window", window) < 1:
        raise ValueError(f"window is {window}, but must be at least 1, or None")

    requests, table, table_stride, max_pages = call.page_table(page_table)
    lengths = call.array("seq_lens", seq_lens, torch.int32, (requests,), "requests")
    starts = flags = sink_logits = tree = 0
    if q_starts is not None:
        starts = call.array("q_starts", q_starts, torch.int32, (requests + 1,), "requests + 1")
    if causal_flags is not None:
        if causal_flags.dtype is not torch.bool:
            causal_flags = causal_flags != 0
        flags = call.array("causal", causal_flags, torch.bool, (requests,), "requests")
    if sinks is not None:
        sink_logits = call.array("sinks", sinks, torch.float32, (q_heads,), "q_heads")
    if tree_mask is not None:
        tree = call.array("tree_mask", tree_mask, torch.int64, (tokens,), "tokens")

    step = None
    if k is not None and v is not None and slots is not None:
        step = _step(call, k, v, slots)
    elif k is not None or v is not None or slots is not None:
        raise ValueError("k, v and slots go together: give all three to append, or none")

    if workspace is None and not reference:
        # torch's allocator makes this safe on any stream, in any thread and in a graph.
        sizes = q_heads, pages.kv_heads, pages.head_dim, requests, tokens
        size = _workspace_size(sizing_context(device), pages.format_id, batch_invariant, *sizes)
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        context = call.context(workspace.data_ptr(), size)
    elif workspace is not None:
        context = call.context(*call.scratch("workspace", workspace))
    else:
        context = call.context()

    hint = 0 if max_q_len is None else _count("max_q_len", max_q_len)
    span = 0 if window is None else _count("window", window)
    native.attention(
        context,
        pages.struct(),
        queries,
        queries if reference else call.rows("out", out, True),
        0 if lse is None else lse.data_ptr(),
        requests,
        (table, table_stride, max_pages, hint, lengths, starts),
        step,
        (scale, softcap or 0.0, not causal, span, flags, sink_logits, tree, batch_invariant),
        out.data_ptr() if reference else None,
    )


def _count(name: str, value: int) -> int:
    """A number of tokens, for which anything past 32 bits means the same: all of them."""
    if not hasattr(value, "__index__") or isinstance(value, Tensor):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return 0 if value < 0 else value if value < INT32_MAX else INT32_MAX


def merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    call = Arguments(out.device, "out_a")
    rows_a, rows_b = call.rows("out_a", out_a), call.rows("out_b", out_b)
    if out_b.shape != out_a.shape:
        raise ValueError(f"out_b has shape {list(out_b.shape)}, but out_a {list(out_a.shape)}")
    at_a = call.array("lse_a", lse_a, torch.float32, lse.shape, "tokens, heads")
    at_b = call.array("lse_b", lse_b, torch.float32, lse.shape, "tokens, heads")
    native.merge(call.context(), rows_a, at_a, rows_b, at_b, call.rows("out", out), lse.data_ptr())


def plain_read(data: Tensor) -> None:
    call = Arguments(data.device)
    native.plain_read(call.context(), *call.scratch("data", data))
