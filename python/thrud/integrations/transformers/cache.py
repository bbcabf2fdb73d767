"""One layer of a transformers cache, held in Thrud's pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin

from thrud import Calibration, PagedCache, UnsupportedError
from thrud.integrations.transformers.layout import PAGE_SIZE, Layout, Plan, host_tensor
from thrud.integrations.transformers.step import NotATensorError, Step


@dataclass(frozen=True)
class Storage:
    """How one attention module's K and V are stored."""

    format: str
    kv_heads: int
    head_dim: int
    v_head_dim: int
    calibration: Calibration | None

    def allocate(self, num_pages: int, device: torch.device) -> PagedCache:
        return PagedCache(
            num_pages,
            PAGE_SIZE,
            self.kv_heads,
            self.head_dim,
            v_head_dim=self.v_head_dim,
            format=self.format,
            device=device,
            calibration=self.calibration,
        )


class NewTokens:
    """What `update` returns in place of all K and V: this step's, and the layer to put them in.

    It is no tensor, so a model that works on K or V after caching them fails and is refused.
    """

    def __init__(self, layer: "PagedLayer", k: torch.Tensor, v: torch.Tensor) -> None:
        self.layer = layer
        self.k = k
        self.v = v
        # Where attention has put them. Later layers that share these K and V only read there.
        self.stored: tuple[PagedCache, Plan] | None = None

    def to(self, device: torch.device, non_blocking: bool = False) -> "NewTokens":
        """A layer that shares K and V asks for them on its own device."""
        if device != self.k.device:
            raise UnsupportedError("layers that share K and V must be on one device")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise NotATensorError(
            f"the model works on K or V after caching them (.{name}), but they are in Thrud's "
            "pages, which only Thrud's attention reads"
        )


class PagedLayer(CacheLayerMixin):
    """A cache layer whose `pages` (a `thrud.PagedCache`, or None while empty) grow as needed."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, *, sliding_window: int | None = None, record_past: bool = False) -> None:
        CacheLayerMixin.__init__(self)
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None
        self.record_past = record_past
        self._clear()

    def reset(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.pages: PagedCache | None = None
        self.is_initialized = False
        self.storage: Storage | None = None
        self.layout = Layout()

    def allocate(self, storage: Storage, layout: Layout, device: torch.device) -> PagedCache:
        """Gives the layer empty pages, which the caller fills with the tokens of `layout`."""
        self.pages = storage.allocate(layout.pages_per_row * len(layout.real), device)
        self.storage, self.layout, self.is_initialized = storage, layout, True
        return self.pages

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Does nothing: only `make_room` knows the format."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any]:
        tokens = NewTokens(self, key_states, value_states)
        return tokens, tokens

    def make_room(
        self, step: Step, storage: Storage, device: torch.device
    ) -> tuple[PagedCache, Plan]:
        """Extends the layer by the step's tokens. The caller appends them, then calls `settle`."""
        self._check_storage(storage, device)
        self._check_window(step)
        if self.layout.columns + step.tokens != step.columns:
            raise UnsupportedError(
                "the cache's layers are out of step: an earlier call was interrupted, and a new "
                "cache is needed"
            )
        change = step.change(self.layout, may_drop=not self.record_past, device=device)
        if change.kept_pages is not None:
            # Stored tokens are only readable with the calibration that they were written with.
            self._move(self.storage or storage, change.layout, change.kept_pages)
        self.layout = change.layout
        assert self.pages is not None
        return self.pages, change.plan

    def settle(self, step: Step) -> None:
        """A layer that grows has nothing left to do."""

    def get_seq_length(self) -> int:
        return self.layout.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.layout.columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keeps tokens that leave a sliding window, so that `crop` can go back to them."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """Removes that many tokens if negative. If positive, it is the length to keep."""
        count, columns = int(tokens_to_remove), int(self.get_seq_length())
        self._keep_columns(min(count, columns) if count > 0 else max(0, columns + count))

    def _keep_columns(self, columns: int) -> None:
        if columns:
            self.layout = self.layout.first_columns(columns)
        else:
            self._clear()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select_rows([row for row in range(len(self.layout.real)) for _ in range(repeats)])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.pages is not None:
            rows = host_tensor(range(len(self.layout.real)))
            self._select_rows(rows[torch.as_tensor(indices, device="cpu")].tolist())

    def _select_rows(self, rows: Sequence[int]) -> None:
        old_rows = len(self.layout.real)
        if self.pages is None or self.storage is None or list(rows) == list(range(old_rows)):
            return
        firsts = host_tensor(range(self.layout.pages_per_row))[:, None] * old_rows
        kept_pages = (firsts + host_tensor(rows)).flatten().to(self.pages.device)
        self._move(self.storage, self.layout.select_rows(rows), kept_pages)

    def _move(self, storage: Storage, layout: Layout, kept_pages: torch.Tensor) -> None:
        old = self.pages
        pages = self.allocate(storage, layout, kept_pages.device)
        if old is not None:
            torch.index_select(old.data, 0, kept_pages, out=pages.data[: len(kept_pages)])

    def _check_storage(self, storage: Storage, device: torch.device) -> None:
        old = self.pages
        if old is not None and (old.format != storage.format or old.device != device):
            raise ValueError(
                f"this cache holds {old.format} on {old.device}, but the model now uses "
                f"{storage.format} on {device}; start a new cache"
            )

    def _check_window(self, step: Step) -> None:
        if self.sliding_window and step.window is None and step.columns > self.sliding_window:
            raise UnsupportedError(
                f"the model's config has a sliding window of {self.sliding_window} tokens that its "
                "mask lacks, so attention over more tokens is not defined"
            )
