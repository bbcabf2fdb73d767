"""The random data that every kernel is given, and the result that it must reach."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor

from thrud.tools.bench.attention.cases import Case, Mask, Part
from thrud.tools.common.clocks import CALLS
from thrud.tools.common.paging import STORED_TYPES, ints

# Runs on copy i of the cache. Its results, joined, are [tokens, q_heads, v_head_dim].
Attend = Callable[[int], Sequence[Tensor]]

# The newest values are larger, so that a wrong mask shows even behind a long context.
_LOUD_TOKENS, _LOUDNESS = 8, 32
_MAX_LOGITS = 1 << 27  # The reference holds no more than this many at once.
_SPANS, _SPAN_TOKENS = 8, 256  # As the images of a long chat.


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Arena:
    """Memory for the copies of one cache at a time. Allocating anew takes longer than timing."""

    _CPU_BYTES = 512 << 20  # More than a processor's last-level cache.

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)
        self._budget = memory_bytes(device) // 4 if device.type == "cuda" else self._CPU_BYTES

    def copies(self, size: int) -> Tensor:
        """Returns uint8 [copies, size]. It reuses the memory that the last call returned."""
        count = min(math.ceil(self._budget / size), CALLS)
        if len(self._memory) < count * size:
            self._memory = self._memory.new_empty(0)
            torch.cuda.empty_cache()
            self._memory = self._memory.new_empty(count * size)
        return self._memory[: count * size].view(count, size)


class Problem:
    """Keys and values, each [all tokens, kv_heads, its dim], for all cases with these lengths."""

    def __init__(self, case: Case, device: torch.device, arena: Arena) -> None:
        self.device, self.arena, self.lengths = device, arena, case.lengths
        rows = sum(self.lengths), case.heads.kv_heads
        dims = case.heads.head_dim, case.heads.value_dim

        # 12 bytes a value cover the data, a cache, and the reference's copy and temporaries.
        if (needed := 12 * math.prod(rows) * sum(dims)) > memory_bytes(device):
            raise MemoryError(f"batch {case.batch.name} needs {needed >> 30} GiB on {device}")
        torch.manual_seed(0)
        self.k, self.v = (torch.randn(*rows, d, dtype=torch.bfloat16, device=device) for d in dims)
        self.v[self.newest([_LOUD_TOKENS] * len(self.lengths))] *= _LOUDNESS
        self.seq_lens = ints(self.lengths, device)
        self._queries: dict[Case, Tensor] = {}
        self._expected: dict[tuple[Case, str, Mask], Tensor] = {}

    def newest(self, counts: Sequence[int]) -> Tensor:
        """The indices of each request's last tokens."""
        spans = zip(accumulate(self.lengths), map(min, counts, self.lengths), strict=True)
        return ints((at for end, count in spans for at in range(end - count, end)), self.device)

    def q(self, case: Case) -> Tensor:
        if case not in self._queries:
            shape = sum(case.rows), case.heads.q_heads, case.heads.head_dim
            self._queries[case] = torch.randn(shape, dtype=torch.bfloat16, device=self.device)
        return self._queries[case]

    def q_starts(self, case: Case) -> Tensor:
        return ints(accumulate(case.rows, initial=0), self.device)

    def stored(self, format: str) -> tuple[Tensor, Tensor]:
        """What a plain format keeps of the keys and values."""
        return self.k.to(STORED_TYPES[format]), self.v.to(STORED_TYPES[format])

    def mask_options(self, case: Case, mask: Mask, requests: slice) -> dict[str, Any]:
        """For `thrud.attention`. Each reads the tokens that the case does, so times compare."""
        if mask == "spans":
            spans = [_spans(length) for length in self.lengths[requests]]
            return {"spans": self.seq_lens.new_tensor(spans), "spans_in_window": True}
        if mask == "chunk":
            return {"attention_chunk": max(self.lengths)}
        return {"alibi_slopes": _slopes(case.heads.q_heads, self.device)} if mask else {}

    def expect(
        self,
        cases: Iterable[Case],
        format: str,
        k: Tensor,
        v: Tensor,
        masks: Iterable[Mask] = ("",),
    ) -> None:
        """Works out each case in float32, over the keys and values that the format holds."""
        for case, mask in product(cases, masks):
            if (case, format, mask) not in self._expected:
                parts = split_parts(case, self.q(case), k, v)
                results = [_reference(*part[1:], case.window, mask) for part in parts]
                self._expected[case, format, mask] = torch.cat(results)

    def error(self, case: Case, format: str, results: Sequence[Tensor], mask: Mask = "") -> float:
        """The relative L2 error of the worst request. NaN counts as infinite."""
        expected = self._expected[case, format, mask]
        actual = torch.cat([result.reshape(-1, *expected.shape[1:]) for result in results])
        squares = torch.stack([actual.float() - expected, expected]).square().sum((2, 3))
        owner = torch.repeat_interleave(ints(case.rows, self.device).long())
        wrong, whole = squares.new_zeros(2, len(case.rows)).index_add_(1, owner, squares)
        return float((wrong / whole).sqrt().nan_to_num(math.inf, math.inf).max())


