"""Other attention kernels, each with the settings among which its best is sought.

They are called below their public entry points where only that reaches a faster setting. Planning
and the conversion of q to fp8 are left out of their time. Written against FlashInfer 0.7.8 and the
FlashAttention-3 of vLLM 0.35.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thrud.tools.bench.attention.cases import Case
from thrud.tools.bench.attention.problem import Arena, Attend, Problem, hidden_tokens, split_parts
from thrud.tools.common.paging import Paging, ints

# A setting's name, and what prepares it. Only the one last prepared may be called.
Settings = dict[str, Callable[[], Attend]]

_PAGE = 128  # The largest that XQA takes. All are given head-major pages of this size.


class PeerCaches:
    """Copies of one problem as an engine keeps it for these kernels. Filled when first needed."""

    def __init__(self, problem: Problem, format: str, arena: Arena) -> None:
        self.arena = arena
        self.problem, self.format, self.device = problem, format, problem.device
        self.k, self.v = problem.stored(format)
        self.dtype = self.k.dtype
        self.paging = Paging(problem.lengths, _PAGE, self.device)

    @functools.cached_property
    def copies(self) -> list[tuple[Tensor, ...]]:
        """K and V of each, viewed as [pages, page, kv_heads, head_dim]."""
        _, kv_heads, head_dim = self.k.shape
        shape = 2, len(self.paging.order), kv_heads, _PAGE, head_dim
        memory = self.arena.copies(math.prod(shape) * self.dtype.itemsize)
        pages = memory.view(self.dtype).view(-1, *shape).transpose(3, 4)
        memory[0] = 0
        place = self.paging.slots // _PAGE, self.paging.slots % _PAGE
        for side, rows in zip(pages[0], (self.k, self.v), strict=True):
            side.view(torch.int32)[place] = rows.view(torch.int32)
        memory[1:] = memory[0]
        return [copy.unbind() for copy in pages]

    def copy(self, index: int) -> tuple[Tensor, ...]:
        return self.copies[index % len(self.copies)]


def _poisoned_like(q: Tensor) -> Tensor:
    return torch.full_like(q, math.nan, dtype=torch.bfloat16)


@functools.cache
def _scratch(device: torch.device) -> Tensor:
    return torch.zeros(1 << 30, dtype=torch.uint8, device=device)


def _sm_count(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def split_counts(case: Case, sm_count: int) -> list[int]:
    """The split-KV counts to try for the longest request."""
    longest = max(case.lengths)

    # The thread blocks that each split adds, if shorter requests get splits of the same length.
    blocks = case.heads.kv_heads * sum(
        requests * length / longest * math.ceil(rows * case.heads.group / 128)
        for requests, length, rows in case.parts
    )
    candidates = {int(waves * sm_count / blocks) for waves in (1, 2, 3, 4, 6)}
    candidates |= {1, 2, 4, 8, 16, 32, 64}

    # Fewer would leave most of the GPU idle, and more would only add to the merge.
    fewest = max(min(64, longest / 256) / blocks, 1)
    most = min(max(8 * sm_count / blocks, 4), longest // 64, 128)
    return sorted(count for count in candidates if fewest <= count <= most)


# ---- FlashInfer ----------------------------------------------------------------------------------


def _xqa(caches: PeerCaches, case: Case, *, hopper: bool) -> Settings:
    """Either of XQA's two kernels. Its public call sometimes picks the slower."""
    from flashinfer.xqa import get_xqa_module

    q_len, requests, device = case.rows[0], len(case.rows), caches.device
    if len(set(case.rows)) > 1 or q_len > 16:
        return {}
    q_heads, kv_heads, head_dim, _ = case.heads
    q = caches.problem.q(case).view(requests, q_len, q_heads, head_dim)
    module = get_xqa_module(
        q.dtype, caches.dtype, _PAGE, head_dim, case.heads.group, bool(case.window), q.dtype, q_len
    )
    table, lengths = caches.paging.table, caches.problem.seq_lens
    mask = None
    if q_len > 1:
        causal = [(1 << row + 1) - 1 for row in range(q_len)]
        mask = ints(causal * requests, device).view(torch.uint16)

    def prepare(sm_count: int) -> Attend:
        out = _poisoned_like(q)
        semaphores = torch.zeros(1 << 20, dtype=torch.int32, device=device)
        before = hopper, sm_count, kv_heads, case.window or 0, 1.0, out, 1.0, q, None
        batch = table, table.shape[1] * _PAGE, lengths, requests
        after = 1.0, semaphores, _scratch(device), True, q_len, None, mask

        def attend(index: int) -> list[Tensor]:
            module.xqa(*before, *caches.copy(index), None, None, *batch, *after)
            return [out]

        return attend

    # XQA has no split setting: it shares the multiprocessors (Hopper's, 3/4) among the heads.
    settings: Settings = {"default": partial(prepare, _sm_count(device))}
    for splits in split_counts(case, _sm_count(device)):
        blocks = splits * requests * kv_heads
        settings[f"{splits} splits"] = partial(prepare, -(-4 * blocks // 3) if hopper else blocks)
    return settings


def _flashinfer_fa2(caches: PeerCaches, case: Case) -> Settings:
    """FlashInfer's paged prefill, which is also its tensor-core decode."""
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    problem, paging, device = caches.problem, caches.paging, caches.device
    q, q_starts = problem.q(case), problem.q_starts(case)
    page_starts = ints(accumulate(paging.counts, initial=0), device)
    last_page_lengths = (problem.seq_lens - 1) % _PAGE + 1
    copies = [(k.transpose(1, 2), v.transpose(1, 2)) for k, v in caches.copies]

    def prepare(pages_in_split: int | None) -> Attend:
        out = _poisoned_like(q)
        wrapper = BatchPrefillWithPagedKVCacheWrapper(_scratch(device), "HND", backend="fa2")
        wrapper.plan(
            q_starts,
            page_starts,
            paging.order,
            last_page_lengths,
            *case.heads[:3],
            _PAGE,
            causal=True,
            window_left=(case.window or 0) - 1,
            q_data_type=q.dtype,
            kv_data_type=caches.dtype,
            o_data_type=out.dtype,
            fixed_split_size=pages_in_split,
        )

        def attend(index: int) -> list[Tensor]:
            wrapper.run(q, copies[index % len(copies)], out=out)
            return [out]

        return attend

    settings: Settings = {"default": partial(prepare, None)}
    for splits in split_counts(case, _sm_count(device)):
        pages = -(-max(paging.counts) // splits)
        settings[f"splits of {pages * _PAGE}"] = partial(prepare, pages)
    return settings


# ---- FlashAttention-3 ----------------------------------------------------------------------------


def _fa3_library() -> Path | None:
    """Finds the library without importing vLLM, which takes seconds."""
    spec = find_spec("vllm")
    folders = (spec.submodule_search_locations if spec else None) or []
    files = (file for at in folders for file in Path(at).glob("vllm_flash_attn/_vllm_fa3_C*.so"))
    return next(files, None)


@functools.cache
def _fa3_operators() -> Any:
    torch.ops.load_library(str(_fa3_library()))
    return torch.ops._vllm_fa3_C


def _fa3(caches: PeerCaches, case: Case) -> Settings:
    operators, problem = _fa3_operators(), caches.problem
    (q_heads, kv_heads, head_dim, _), requests = case.heads, len(case.rows)
    q, q_starts = problem.q(case).to(caches.dtype), problem.q_starts(case)
    scales = None
    if caches.format == "fp8":
        scales = torch.ones(requests, kv_heads, dtype=torch.float32, device=caches.device)
    longest = max(case.rows), max(case.lengths)
    mask = (True, case.window - 1, 0) if case.window else (True, -1, -1)

    def prepare(splits: int) -> Attend:
        out = _poisoned_like(q)
        plan = operators.get_scheduler_metadata(
            *(requests, *longest, q_heads, kv_heads, head_dim, head_dim, caches.dtype),
            *(problem.seq_lens, q_starts, None, None, None, None, _PAGE, 0),
            *(*mask, False, splits, None, 0),
        )
        arguments = (
            *(None, None, None, out),  # New k and v, q_v.
            *(q_starts, None, None, None, problem.seq_lens, *longest, caches.paging.table),
            *(None, None, None, None, None),  # Batch indices, left padding, rotary embedding.
            *(scales, scales, scales, head_dim**-0.5, *mask, 0.0, True),
            *(plan, splits, None, 0, None, 1, 0, None),  # No sinks, no context parallelism.
        )

        def attend(index: int) -> list[Tensor]:
            operators.fwd(q, *caches.copy(index), *arguments)
            return [out]

        return attend

    counts = split_counts(case, _sm_count(caches.device))
    return {f"{n} splits" if n else "default": partial(prepare, n) for n in (0, *counts)}


# ---- PyTorch on the CPU --------------------------------------------------------------------------


def _sdpa(caches: PeerCaches, case: Case) -> Settings:
    """Over contiguous, unpaged K and V: one call for each part of the batch."""
    problem, group = caches.problem, case.heads.group

    def part_call(q: Tensor, length: int, heads_as_rows: bool) -> Callable[..., Tensor]:
        requests, rows, _, head_dim = q.shape
        options: dict[str, Any] = {"enable_gqa": not heads_as_rows}
        hidden = hidden_tokens(rows, length, case.window, q.device)
        if rows == length and not case.window and not heads_as_rows:
            options["is_causal"] = True
        elif hidden.any():
            mask = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -math.inf)
            options["attn_mask"] = mask.repeat(group, 1) if heads_as_rows else mask
        q = q.transpose(1, 2).contiguous()
        given = q.view(requests, -1, group * rows, head_dim) if heads_as_rows else q
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return lambda k, v: sdpa(given, k, v, **options).reshape(q.shape).transpose(1, 2)

    def prepare(dtype: torch.dtype, heads_as_rows: bool) -> Attend:
        memory = caches.arena.copies(2 * caches.k.numel() * dtype.itemsize).view(dtype)
        parts, at = [], 0
        for part, q, k, v in split_parts(case, problem.q(case).to(dtype), caches.k, caches.v):
            k, v = k.transpose(1, 2), v.transpose(1, 2)
            copies = memory[:, at : (at := at + 2 * k.numel())].view(len(memory), 2, *k.shape)
            copies[:, 0], copies[:, 1] = k, v
            parts.append((part_call(q, part.length, heads_as_rows), [tuple(c) for c in copies]))
        return lambda index: [call(*copies[index % len(copies)]) for call, copies in parts]

    return {
        f"{type_name}, {layout}": partial(prepare, dtype, heads_as_rows)
        for type_name, dtype in (("bf16", torch.bfloat16), ("float32", torch.float32))
        for layout, heads_as_rows in (("heads as rows", True), ("enable_gqa", False))
    }


# ---- The table -----------------------------------------------------------------------------------


class Peer(NamedTuple):
    settings: Callable[[PeerCaches, Case], Settings]  # Empty if it does not serve the case.
    tolerances: dict[str, float]  # By format.


_EXACT = 0.01
_FP8_PRODUCTS = 0.1  # Kernels that round q and the softmax weights to fp8 are 3 to 7% off.

PEERS = {
    "fa3": Peer(_fa3, {"bf16": _EXACT, "fp8": _FP8_PRODUCTS}),
    "xqa-mma": Peer(partial(_xqa, hopper=False), {"bf16": _EXACT, "fp8": _EXACT}),
    "xqa-wgmma": Peer(partial(_xqa, hopper=True), {"fp8": _FP8_PRODUCTS}),
    "fi-fa2": Peer(_flashinfer_fa2, {"bf16": _EXACT, "fp8": _EXACT}),
    "sdpa": Peer(_sdpa, {"bf16": _EXACT}),
}


def installed_peers(device: torch.device) -> list[str]:
    """The peers that are installed and made for this device."""
    if device.type == "cpu":
        return ["sdpa"]
    major, _ = torch.cuda.get_device_capability(device)
    flashinfer = find_spec("flashinfer") is not None
    usable = {
        "fa3": major == 9 and _fa3_library() is not None,
        "xqa-mma": flashinfer and major in (9, 10, 12),
        "xqa-wgmma": flashinfer and major == 9,
        "fi-fa2": flashinfer,
    }
    return [name for name in usable if usable[name]]
