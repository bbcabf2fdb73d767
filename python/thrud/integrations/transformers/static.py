"""A layer of a `StaticCache`, whose pages never move and whose length lives on the device.

Nothing that a step needs is read on the host, so decoding compiles to one CUDA graph. Pages lie as
in `layout`. A sliding-window layer is a ring: page p of a row is kept in place `p % pages_per_row`.
"""

from typing import Any

import torch

from thrud import PagedCache, UnsupportedError
from thrud.integrations.transformers.cache import PagedLayer, Storage
from thrud.integrations.transformers.layout import (
    PAGE_SIZE,
    Layout,
    Plan,
    check_extends,
    chunk_period,
    pack,
    pages_for,
)
from thrud.integrations.transformers.step import Step


class StaticPagedLayer(PagedLayer):
    """`layout.real` lacks the tokens of compiled steps, which the host never sees."""

    is_compileable = True
    cumulative_length: Any  # A tensor of one integer, which transformers types as an int.

    def __init__(self, max_cache_len: int, *, is_sliding: bool, most_columns: float) -> None:
        """`most_columns` is what the whole cache holds, so that its first layer refuses more."""
        PagedLayer.__init__(self, sliding_window=max_cache_len if is_sliding else None)
        self.max_cache_len = max_cache_len
        self._most_columns = most_columns
        self.is_croppable = not is_sliding
        self.cumulative_length = torch.tensor(0, device="cpu")
        self.batch_size = 0
        self._wide_ring: PagedCache | None = None  # Stands in for the ring during a longer step.

    def allocate(self, storage: Storage, layout: Layout, device: torch.device) -> PagedCache:
        self.batch_size = len(layout.real)
        self.cumulative_length = self.cumulative_length.to(device)
        torch._dynamo.mark_static_address(self.cumulative_length)
        return super().allocate(storage, layout, device)

    def make_pages(self, storage: Storage, rows: int, tokens: int, device: torch.device) -> None:
        """Steps of up to `tokens` will allocate nothing."""
        pages = pages_for(self._ring_tokens(tokens) if self.is_sliding else self.max_cache_len)
        self.allocate(storage, Layout((b"",) * rows, (0,) * rows, pages), device)

    def lacks_room(self, tokens: int) -> bool:
        if self.pages is None or not self.is_sliding:
            return self.pages is None
        ring = self.pages if self._wide_ring is None else self._wide_ring
        return ring.num_pages // self.batch_size * PAGE_SIZE < self._ring_tokens(tokens)

    @torch.compiler.disable(  # type: ignore[untyped-decorator]
        reason="Thrud allocates pages outside the graph: run the prompt through the uncompiled "
        "model, or compile model.forward in place of the model"
    )
    def reserve(self, storage: Storage, rows: int, tokens: int, device: torch.device) -> None:
        """Allocates all that the next step needs."""
        if self.pages is None:
            self.make_pages(storage, rows, 1, device)
        if self.lacks_room(tokens):
            assert self.storage is not None
            pages = pages_for(self._ring_tokens(tokens)) * self.batch_size
            self._wide_ring = self.storage.allocate(pages, device)

    def _ring_tokens(self, step_tokens: int) -> int:
        """The window may begin anywhere in its first page."""
        return PAGE_SIZE - 1 + self.max_cache_len - 1 + step_tokens

    def make_room(
        self, step: Step, storage: Storage, device: torch.device
    ) -> tuple[PagedCache, Plan]:
        self._check_storage(storage, device)
        if self.lacks_room(step.tokens):
            self.reserve(storage, step.rows, step.tokens, device)
        assert self.pages is not None
        if step.rows != self.batch_size:
            raise ValueError(f"the batch has {step.rows} rows but its cache has {self.batch_size}")
        if not _is_recorded(device):
            self._check_on_host(step)
        self.cumulative_length.add_(step.tokens)

        if self._wide_ring is not None:
            self._copy_window(self.pages, self._wide_ring, step.counts()[0].to(device))
            return self._wide_ring, self._plan(step, self._wide_ring)
        like_layers = self.is_sliding, device
        if like_layers not in step.static_plans:
            step.static_plans[like_layers] = self._plan(step, self.pages)
        return self.pages, step.static_plans[like_layers]

    def settle(self, step: Step) -> None:
        if self._wide_ring is not None and self.pages is not None:
            past, is_real = step.counts()
            lengths = (past + is_real.sum(1)).to(self.pages.device)
            self._copy_window(self._wide_ring, self.pages, lengths)
            self._wide_ring = None

    def _check_on_host(self, step: Step) -> None:
        """A graph cannot raise. There, a step past the cache's end gives NaN on a GPU."""
        is_short_window = self.is_sliding and (step.window or 0) > self.max_cache_len
        most = self.max_cache_len if is_short_window else self._most_columns
        if step.columns > most:
            raise ValueError(
                f"the static cache holds {most} tokens, and this call would make "
                f"{step.columns}; raise max_cache_len"
            )
        if step.tokens > 1:
            self._check_window(step)
        check_extends(self.layout.first_columns(step.columns - step.tokens), step.real)
        self.layout = self.layout._replace(real=step.real)

    def _plan(self, step: Step, pages: PagedCache) -> Plan:
        past, is_real = (counts.to(pages.device) for counts in step.counts())
        pages_per_row, counts = pages.num_pages // step.rows, is_real.sum(1)
        window, chunk = self.sliding_window or step.window, step.chunk
        if chunk is None:
            first_page, table_pages = self._first_page(past), pages_per_row
        else:  # The table may go round the ring more than once, but earlier chunks are not read.
            period = chunk_period(chunk)
            first_page = (past - past % period) // PAGE_SIZE
            table_pages = pages_for(period - 1 + step.tokens)
            window, chunk = None, None if step.tokens == 1 and period == chunk else chunk
        page_table = _page_ids(first_page, table_pages, pages_per_row)

        places = past[:, None] + is_real.cumsum(1) - 1
        page = places // PAGE_SIZE % pages_per_row if self.is_sliding else places // PAGE_SIZE
        row = torch.arange(step.rows, device=pages.device)[:, None]
        slots = (page * step.rows + row) * PAGE_SIZE + places % PAGE_SIZE
        slots = torch.where(is_real, slots, -1).flatten()

        real_tokens = q_starts = None
        if step.tokens > 1 and step.may_have_padding:
            real_tokens, q_starts = pack(is_real)
            slots = slots[real_tokens]
        seq_lens = (past + counts - first_page * PAGE_SIZE).int()
        plan = Plan(real_tokens, slots, page_table.int(), seq_lens, q_starts, window, chunk)
        return plan if step.tokens == 1 or _is_recorded(pages.device) else _on_host(plan, counts)

    def _first_page(self, lengths: torch.Tensor) -> torch.Tensor:
        """For each row, the first page that its next token sees."""
        if not self.is_sliding:
            return torch.zeros_like(lengths)
        return (lengths - self.max_cache_len + 1).clamp(min=0) // PAGE_SIZE

    def _copy_window(self, source: PagedCache, target: PagedCache, lengths: torch.Tensor) -> None:
        first_page, count = self._first_page(lengths), self.layout.pages_per_row
        source_ids = _page_ids(first_page, count, source.num_pages // self.batch_size)
        target_ids = _page_ids(first_page, count, target.num_pages // self.batch_size)
        target.data[target_ids] = source.data[source_ids]

    def get_seq_length(self) -> int:
        """A tensor once there are pages, as in transformers' own static layer."""
        return 0 if self.pages is None else self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_max_length(self) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        self._keep_columns(0)

    def _keep_columns(self, columns: int) -> None:
        held = int(self.cumulative_length)
        if self.is_sliding and 0 < columns < held and held > self.max_cache_len:
            raise UnsupportedError("a static cache cannot be cropped once its window has moved")
        with torch.inference_mode():  # The only mode that may change a tensor made in it.
            self.cumulative_length.fill_(columns)
        self.layout = self.layout.first_columns(columns)

    def _move(self, storage: Storage, layout: Layout, kept_pages: torch.Tensor) -> None:
        if self.pages is None or len(layout.real) != self.batch_size:
            return super()._move(storage, layout, kept_pages)
        with torch.inference_mode():
            self.pages.data.copy_(self.pages.data[kept_pages])  # In place, as graphs need.
        self.layout = layout
        return None


def _page_ids(first_page: torch.Tensor, count: int, pages_per_row: int) -> torch.Tensor:
    """[rows, count]: where each row keeps its pages from `first_page` on."""
    rows, device = len(first_page), first_page.device
    places = (first_page[:, None] + torch.arange(count, device=device)) % pages_per_row
    return places * rows + torch.arange(rows, device=device)[:, None]


def _on_host(plan: Plan, counts: torch.Tensor) -> Plan:
    """For an eager prompt, which can afford to wait for its lengths and so leave padding out."""
    new_tokens, lengths = counts.tolist(), plan.seq_lens.tolist()
    chunk = plan.chunk if plan.chunk and max(lengths) > plan.chunk else None
    plan = plan._replace(new_tokens=new_tokens, lengths=lengths, chunk=chunk)
    if plan.real_tokens is None or sum(new_tokens) == len(plan.slots):
        return plan._replace(real_tokens=None, q_starts=None)
    real = slice(sum(new_tokens))
    return plan._replace(real_tokens=plan.real_tokens[real], slots=plan.slots[real])


def _is_recorded(device: torch.device) -> bool:
    """Whether this call will be replayed later without its Python."""
    if torch.compiler.is_compiling():
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
