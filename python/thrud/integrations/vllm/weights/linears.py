"""Sends unquantised layers through `thrud.linear`."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

import thrud
from thrud import linear  # Now, since torch.compile cannot trace the package's lazy import.
from thrud.integrations.common import swaps

_PLAIN_METHODS = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
_FEW_ROWS = range(1, 17)


class _Apply:
    """Stands in for a method's `apply`. `rows` limits it to those token counts."""

    def __init__(
        self, stock: Callable[..., torch.Tensor], rows: frozenset[int] | None, constant: bool
    ) -> None:
        self.stock = stock
        self.rows = rows
        self.constant = constant
        self.when_compiled = rows is None or len(rows) == len(_FEW_ROWS)

    def __call__(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        # torch.compile would freeze a choice by token count, so there the op makes it alone.
        if torch.compiler.is_compiling():
            ours = self.when_compiled
        else:
            ours = self.rows is None or x.shape[:-1].numel() in self.rows
        if not ours:
            return self.stock(layer, x, bias)
        return linear(x, layer.weight, bias, constant=self.constant)


def is_unquantized(layer: Any) -> bool:
    """Other subclasses of the plain methods have arithmetic or layouts of their own."""
    return type(layer.quant_method) in _PLAIN_METHODS or _has_low_latency_method(layer)


def swap(models: Iterable[torch.nn.Module], *, constant: bool) -> str:
    """Returns the banner's line."""
    modules = dict.fromkeys(module for model in models for module in model.modules())
    layers: list[Any] = [x for x in modules if isinstance(x, LinearBase | ParallelLMHead)]
    swapped = sum(_swap(layer, constant) for layer in layers)
    line = f"{swapped} of {len(layers)} layers swapped" if swapped else "nothing was swapped"
    others = "the others" if swapped else "the layers"
    reasons = "are quantised, repacked, or not measured to be faster"
    return line if swapped == len(layers) else f"{line}; {others} {reasons}"


def _swap(layer: Any, constant: bool) -> bool:
    if not is_unquantized(layer) or swaps.obstacle(getattr(layer, "weight", None)):
        return False
    rows = None
    if _has_own_kernel(layer):
        rows = _measured_wins(layer.weight)
        if not rows:
            return False
    # A copy keeps the class and the other methods, which models and vLLM's reloading look for.
    method = copy.copy(layer.quant_method)
    method.apply = _Apply(layer.quant_method.apply, rows, constant)
    layer.quant_method = method
    return True


def _has_low_latency_method(layer: Any) -> bool:
    method = layer.quant_method
    return isinstance(method, _PLAIN_METHODS) and "LowLatency" in type(method).__name__


def _has_own_kernel(layer: Any) -> bool:
    chosen_backend = isinstance(getattr(layer.quant_method, "_gemm_impl", None), functools.partial)
    skinny = getattr(layer, "use_skinny_gemm", False)
    return chosen_backend or skinny or _has_low_latency_method(layer)


def _measured_wins(weight: torch.Tensor) -> frozenset[int]:
    (n, k), device, dtype = weight.shape, weight.device, weight.dtype
    plans = {m: thrud.linear_plan(n, k, rows=m, device=device, dtype=dtype) for m in _FEW_ROWS}
    return frozenset(m for m, plan in plans.items() if plan.wins and plan.measured)