def split_parts(
    case: Case, q: Tensor, k: Tensor, v: Tensor
) -> Iterator[tuple[Part, Tensor, Tensor, Tensor]]:
    """Each part with its q, k and v, viewed as [requests, tokens, heads, head_dim]."""
    row = token = 0
    for part in case.parts:
        rows = slice(row, row := row + part.requests * part.rows)
        tokens = slice(token, token := token + part.requests * part.length)
        queries, keys, values = (
            x.view(part.requests, -1, *x.shape[1:]) for x in (q[rows], k[tokens], v[tokens])
        )
        yield part, queries, keys, values


def hidden_tokens(rows: int, length: int, window: int | None, device: torch.device) -> Tensor:
    """[rows, length]: true where a row may not see a token."""
    positions = torch.arange(length, device=device)
    own = positions[-rows:, None]
    return (positions > own) | (positions <= own - (window or length))


def _spans(length: int) -> list[tuple[int, int]]:
    """Evenly spread, with the last at the end, so that it holds the step's rows."""
    ends = (length * (index + 1) // _SPANS for index in range(_SPANS))
    return [(end - min(_SPAN_TOKENS, length // _SPANS), end) for end in ends]


def _slopes(q_heads: int, device: torch.device) -> Tensor:
    return torch.exp2(-8 * torch.arange(1, q_heads + 1, device=device) / q_heads)


def _reference(q: Tensor, k: Tensor, v: Tensor, window: int | None, mask: Mask) -> Tensor:
    requests, rows, q_heads, dim = q.shape
    _, length, kv_heads, _ = k.shape
    group = q_heads // kv_heads
    grouped = q.float().view(requests, rows, kv_heads, group, dim) * dim**-0.5
    hidden = hidden_tokens(rows, length, window, q.device)[:, None]
    positions = torch.arange(length, device=q.device)
    own = positions[-rows:, None, None]
    for first, end in _spans(length) if mask == "spans" else ():
        hidden &= ~((first <= own) & (own < positions) & (positions < end))
    slopes = _slopes(q_heads, q.device).view(kv_heads, group, 1)
    out: Tensor = grouped.new_empty(*grouped.shape[:-1], v.shape[-1])
    step = max(_MAX_LOGITS // (requests * group * length), 1)
    for head in range(kv_heads):
        keys, values = k[:, :, head].float(), v[:, :, head].float()
        for first in range(0, rows, step):
            some = slice(first, first + step)
            logits = torch.einsum("rngd,rtd->rngt", grouped[:, some, head], keys)
            if mask == "alibi":
                logits -= slopes[head] * (own[some] - positions)
            weights = logits.masked_fill_(hidden[some], -math.inf).softmax(-1)
            out[:, some, head] = torch.einsum("rngt,rtd->rngd", weights, values)
    return out.view(requests * rows, q_heads, -1)
