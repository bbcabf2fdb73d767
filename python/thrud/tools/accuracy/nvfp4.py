"""vLLM's own 4-bit cache, simulated: K and V are rounded as they enter a stock cache.

NVFP4 has an e2m1 number for each channel, and an e4m3 scale for each 16 channels. The scale of the
whole tensor is 1, as in vLLM for a checkpoint that has none.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

BLOCK = 16

_LARGEST_E2M1, _LARGEST_E4M3 = 6, 448


def token_bytes(channels: int) -> int:
    return channels // 2 + channels // BLOCK


def rounded(states: Tensor) -> Tensor:
    blocks = states.float().unflatten(-1, (-1, BLOCK))
    scale = blocks.abs().amax(dim=-1, keepdim=True) / _LARGEST_E2M1
    scale = scale.clamp(max=_LARGEST_E4M3).to(torch.float8_e4m3fn).float()
    scaled = torch.where(scale > 0, blocks / scale, 0).clamp(-_LARGEST_E2M1, _LARGEST_E2M1)
    # e2m1 has 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Like `round`, it sends a tie to the even code.
    spacing = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    values: Tensor = (scaled / spacing).round() * spacing * scale
    return values.flatten(-2).to(states.dtype)


def simulate(model: Any, attention_modules: Iterable[str]) -> Any:
    """`model` does not use Thrud. Its cache is made inside it, so a hook has to find that."""
    for name in attention_modules:
        model.get_submodule(name).register_forward_pre_hook(_round_updates, with_kwargs=True)
    return model


def _round_updates(module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for cache in (*args, *kwargs.values()):
        if isinstance(cache, Cache) and "update" not in vars(cache):
            vars(cache)["update"] = _rounding(cache.update)


def _rounding(update: Any) -> Any:
    return lambda k, v, *args, **kwargs: update(rounded(k), rounded(v), *args, **kwargs)
