"""One layer of a transformers cache, held in Thrud's pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from thrud import Calibration, PagedCache, UnsupportedError
from thrud.integrations.transformers.layout import PAGE_SIZE, Layout, Plan, host_tensor
from thrud.integrations.transformers.step import Step


@dataclass(frozen=True)
class Storage:
    """How one attention module's K and V are stored."""

    format: str
    kv_heads: int
    head_dim: int
    calibration: Calibration | None

    def allocate(self, num_pages: int, device: torch.device) -> PagedCache:
        return PagedCache(
            num_pages,
            PAGE_SIZE,
            self.kv_heads,
            self.head_dim,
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

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"K and V are in Thrud's pages, which only Thrud's attention reads (.{name} was used)"
        )


class PagedLayer(CacheLayerMixin):
    """A cache layer whose `pages` (a `thrud.PagedCache`, or None while empty) grow as needed."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, *, sliding_window: int | None = None, record_past: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None
        self.record_past = record_past
        self.reset()

    def reset(self) -> None:
        self.pages: PagedCache | None = None
        self.is_initialized = False
        self._storage: Storage | None = None
        self._layout = Layout()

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
        """Extends the layer by the step's tokens, which the caller must then append."""
        old = self.pages
        if old is not None and (old.format != storage.format or old.device != device):
            raise ValueError(
                f"this cache holds {old.format} on {old.device}, but the model now uses "
                f"{storage.format} on {device}; start a new cache"
            )
        if self.sliding_window and step.window is None and step.columns > self.sliding_window:
            raise UnsupportedError(
                f"the model's config has a sliding window of {self.sliding_window} tokens that its "
                "mask lacks, so attention over more tokens is not defined"
            )
        plan = step.plan(self._layout, may_drop=not self.record_past, device=device)
        # Stored tokens are only readable with the calibration that they were written with.
        self._storage = self._storage or storage
        if plan.kept_pages is not None:
            self._move(plan.layout, plan.kept_pages)
        self._layout = plan.layout
        self.is_initialized = True
        assert self.pages is not None
        return self.pages, plan

    def get_seq_length(self) -> int:
        return self._layout.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._layout.columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keeps tokens that leave a sliding window, so that `crop` can go back to them."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """Removes that many tokens if negative. If positive, it is the length to keep."""
        count = int(tokens_to_remove)
        columns = count if count > 0 else self._layout.columns + count
        if columns > 0:
            self._layout = self._layout.first_columns(columns)
        else:
            self.reset()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select_rows([row for row in range(len(self._layout.real)) for _ in range(repeats)])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.pages is not None:
            rows = host_tensor(range(len(self._layout.real)))
            self._select_rows(rows[torch.as_tensor(indices, device="cpu")].tolist())

    def _select_rows(self, rows: Sequence[int]) -> None:
        old_rows = len(self._layout.real)
        if self.pages is None or list(rows) == list(range(old_rows)):
            return
        pages = host_tensor(range(self._layout.pages_per_row))[:, None] * old_rows + host_tensor(
            rows
        )
        layout = self._layout.select_rows(rows)
        self._move(layout, pages.flatten().to(self.pages.device))
        self._layout = layout

    def _move(self, layout: Layout, kept_pages: torch.Tensor) -> None:
        assert self._storage is not None
        pages = self._storage.allocate(layout.pages_per_row * len(layout.real), kept_pages.device)
        if self.pages is not None:
            torch.index_select(self.pages.data, 0, kept_pages, out=pages.data[: len(kept_pages)])
        self.pages = pages


def adopt(cache: Cache) -> None:
    """Replaces a stock cache's empty attention layers with paged ones, in place.

    The cache object stays the caller's own, and keeps any layers of recurrent state.
    """
    if getattr(cache, "offloading", False) or not hasattr(cache, "layers"):
        raise UnsupportedError("Thrud's pages cannot be offloaded, or serve cross-attention")
    stock = {
        index: layer
        for index, layer in enumerate(cache.layers)
        if type(layer) is not PagedLayer and isinstance(layer, CacheLayerMixin)
    }
    for layer in stock.values():
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise UnsupportedError(
                f"Thrud's pages can replace the plain layers of a DynamicCache, but not the "
                f"{type(layer).__name__} of a {type(cache).__name__}"
            )
        if layer.get_seq_length() > 0:
            raise UnsupportedError(
                "this cache was filled without Thrud; pass an empty one, or none"
            )
    for index, layer in stock.items():
        cache.layers[index] = PagedLayer(
            sliding_window=getattr(layer, "sliding_window", None),
            record_past=getattr(layer, "record_past", False),
        )
    if cache.layer_class_to_replicate is not None:
        cache.layer_class_to_replicate = PagedLayer
