"""An fp8 cache with calibrated scales, which is the fairest rival to a packed format."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

import thrud
from thrud.integrations.transformers.attention import STORAGE
from thrud.integrations.transformers.cache import Storage
from thrud.integrations.transformers.calibration import as_batch, sample
from thrud.integrations.transformers.layout import PAGE_SIZE

# Half of e4m3's largest value, since other text will exceed the sample's peak. The room is free:
# a floating-point format is as precise at half the scale.
_SAMPLE_PEAK = 224


class _ScaledPages(thrud.PagedCache):
    """A wrapped cache that still has `data`, by which a transformers cache moves its pages."""

    memory: Tensor

    @property
    def data(self) -> Tensor:
        return self.memory


@dataclass(frozen=True)
class _ScaledStorage(Storage):
    k_scale: Tensor
    v_scale: Tensor

    def allocate(self, num_pages: int, device: torch.device) -> thrud.PagedCache:
        shape = num_pages, PAGE_SIZE, self.kv_heads, self.head_dim + self.v_head_dim
        memory = torch.zeros(shape, dtype=torch.uint8, device=device)
        k, v = memory.view(torch.float8_e4m3fn).split([self.head_dim, self.v_head_dim], dim=3)
        pages = _ScaledPages.wrap(k, v, k_scale=self.k_scale, v_scale=self.v_scale)
        assert isinstance(pages, _ScaledPages)
        pages.memory = memory.flatten(1)
        return pages


@torch.no_grad()
def sample_peaks(stock: Any, tokenizer: Any) -> dict[int, Tensor]:
    """For each layer, the largest magnitudes of K and V in the calibration sample, as
    [2, kv_heads, head_dim]; a narrower V ends in zeros. `stock` does not use Thrud."""
    decoder = stock.get_decoder()
    outputs = decoder(**as_batch(sample(decoder, tokenizer), stock.device), use_cache=True)
    cache = next(value for value in outputs.values() if isinstance(value, Cache))
    layers: list[Any] = cache.layers
    return {
        index: _peaks(layer.keys, layer.values)
        for index, layer in enumerate(layers)
        if getattr(layer, "keys", None) is not None
    }


def _peaks(*sides: Tensor) -> Tensor:
    by_channel = [side.abs().amax(dim=(0, 2)).float().T for side in sides]
    return torch.nn.utils.rnn.pad_sequence(by_channel, batch_first=True).mT


def set_scales(model: Any, peaks: dict[int, Tensor]) -> None:
    """Gives a model on Thrud's fp8 a scale for each head's K and V."""
    scaled: dict[int, Storage] = {}  # A layer that shares K and V has an earlier one's storage.
    for module in model.modules():
        if old := getattr(module, STORAGE, None):
            if id(old) not in scaled:
                scales = (peaks[module.layer_idx].amax(dim=-1) / _SAMPLE_PEAK).clamp(min=1e-30)
                heads = old.kv_heads, old.head_dim, old.v_head_dim
                scaled[id(old)] = _ScaledStorage(old.format, *heads, None, *scales)
            setattr(module, STORAGE, scaled[id(old)])
