"""Turns the empty layers of transformers' own caches into paged ones."""

import math
from collections.abc import Collection
from typing import Any

import torch
from transformers import cache_utils as stock

from thrud import UnsupportedError
from thrud.integrations.transformers.cache import PagedLayer
from thrud.integrations.transformers.static import StaticPagedLayer


class _WithState:
    """For a layer that holds recurrent state beside its pages, as Falcon-H1's do."""

    def lazy_initialization(self: Any, *keys_and_values: torch.Tensor, **states: Any) -> None:
        if states:
            stock.LinearAttentionLayer.lazy_initialization(self, **states)

    def reset(self: Any) -> None:
        stock.LinearAttentionLayer.reset(self)
        super().reset()  # type: ignore[misc]

    def reorder_cache(self: Any, beam_idx: Any) -> None:
        stock.LinearAttentionLayer.reorder_cache(self, beam_idx)
        super().reorder_cache(beam_idx)  # type: ignore[misc]

    def activate_past_recording(self: Any, **options: Any) -> None:
        stock.LinearAttentionLayer.activate_past_recording(self, **options)

    def crop(self: Any, tokens_to_remove: int) -> None:
        stock.LinearAttentionLayer.crop(self, tokens_to_remove)
        super().crop(tokens_to_remove)  # type: ignore[misc]


class HybridPagedLayer(_WithState, PagedLayer, stock.LinearAttentionLayer):  # type: ignore[misc]
    is_croppable = stock.LinearAttentionLayer.is_croppable


class StaticHybridPagedLayer(_WithState, StaticPagedLayer, stock.LinearAttentionLayer):  # type: ignore[misc]
    pass


_REPLACEMENTS: dict[type, type[PagedLayer]] = {
    stock.DynamicLayer: PagedLayer,
    stock.DynamicSlidingWindowLayer: PagedLayer,
    stock.StaticLayer: StaticPagedLayer,
    stock.StaticSlidingWindowLayer: StaticPagedLayer,
    stock.LinearAttentionAndFullAttentionLayer: HybridPagedLayer,
    stock.LinearAttentionAndSlidingWindowAttentionLayer: HybridPagedLayer,
    stock.LinearAttentionAndStaticFullAttentionLayer: StaticHybridPagedLayer,
    stock.LinearAttentionAndStaticSlidingWindowAttentionLayer: StaticHybridPagedLayer,
}


def adopt(cache: stock.Cache, stock_layers: Collection[int]) -> None:
    """Changes the cache in place, so the object stays the caller's own.

    Layers of recurrent state alone are kept, and so are `stock_layers`.
    """
    if getattr(cache, "offloading", False) or not hasattr(cache, "layers"):
        raise UnsupportedError("Thrud's pages cannot be offloaded, or serve cross-attention")
    grows_stock_layers = cache.layer_class_to_replicate not in (None, PagedLayer)
    if grows_stock_layers or _replaceable(cache, stock_layers):
        _replace_layers(cache, stock_layers)


def _replaceable(cache: stock.Cache, stock_layers: Collection[int]) -> list[int]:
    return [
        index
        for index, layer in enumerate(cache.layers)
        if isinstance(layer, stock.CacheLayerMixin)
        and not isinstance(layer, PagedLayer)
        and index not in stock_layers
    ]


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="Thrud takes over a cache outside the graph: run the prompt through the uncompiled "
    "model, or compile model.forward in place of the model"
)
def _replace_layers(cache: Any, stock_layers: Collection[int]) -> None:
    if cache.layer_class_to_replicate is not None:
        missing = max(stock_layers, default=-1) + 1 - len(cache.layers)
        cache.layers += [cache.layer_class_to_replicate() for _ in range(missing)]
    paged = {i: _paged(cache.layers[i], cache) for i in _replaceable(cache, stock_layers)}
    for index, layer in paged.items():
        cache.layers[index] = layer
    if cache.layer_class_to_replicate is not None:
        cache.layer_class_to_replicate = PagedLayer


def _paged(old: Any, cache: stock.Cache) -> PagedLayer:
    kind = _REPLACEMENTS.get(type(old))
    if kind is None:
        raise UnsupportedError(
            "Thrud's pages can replace the plain layers of a DynamicCache or a StaticCache, but "
            f"not the {type(old).__name__} of a {type(cache).__name__}"
        )
    if old.is_initialized and old.get_seq_length() > 0:
        raise UnsupportedError("this cache was filled without Thrud; pass an empty one, or none")
    layer: PagedLayer
    if issubclass(kind, StaticPagedLayer):
        layers: list[Any] = cache.layers
        full = [each for each in layers if hasattr(each, "max_cache_len") and not each.is_sliding]
        most = min((each.max_cache_len for each in full), default=math.inf)
        layer = kind(old.max_cache_len, is_sliding=old.is_sliding, most_columns=most)
    else:
        layer = kind(sliding_window=getattr(old, "sliding_window", None))
    if isinstance(layer, _WithState):
        # The recurrent part of the first layer may have run already.
        vars(layer).update({k: v for k, v in vars(old).items() if k not in vars(layer)})
    layer.record_past = getattr(old, "record_past", False)
    return layer
