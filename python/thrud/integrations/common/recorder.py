"""Collects a layer's q, k and v during calibration, while its packed cache is not fit for use."""

from typing import NamedTuple

from torch import Tensor

import thrud


class Placement(NamedTuple):
    """Where one calibration step's snippets lie. Both tensors are indexed by vLLM's page id."""

    snippet: Tensor  # Which of the step's snippets owns the page, or -1.
    origin: Tensor  # The position of the page's first token, counted from that snippet's start.


class Recorder:
    """Keeps each snippet in one page of a small 16-bit cache.

    To vLLM a snippet is the end of a long prompt, which puts it at its position. The rest of that
    prompt does not exist, so attention here sees the snippet alone.
    """

    def __init__(self, cache: thrud.PagedCache) -> None:
        self._cache = cache
        self._sums = thrud.CalibrationSums(
            cache.kv_heads, cache.head_dim, v_head_dim=cache.v_head_dim, device=cache.device
        )

    def begin_step(self, placement: Placement, page_size: int, kernel_page_size: int) -> None:
        """If any backend needs smaller pages, vLLM cuts each up, and page tables name the parts."""
        self._placement = placement
        self._page_size = page_size
        self._parts = page_size // kernel_page_size
        self._lengths = placement.snippet.new_zeros(self._cache.num_pages)
        self._cache.data.zero_()

    def append(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        span = self._cache.page_size
        pages = slots.clamp(min=0) // self._page_size  # Padding joins the null page.
        snippet = self._placement.snippet[pages]
        position = self._placement.origin[pages] + slots % self._page_size
        real = (snippet >= 0) & (position >= 0) & (position < span)
        k, v, snippet, position = k[real], v[real], snippet[real], position[real]
        self._cache.append(k, v, snippet * span + position)
        self._lengths.scatter_reduce_(0, snippet, position + 1, "amax")
        self._sums.add(k=k, v=v)

    def context_for(
        self, q: Tensor, q_starts: Tensor, page_table: Tensor
    ) -> tuple[thrud.PagedCache, Tensor, Tensor]:
        """Records `q`, and returns the cache, page table and lengths for it to attend over."""
        self._sums.add(q=q[: int(q_starts[-1])])
        page_table = page_table // self._parts
        # A row may end in page ids left by an earlier step, but its first real page is its own.
        first = (page_table > 0).byte().argmax(dim=1, keepdim=True)
        snippet = self._placement.snippet[page_table.gather(1, first).long()].clamp(min=0)
        return self._cache, snippet.int(), self._lengths[snippet[:, 0]].int()

    def fit(self) -> thrud.Calibration:
        return self._sums.fit()
