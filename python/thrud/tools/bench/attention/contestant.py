"""Thrud's side of the benchmark: its caches, its public call and its plain read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import thrud
from thrud.integrations.common.layers import head_bytes
from thrud.tools.bench.attention.cases import Case, Mask
from thrud.tools.bench.attention.problem import Attend, Problem
from thrud.tools.bench.attention.suites import Variant
from thrud.tools.common.paging import Paging

# An engine's page table is as wide as its longest context, whatever the batch holds.
_TABLE_CONTEXT = 256 << 10
_CALIBRATION_TOKENS = 512


def bytes_read(case: Case, format: str) -> int:
    _, kv_heads, head_dim, v_head_dim = case.heads
    return case.tokens_read * kv_heads * head_bytes(format, head_dim, v_head_dim)


class Caches:
    """Copies of one problem in one format. They last until the arena is next used."""

    def __init__(
        self, problem: Problem, cases: Sequence[Case], format: str, masks: Sequence[Mask] = ("",)
    ) -> None:
        self._problem, self._format = problem, format
        self._dtype = torch.float16 if format == "fp16" else torch.bfloat16
        page_size, heads = cases[0].page_size, cases[0].heads
        self._paging = Paging(problem.lengths, page_size, problem.device, _TABLE_CONTEXT)
        shape = {"page_size": page_size, "kv_heads": heads.kv_heads}
        shape |= {"head_dim": heads.head_dim, "v_head_dim": heads.value_dim}
        self.copies = problem.arena.copies(
            len(self._paging.order) * thrud.page_bytes(format, **shape)
        )

        calibration = None
        if thrud.is_packed(format) and len(problem.k) > 1:
            sample = problem.k[:_CALIBRATION_TOKENS]
            calibration = thrud.Calibration.fit(torch.randn_like(sample), sample)
        self._caches = [
            thrud.PagedCache.from_buffer(copy, format=format, calibration=calibration, **shape)
            for copy in self.copies
        ]
        first, slots = self._caches[0], self._paging.slots
        first.append(problem.k.to(self._dtype), problem.v.to(self._dtype), slots)
        self.copies[1:] = self.copies[0]
        held = first.read(slots) if thrud.is_packed(format) else problem.stored(format)
        problem.expect(cases, format, *held, masks)

    def kernel_name(self, case: Case, variant: Variant) -> str:
        if len(set(case.rows)) > 1 or variant.mask:
            return ""  # Requests of different sizes may run different kernels, and so may masks.
        return thrud.kernel_name(
            requests=len(case.rows), q_len=case.rows[0], **self._shape(case, variant)
        )

    def attend(self, case: Case, variant: Variant) -> Attend:
        counts = [part.requests for part in case.parts] if variant.apart else [len(case.rows)]
        steps, first = [], 0
        for count in counts:
            steps.append(self._arguments(case, variant, slice(first, first := first + count)))
        caches, attention = self._caches, thrud.attention

        def attend(index: int) -> list[Tensor]:
            cache = caches[index % len(caches)]
            return [
                attention(q, cache, table, lengths, **more) for q, table, lengths, more in steps
            ]

        if not variant.behind:
            return attend
        before = self._small_kernel(variant.behind, steps[0][0])

        def attend_behind(index: int) -> list[Tensor]:
            before()
            return attend(index)

        return attend_behind

    def _small_kernel(self, kind: str, q: Tensor) -> Callable[[], object]:
        """Calls of Thrud back to back overlap by PDL, which an engine's kernels may not allow."""
        if kind == "ordinary":
            return lambda: q.mul_(1)  # It writes q, as an engine's RoPE does.
        # Thrud's own append is a small kernel that lets its successor start early.
        cache = thrud.PagedCache(1, 16, 1, 64, format="fp8", device=q.device)
        row, slot = q.new_zeros(1, 1, 64), q.new_zeros(1, dtype=torch.int64)
        return lambda: cache.append(row, row, slot)

    def _arguments(
        self, case: Case, variant: Variant, requests: slice
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
        problem, counts = self._problem, case.rows[requests]
        first_row = sum(case.rows[: requests.start])
        rows = slice(first_row, first_row + sum(counts))
        q = problem.q(case)[rows].to(self._dtype)
        options = problem.mask_options(case, variant.mask, requests)
        if len(set(counts)) > 1:
            options |= {"q_starts": problem.q_starts(case), "max_q_len": max(counts)}
        if case.window:
            options["window"] = case.window
        if variant.batch_invariant:
            options["batch_invariant"] = True
        if variant.append:
            step = problem.newest(case.rows)[rows]
            k, v = problem.k[step].to(self._dtype), problem.v[step].to(self._dtype)
            options |= {"k": k, "v": v, "slots": self._paging.slots[step]}
            # Erase these tokens from copy 0, so that its check passes only if the call appends.
            self._caches[0].append(torch.zeros_like(k), torch.zeros_like(v), options["slots"])
        if variant.preallocated:
            size = thrud.workspace_size(
                max_requests=len(counts), max_tokens=len(q), **self._shape(case, variant)
            )
            out = q.new_empty(*q.shape[:2], case.heads.value_dim)
            options |= {"out": out, "workspace": self.copies.new_empty(size)}
        return q, self._paging.table[requests], problem.seq_lens[requests], options

    def _shape(self, case: Case, variant: Variant) -> dict[str, Any]:
        where = {"format": self._format, "device": self._problem.device}
        return case.heads._asdict() | where | {"batch_invariant": variant.batch_invariant}
