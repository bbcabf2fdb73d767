"""Attention for a step whose long chunks go to a dense kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor

import thrud
from thrud.integrations.common.prefill.kernel import DenseKernel, LayerShape, Sequences
from thrud.integrations.common.prefill.slabs import (
    MOST_PROMPTS,
    Limits,
    Prompt,
    Slab,
    cut_into_slabs,
)

# The route's memory, which is 256 MiB in all.
_SLAB_BYTES = 160 << 20
_SECOND_OUTPUT_BYTES = 72 << 20
_LSE_AND_TABLE_BYTES = 24 << 20

_MOST_LSES = 1 << 20  # Of one call.


def limits_for(shape: LayerShape, kernel: DenseKernel, most_tokens: int = 1 << 30) -> Limits:
    """A slab holds no more than `most_tokens`, so that short contexts take less memory."""
    token_bytes, row_bytes = _token_and_row_bytes(shape)
    slab_tokens = min(_SLAB_BYTES // token_bytes, most_tokens)
    spare_rows = _SECOND_OUTPUT_BYTES // row_bytes
    if kernel.writes_out:
        return Limits(slab_tokens, _MOST_LSES // shape.q_heads, min(spare_rows, slab_tokens))
    rows = min(spare_rows // 2, slab_tokens)  # It may hold its output twice, in parts and joined.
    return Limits(slab_tokens, rows, rows)


def _token_and_row_bytes(shape: LayerShape) -> tuple[int, int]:
    """Of a token's K and V, and of a row of q or of the output, whichever is wider."""
    dims, size = (shape.head_dim, shape.value_dim), shape.dtype.itemsize
    return shape.kv_heads * sum(dims) * size, shape.q_heads * max(dims) * size


def keys_and_values(
    shape: LayerShape, make: Callable[[int], Tensor], *outer: int
) -> tuple[Tensor, Tensor]:
    """Contiguous K and V, each [*outer, kv_heads, its dim], from one call of `make(elements)`."""
    heads = math.prod(outer) * shape.kv_heads
    sizes = [heads * shape.head_dim, heads * shape.value_dim]
    k, v = make(sum(sizes)).split_with_sizes(sizes)
    return k.view(*outer, shape.kv_heads, -1), v.view(*outer, shape.kv_heads, -1)


class _OwnCall(NamedTuple):
    """Neighbouring requests that stay on Thrud's kernel."""

    rows: slice
    page_table: Tensor
    seq_lens: Tensor
    q_starts: Tensor
    max_q_len: int


class _DenseCall(NamedTuple):
    sequences: Sequences
    spans: Tensor | None  # What to expand first, unless the kernel reads the pages.


@dataclass
class Plan:
    """One step's calls. Layers with the same route and page table share it."""

    page_table: Tensor
    end_row: int
    own: list[_OwnCall] = field(default_factory=list)
    # For some rows: their causal call, and then those whose results are merged into it.
    dense: list[tuple[slice, list[_DenseCall]]] = field(default_factory=list)


