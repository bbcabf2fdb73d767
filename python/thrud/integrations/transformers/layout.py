"""Where a batch's tokens lie in one layer's pages.

transformers sees a cache as a grid of rows (sequences) and columns, some of them padding. Padding
is never stored: a row's real tokens lie end to end. Page p of row r is page `p * rows + r`, so
there is no allocator, and a cache grows at its end.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from thrud import UnsupportedError

PAGE_SIZE = 16


class Layout(NamedTuple):
    """A value, so that layers in the same state can share one `Change`."""

    real: tuple[bytes, ...] = ()  # For each row, a byte a column: 1 for a token, 0 for padding.
    dropped_pages: tuple[int, ...] = ()  # For each row, leading pages that left the window.
    pages_per_row: int = 0

    @property
    def columns(self) -> int:
        return len(self.real[0]) if self.real else 0

    def first_columns(self, count: int) -> "Layout":
        return self._replace(real=tuple(row[:count] for row in self.real))

    def select_rows(self, rows: Sequence[int]) -> "Layout":
        return self._replace(
            real=tuple(self.real[row] for row in rows),
            dropped_pages=tuple(self.dropped_pages[row] for row in rows),
        )


class Plan(NamedTuple):
    """The arguments of one step's attention call."""

    real_tokens: torch.Tensor | None  # If the step may have padding, the tokens to take, in order.
    slots: torch.Tensor
    page_table: torch.Tensor
    seq_lens: torch.Tensor
    q_starts: torch.Tensor | None
    window: int | None
    chunk: int | None  # Only if the page table may span more than one chunk.
    # For each row, where the host knows them: its real new tokens, and its `seq_lens`.
    new_tokens: list[int] | None = None
    lengths: list[int] | None = None


class Change(NamedTuple):
    """What one step does to a layer that grows."""

    layout: Layout
    kept_pages: torch.Tensor | None  # If set, new storage is needed, which begins with these.
    plan: Plan


def host_tensor(values: Sequence[int]) -> torch.Tensor:
    """On the CPU, whatever `torch.set_default_device` says."""
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def pack(is_real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A plan's `real_tokens` and `q_starts`, without reading the device.

    Padding cannot be left out of a fixed shape. It goes last, where no request owns it.
    """
    order = torch.argsort((~is_real).flatten().byte(), stable=True)
    return order, torch.nn.functional.pad(is_real.sum(1).cumsum(0), (1, 0)).int()


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def chunk_period(chunk: int) -> int:
    """Attention counts chunks from a page table's start, so it moves by multiples of this."""
    return math.lcm(chunk, PAGE_SIZE)


def plan_step(
    before: Layout,
    real: tuple[bytes, ...],
    *,
    window: int | None,
    chunk: int | None,
    may_drop: bool,
    device: torch.device,
) -> Change:
    """Plans the step that extends `before` to the columns of `real`."""
    rows = len(real)
    if not before.real:
        before = Layout((b"",) * rows, (0,) * rows)
    check_extends(before, real)
    past = [row.count(1) for row in before.real]
    total = [row.count(1) for row in real]
    dropped = _dropped_pages(before, past, window, chunk, may_drop)
    lengths = [count - pages * PAGE_SIZE for count, pages in zip(total, dropped, strict=True)]

    pages_per_row, kept_pages = before.pages_per_row, None
    needed = max(1, pages_for(max(lengths)))
    if needed > pages_per_row or dropped != before.dropped_pages:
        # Growing by an eighth makes copies rare, and wastes little.
        pages_per_row = needed + needed // 8
        kept_pages = _kept_pages(before, dropped, pages_per_row).to(device)

    new = bytearray().join(row[before.columns :] for row in real)
    is_real = torch.frombuffer(new, dtype=torch.bool).view(rows, -1)
    counts = is_real.sum(1, keepdim=True)
    seq_lens = host_tensor(lengths)
    places = seq_lens[:, None] - counts + is_real.cumsum(1) - 1
    pages = places // PAGE_SIZE * rows + host_tensor(range(rows))[:, None]
    slots = (pages * PAGE_SIZE + places % PAGE_SIZE).flatten()

    real_tokens = q_starts = None
    if 0 in new:
        real_tokens = is_real.flatten().nonzero().flatten()
        slots = slots[real_tokens]
        real_tokens = real_tokens.to(device)
        q_starts = host_tensor([0, *counts.flatten().cumsum(0).tolist()]).to(device, torch.int32)

    page_ids = torch.arange(pages_per_row * rows, dtype=torch.int32, device=device)
    plan = Plan(
        real_tokens=real_tokens,
        slots=slots.to(device),
        page_table=page_ids.view(pages_per_row, rows).T.contiguous(),
        seq_lens=seq_lens.to(device, torch.int32),
        q_starts=q_starts,
        window=None if chunk else window,
        chunk=chunk if chunk and max(lengths) > chunk else None,
        new_tokens=[after - earlier for after, earlier in zip(total, past, strict=True)],
        lengths=lengths,
    )
    return Change(Layout(real, dropped, pages_per_row), kept_pages, plan)


def check_extends(before: Layout, real: tuple[bytes, ...]) -> None:
    if len(real) != len(before.real):
        raise ValueError(f"the batch has {len(real)} rows but its cache has {len(before.real)}")
    if not all(map(bytes.startswith, real, before.real)):
        raise UnsupportedError(
            "attention_mask has changed for tokens that are already cached; pass the mask that "
            "they were stored with, extended by the new tokens"
        )


def _dropped_pages(
    before: Layout, past: list[int], window: int | None, chunk: int | None, may_drop: bool
) -> tuple[int, ...]:
    if window is None:
        return before.dropped_pages
    if chunk is None:
        unseen = tuple(max(0, count - window + 1) // PAGE_SIZE for count in past)
    else:
        unseen = tuple((count - count % chunk_period(chunk)) // PAGE_SIZE for count in past)
    gains = [now - then for now, then in zip(unseen, before.dropped_pages, strict=True)]
    if min(gains) < 0:
        raise UnsupportedError(
            "the cache was cropped back to tokens that had left the sliding window; call its "
            "activate_past_recording() before adding tokens that may be cropped"
        )
    # Once earlier chunks are gone, attention needs no chunk mask.
    worth_a_copy = chunk is not None or 4 * max(gains) >= before.pages_per_row
    return unseen if may_drop and worth_a_copy else before.dropped_pages


def _kept_pages(before: Layout, dropped: tuple[int, ...], pages_per_row: int) -> torch.Tensor:
    rows = len(dropped)
    shift = host_tensor(dropped) - host_tensor(before.dropped_pages)
    sources = host_tensor(range(min(before.pages_per_row, pages_per_row)))[:, None] + shift
    # Past a row's end any page will do: nothing reads it before it is written.
    return (sources.clamp(max=before.pages_per_row - 1) * rows + host_tensor(range(rows))).flatten()
