"""Attention over a paged cache. docs/attention.md defines the result exactly."""

import functools
import json
from ctypes import addressof, sizeof
from typing import Any, Literal, overload

import torch
from torch import Tensor, int32, int64

from thrud._core import operators
from thrud._core.arguments import Arguments, address_of, context, require_tensor, sizing_context
from thrud._core.cache import PagedCache
from thrud._core.device import Sizes, check_device, workspace_bytes
from thrud._core.native import library, structs
from thrud._core.operators import is_traced, prepare_out
from thrud._core.pages import Pages, cache_struct
from thrud._core.scalars import INT32_MAX, flag, integer, real
from thrud._core.support import formats

_FLOAT32_TINY = torch.finfo(torch.float32).tiny
_AttentionArgs = type(structs.AttentionArgs())
_ARGS_SIZE = sizeof(_AttentionArgs)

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
    window_ahead: int | None = None,
    attention_chunk: int | None = None,
    spans: Tensor | None = None,
    spans_in_window: bool = False,
    alibi_slopes: Tensor | None = None,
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
        k, v, slots: Appended to the cache first, as by `cache.append`. Without slots, each
            request's share of k and v goes to the last positions of its length.
        scale: Multiplies q.k. By default 1 / sqrt(head_dim).
        causal: Whether a row sees only positions up to its own; or a flag for each request.
        window: A row sees its own position and window - 1 before it (and after, if not causal).
        softcap: Logits become softcap * tanh(logit / softcap).
        sinks: float32 [q_heads]: one more logit in each denominator.
        tree_mask: int64 [tokens]: bit j says whether the row sees token j of its request's step.
        window_ahead: If not causal, a row sees its own position and window_ahead - 1 after it.
        attention_chunk: A row sees only its own run of this many positions, counted from 0.
        spans: int32 [requests, max_spans, 2]: first positions and ends, padded with (0, 0).
            A row inside a span also sees all of it, as an image's tokens do.
        spans_in_window: A span shows nothing before the row's window or chunk.
        alibi_slopes: float32 [q_heads]: a logit loses slope x distance, after the softcap.
        batch_invariant: Makes a request's bits independent of the other requests.
        return_lse: Also returns the log of each denominator, float32 [tokens, q_heads].
        out: Where to write the result, [tokens, q_heads, v_head_dim]. It overlaps no input.
        workspace: `thrud.workspace_size(...)` bytes. By default taken from torch's allocator.
    """
    if not isinstance(q, Tensor) or not isinstance(cache, PagedCache):
        _refuse_types(q, cache)
    if out is not None:
        prepare_out(out)
    elif cache.v_head_dim == cache.head_dim:  # This way is quicker.
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
    else:
        out = q.new_empty(*q.shape[:2], cache.v_head_dim)
    lse = None
    if return_lse is not False and flag("return_lse", return_lse):
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    causal_flags = None
    if causal is not True:
        causal, causal_flags = _causality(causal)
    if batch_invariant is not False:
        batch_invariant = flag("batch_invariant", batch_invariant)
    run = _attend
    if is_traced():
        appends = k is not None or v is not None or slots is not None
        spans_in_window = flag("spans_in_window", spans_in_window)
        rare = any(x is not None for x in (window_ahead, attention_chunk, spans, alibi_slopes))
        run = _OPERATORS[int(appends)][int(rare)]  # torch 2.11 cannot trace a bool index.
    # fmt: off
    run(
        cache._pages, q, page_table, seq_lens, out, q_starts, scale, workspace, lse, max_q_len,
        causal, causal_flags, window, softcap, sinks, tree_mask, batch_invariant, k, v, slots,
        window_ahead, attention_chunk, spans, spans_in_window, alibi_slopes,
    )
    # fmt: on
    return out if lse is None else (out, lse)


def _attend(
    pages: Pages,
    q: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    q_starts: Tensor | None = None,
    scale: float | None = None,
    workspace: Tensor | None = None,
    lse: Tensor | None = None,
    max_q_len: int | None = None,
    causal: bool = True,
    causal_flags: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    k: Tensor | None = None,
    v: Tensor | None = None,
    slots: Tensor | None = None,
    window_ahead: int | None = None,
    attention_chunk: int | None = None,
    spans: Tensor | None = None,
    spans_in_window: bool = False,
    alibi_slopes: Tensor | None = None,
    *,
    reference: bool = False,
) -> None:
    """With `reference`, everything is on the CPU, and `out` and `lse` are contiguous float64."""
    device, cache = pages[0].device, cache_struct(pages)
    call = Arguments(device)
    args = _AttentionArgs()  # Assigning fields takes a third as long as passing them.
    args.struct_size = _ARGS_SIZE
    args.cache = addressof(cache)
    args.q = call.rows("q", q)
    tokens, q_heads = call.tokens, call.heads
    requests, args.page_table, args.page_table_stride, args.max_pages = call.page_table(page_table)
    args.requests = requests
    args.seq_lens = call.array("seq_lens", seq_lens, int32, (requests,), "requests")
    if k is not None and v is not None:
        args.k = call.rows("k", k)
        if slots is not None:
            args.slots = call.array("slots", slots, int64, (call.tokens,), "tokens")
        args.v = call.rows("v", v)
    elif k is not None or v is not None or slots is not None:
        raise ValueError("k and v go together, and slots needs both")

    if q_starts is not None:
        args.q_starts = call.array("q_starts", q_starts, int32, (requests + 1,), "requests + 1")
    if scale is not None:
        args.scale = scale = scale if type(scale) is float else real("scale", scale)
        if _FLOAT32_TINY > scale > -_FLOAT32_TINY:  # To C a scale of 0 means the default.
            q = q * 0
            args.q, args.scale = call.rows("q", q), 0
    if max_q_len is not None:
        args.max_q_len = _token_count("max_q_len", max_q_len)
    if not causal:
        args.non_causal = True
    if causal_flags is not None:
        if causal_flags.dtype is not torch.bool:
            address_of("causal", causal_flags)
            causal_flags = causal_flags != 0
        args.causal = call.array("causal", causal_flags, torch.bool, (requests,), "requests")
    if window is not None:
        args.window = _reach("window", window)
    if softcap is not None:
        args.softcap = real("softcap", softcap)
        if softcap and not args.softcap:  # To C, 0 means no cap.
            raise ValueError(f"softcap is {softcap}, which is 0 in float32")
    if sinks is not None:
        args.sinks = call.array("sinks", sinks, torch.float32, (q_heads,), "q_heads")
    if tree_mask is not None:
        args.tree_mask = call.array("tree_mask", tree_mask, int64, (tokens,), "tokens")
    if window_ahead is not None:
        args.window_ahead = _reach("window_ahead", window_ahead)
    if attention_chunk is not None:
        args.attention_chunk = _reach("attention_chunk", attention_chunk)
    if spans is not None:
        require_tensor("spans", spans)
        args.max_spans = max_spans = min(spans.shape[1], INT32_MAX) if spans.ndim > 1 else 1
        shape = requests, max_spans, 2
        args.spans = call.array("spans", spans, int32, shape, "requests, max_spans, 2")
        args.spans_in_window = flag("spans_in_window", spans_in_window)
    if alibi_slopes is not None:
        slopes = call.array("alibi_slopes", alibi_slopes, torch.float32, (q_heads,), "q_heads")
        args.alibi_slopes = slopes
    if batch_invariant:
        args.batch_invariant = True
    if lse is not None:
        args.lse = lse.data_ptr()

    if reference:
        library().thrud_attention_reference(addressof(args), out.data_ptr(), args.lse)
        return
    args.out = call.rows("out", out, True)
    if workspace is None:
        # torch's allocator makes this safe on any stream, in any thread and in a graph.
        size = _workspace_bytes(
            sizing_context(device), pages[-1], q_heads, requests, tokens, batch_invariant
        )
        workspace = page_table.new_empty((size + 3) // 4)  # int32. torch.empty takes longer.
        address = workspace.data_ptr()
    else:
        address, size = call.scratch("workspace", workspace)
    library().thrud_attention(context(device, address, size), addressof(args))


@functools.lru_cache(maxsize=4096)
def _workspace_bytes(
    where: bytes, layout: str, q_heads: int, requests: int, tokens: int, batch_invariant: bool
) -> int:
    cache = json.loads(layout)
    heads = cache["kv_heads"], cache["head_dim"], cache["v_head_dim"]
    sizes = Sizes(q_heads, *heads, requests, tokens)
    return workspace_bytes(where, formats()[cache["format"]], sizes, batch_invariant)


_OUTPUTS = "out", "lse", "workspace"
_CACHE_AND_OUTPUTS = "memory", "v_memory", *_OUTPUTS
_APPENDED, _RARE_MASKS = 3, 5  # How many of `_attend`'s last parameters these are.

# By whether a call appends, and then whether it has a rare mask.
_OPERATORS = (
    (
        operators.define("_attention", _attend, _OUTPUTS, unused=_APPENDED + _RARE_MASKS),
        operators.define("_masked_attention", _attend, _OUTPUTS),
    ),
    (
        operators.define("_append_and_attend", _attend, _CACHE_AND_OUTPUTS, unused=_RARE_MASKS),
        operators.define("_append_and_masked_attention", _attend, _CACHE_AND_OUTPUTS),
    ),
)


def merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Joins attention over two disjoint sets of keys, from each one's output and LSE.

    Returns the output, in out_a's dtype, and the LSE over both. Pass sinks to one part only.
    `out`, if given, receives the output, and may be out_a or out_b.
    """
    require_tensor("out_a", out_a)
    if out is None:
        out = torch.empty_like(out_a, memory_format=torch.contiguous_format)
    else:
        prepare_out(out)
    lse = out_a.new_empty(out_a.shape[:2], dtype=torch.float32)
    (_merge_operator if is_traced() else _merge)(out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


def _merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    device = _check_device_once(out.device)
    call = Arguments(device, "out_a")
    args = structs.MergeArgs(
        out_a=call.rows("out_a", out_a),
        out_b=call.rows("out_b", out_b),
        lse_a=call.array("lse_a", lse_a, torch.float32, lse.shape, "tokens, heads"),
        lse_b=call.array("lse_b", lse_b, torch.float32, lse.shape, "tokens, heads"),
        out=call.rows("out", out, True),
        lse=lse.data_ptr(),
    )
    library().thrud_merge(context(device), addressof(args))


_merge_operator = operators.define("_merge", _merge, writes=("out", "lse"))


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
    window_ahead: int | None = None,
    attention_chunk: int | None = None,
    spans: Tensor | None = None,
    spans_in_window: bool = False,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and LSE of `attention`, computed slowly in float64, to check results against.

    It runs on the CPU, to which it first copies the whole cache, and returns CPU tensors.
    """
    if not isinstance(q, Tensor) or not isinstance(cache, PagedCache):
        _refuse_types(q, cache)
    out = torch.empty(*q.shape[:2], cache.v_head_dim, dtype=torch.float64, device="cpu")
    lse = out.new_empty(q.shape[:2])
    causal, causal_flags = _causality(causal)
    _attend(
        Pages(*map(_on_host, cache._pages)),
        _on_host(q),
        _on_host(page_table),
        _on_host(seq_lens),
        out,
        q_starts=_on_host(q_starts),
        scale=scale,
        lse=lse,
        causal=causal,
        causal_flags=_on_host(causal_flags),
        window=window,
        softcap=softcap,
        sinks=_on_host(sinks),
        tree_mask=_on_host(tree_mask),
        window_ahead=window_ahead,
        attention_chunk=attention_chunk,
        spans=_on_host(spans),
        spans_in_window=spans_in_window,
        alibi_slopes=_on_host(alibi_slopes),
        reference=True,
    )
    return out, lse


def _causality(causal: Tensor | bool) -> tuple[bool, Tensor | None]:
    """One flag, or a tensor of them."""
    return (True, causal) if isinstance(causal, Tensor) else (flag("causal", causal), None)


def _token_count(name: str, value: int) -> int:
    """Any count past 32 bits means the same: all the tokens."""
    count = value if type(value) is int else integer(name, value)
    return 0 if count < 0 else count if count < INT32_MAX else INT32_MAX


def _reach(name: str, value: int) -> int:
    """A window or a chunk. To C, 0 would mean none."""
    if not (count := _token_count(name, value)):
        raise ValueError(f"{name} is {value}, but must be at least 1, or None")
    return count


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _refuse_types(q: object, cache: object) -> None:
    require_tensor("q", q)
    raise TypeError(f"cache must be a PagedCache, not {type(cache).__name__}")