@dataclass(eq=False)
class Route:
    shape: LayerShape
    kernel: DenseKernel
    limits: Limits
    min_rows: int  # A request with fewer stays on Thrud's kernel.
    min_scores: int = 0  # So does a step whose long chunks have fewer rows x keys between them.

    def __post_init__(self) -> None:
        if self.shape.attention_chunk or self.shape.has_alibi:
            raise thrud.UnsupportedError("the dense route has no chunked attention or ALiBi")

    @property
    def most_bytes(self) -> int:
        """The most that `attend` takes from torch's allocator at once."""
        token_bytes, row_bytes = _token_and_row_bytes(self.shape)
        slab = 0 if self.kernel.reads_pages else self.limits.slab_tokens * token_bytes
        spare_rows = self.limits.merged_rows * (1 if self.kernel.writes_out else 2)
        return slab + spare_rows * row_bytes + _LSE_AND_TABLE_BYTES

    def plan(
        self,
        row_counts: Sequence[int],
        lengths: Sequence[int],
        page_table: Tensor,
        seq_lens: Tensor,
        q_starts: Tensor | None,
    ) -> Plan | None:
        """Plans a causal step, or returns None if all of it is best left to Thrud's kernel.

        The first two are the host's copies of `q_starts` and `seq_lens`. They need be exact only
        for requests of `min_rows` or more. A step with bidirectional spans must not be planned.
        """
        starts = list(accumulate(row_counts, initial=0))
        requests = list(map(Prompt, range(len(lengths)), starts, row_counts, lengths))
        prompts = list(filter(self._is_long, requests))
        if not prompts or sum(map(self.scores, prompts)) < self.min_scores:
            return None

        plan = Plan(page_table, end_row=starts[-1])
        for long, run in self._runs(requests):
            first, end = run[0].request, run[-1].request + 1
            rows = slice(starts[first], starts[end])
            if rows.start == rows.stop or (long and not self.kernel.reads_pages):
                continue
            if q_starts is None:
                q_starts = self._upload([starts])[0]
            run_starts = q_starts[first : end + 1]
            if rows.start > 0:
                run_starts = run_starts - rows.start
            counts = list(row_counts[first:end])
            pages = page_table[first:end], seq_lens[first:end]
            if long:
                paged = Sequences(counts, list(lengths[first:end]), run_starts, None, True, *pages)
                plan.dense.append((rows, [_DenseCall(paged, None)]))
            else:
                plan.own.append(_OwnCall(rows, *pages, run_starts, max(counts)))
        if not self.kernel.reads_pages:
            window, square_mask = self.shape.window, self.kernel.square_mask
            self._add_slabs(plan, cut_into_slabs(prompts, self.limits, window, square_mask))
        return plan

    def scores(self, prompt: Prompt) -> int:
        """About how many scores each head computes."""
        keys = prompt.length - prompt.rows // 2
        return prompt.rows * min(keys, self.shape.window or keys)

    def attend(
        self,
        plan: Plan,
        q: Tensor,
        cache: thrud.PagedCache,
        out: Tensor,
        *,
        sinks: Tensor | None = None,
        workspace: Tensor | None = None,
        pages: Sequence[Tensor] | None = None,
    ) -> None:
        """Writes what `thrud.attention` would to `out`. The step's tokens must be in the cache.

        A kernel that reads pages needs `pages`: the k and v that the cache wraps.
        """
        shape = self.shape
        for own in plan.own:
            thrud.attention(
                q[own.rows],
                cache,
                own.page_table,
                own.seq_lens,
                q_starts=own.q_starts,
                max_q_len=own.max_q_len,
                scale=shape.scale,
                window=shape.window,
                softcap=shape.softcap,
                sinks=sinks,
                out=out[own.rows],
                workspace=workspace,
            )
        if self.kernel.reads_pages:
            assert pages is not None
            k, v = pages
        else:  # Always the same size, so that torch's allocator reuses one block.
            k, v = keys_and_values(shape, q.new_empty, self.limits.slab_tokens)
        for rows, calls in plan.dense:
            self._attend_rows(calls, plan.page_table, q[rows], cache, k, v, out[rows], sinks)
        if plan.end_row < len(out):
            out[plan.end_row :].zero_()

    def _attend_rows(
        self,
        calls: list[_DenseCall],
        page_table: Tensor,
        q: Tensor,
        cache: thrud.PagedCache,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        sinks: Tensor | None,
    ) -> None:
        def run(call: _DenseCall, into: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = k, v
            if call.spans is not None:
                tokens = sum(call.sequences.key_counts)
                keys, values = k[:tokens], v[:tokens]
                cache.expand(page_table, call.spans, keys, values)
            return self.kernel.attend(self.shape, call.sequences, q, keys, values, into)

        result, lse = run(calls[0], out)
        if not self.kernel.writes_out:
            out.copy_(result)
        del result
        for call in calls[1:]:
            _, lse = thrud.merge(out, lse, *run(call, self._second_output(out)), out=out)
        if sinks is not None:
            self._add_sinks(q, cache.key_offset, lse, sinks, out)

    def _second_output(self, out: Tensor) -> Tensor:
        if not self.kernel.writes_out:
            return out  # Which it leaves alone.
        return out.new_empty(self.limits.merged_rows, *out.shape[1:])[: len(out)]

    def _add_sinks(
        self, q: Tensor, key_offset: Tensor | None, lse: Tensor, sinks: Tensor, out: Tensor
    ) -> None:
        """A sink takes a share of a row's weight, and adds no value."""
        block = max(1, self.limits.merged_rows * q.itemsize // 4)  # In float32, a second output.
        blocks = zip(q.split(block), lse.split(block), out.split(block), strict=True)
        for q_rows, lse_rows, out_rows in blocks:
            lead = lse_rows - sinks
            if key_offset is not None:  # Expanded keys lack it, which lowers a row's logits alike.
                grouped = q_rows.unflatten(1, (len(key_offset), -1))
                lead += self.shape.scale * (grouped * key_offset[:, None]).sum(-1).flatten(1)
            out_rows.mul_(lead.sigmoid_()[..., None])

    def _is_long(self, request: Prompt) -> bool:
        return self.min_rows <= request.rows <= request.length

    def _runs(self, requests: list[Prompt]) -> Iterator[tuple[bool, list[Prompt]]]:
        """Neighbours that can share a call, and whether they are long."""
        for long, neighbours in groupby(requests, self._is_long):
            run = list(neighbours)
            most = MOST_PROMPTS if long else len(run)
            yield from ((long, run[first : first + most]) for first in range(0, len(run), most))

    def _add_slabs(self, plan: Plan, slabs: list[Slab]) -> None:
        tables: list[list[int]] = []
        for slab in slabs:
            tables += (list(accumulate(x, initial=0)) for x in (slab.row_counts, slab.key_counts))
            tables.append(list(chain.from_iterable(slab.spans)))
        uploaded = iter(self._upload(tables))
        for slab in slabs:
            q_starts, k_starts, spans = next(uploaded), next(uploaded), next(uploaded)
            sequences = Sequences(slab.row_counts, slab.key_counts, q_starts, k_starts, slab.causal)
            if slab.causal:
                plan.dense.append((slice(slab.first_row, slab.end_row), []))
            plan.dense[-1][1].append(_DenseCall(sequences, spans.view(-1, 4)))

    def _upload(self, tables: list[list[int]]) -> Sequence[Tensor]:
        """In one copy, from pinned memory, so that the host does not wait for the GPU."""
        device = self.shape.device
        numbers = list(chain.from_iterable(tables))
        host = torch.tensor(
            numbers, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
        )
        return host.to(device, non_blocking=True).split_with_sizes(list(map(len, tables)))
