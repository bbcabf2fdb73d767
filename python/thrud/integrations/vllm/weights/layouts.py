"""Views a loaded vLLM layer's weight as one of Thrud's, in the memory where vLLM keeps it.

A layer's kernel chooses the layout after loading, whichever program wrote the checkpoint.
Kernels are known by their classes' names, which differ less between releases than their modules.
"""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

import thrud
from thrud.integrations.common import swaps

_PLAIN_METHODS = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
_KERNEL_ATTRIBUTES = ("fp8_linear", "linear_kernel", "kernel")
_REPACKING_KERNELS = ("Marlin", "Machete", "Humming", "Trtllm", "W4A16")
_SWIZZLING_KERNELS = {
    "B12xNvFp4LinearKernel",
    "CutlassNvFp4LinearKernel",
    "FlashInferB12xNvFp4LinearKernel",
    "FlashInferCudnnNvFp4LinearKernel",
    "FlashInferCuteDslNvFp4LinearKernel",
    "FlashInferCutlassNvFp4LinearKernel",
    "TorchNvFp4LinearKernel",
}


class UnreadableError(Exception):
    """Says why Thrud cannot read a layer, in words that follow a count in the banner."""


def is_unquantized(layer: Any) -> bool:
    """Other subclasses of the plain methods have arithmetic or layouts of their own."""
    kind = type(layer.quant_method)
    low_latency = issubclass(kind, _PLAIN_METHODS) and "LowLatency" in kind.__name__
    return kind in _PLAIN_METHODS or low_latency


def kernel_of(layer: Any) -> Any:
    """What multiplies for the layer: a kernel object if it has one, and otherwise its method."""
    owners = layer.quant_method, getattr(layer, "scheme", None)
    kernels = (getattr(owner, name, None) for owner in owners for name in _KERNEL_ATTRIBUTES)
    return next((kernel for kernel in kernels if kernel is not None), layer.quant_method)


def weight_of(layer: Any) -> torch.Tensor | thrud.QuantizedWeight:
    """Copies nothing. Rows and columns that vLLM has added as padding are left out."""
    if is_unquantized(layer):
        if swaps.obstacle(getattr(layer, "weight", None)):
            raise UnreadableError("of a shape or type that Thrud cannot take")
        weight: torch.Tensor = layer.weight.data
        return weight
    kind = type(kernel_of(layer))
    if any(word in kind.__name__ for word in _REPACKING_KERNELS):
        raise UnreadableError(f"repacked by {kind.__name__}")
    try:
        return _quantized(layer, kind)
    except (AttributeError, ValueError, RuntimeError):
        raise UnreadableError(f"in a layout of {kind.__name__} that Thrud cannot read") from None


def _quantized(layer: Any, kind: type) -> thrud.QuantizedWeight:
    lineage = {base.__name__ for base in kind.__mro__}
    n, k = layer.output_size_per_partition, layer.input_size_per_partition
    codes = layer.weight.data
    if "FP8ScaledMMLinearKernel" in lineage:
        return thrud.Fp8Weight(codes.t()[:n, :k], layer.weight_scale.data.view(-1)[:n])
    if "Int8ScaledMMLinearKernel" in lineage:
        return thrud.Int8Weight(codes.t()[:n, :k], layer.weight_scale.data.view(-1)[:n])
    if "Fp8BlockScaledMMLinearKernel" in lineage:
        scale = getattr(layer, "weight_scale_inv", None)
        return thrud.Fp8BlockWeight(
            codes[:n], (layer.weight_scale if scale is None else scale).data
        )
    if kind.__name__ == "EmulationNvFp4LinearKernel":
        return thrud.Nvfp4Weight(codes, layer.weight_scale.data, layer.weight_global_scale.data)
    if kind.__name__ in _SWIZZLING_KERNELS:
        scales = layer.weight_scale.data, layer.weight_global_scale.data
        return thrud.SwizzledNvfp4Weight(codes[:n, : k // 2], *scales)
    raise ValueError(f"{kind.__name__} is not known")
