"""What the engines share in swapping a model's linear layers and output head."""

from collections.abc import Iterable

import torch

import thrud

HEAD_FORMATS = ("fp8", "int8")
CORRECTED_HEAD_FORMATS = ("int8",)  # These get the bias of `rounding_bias`.

# In nats. SmolLM2's fp8 head costs about 0.01, and GPT-2's, which e4m3 does not suit, 0.7.
MOST_HEAD_KL = 0.1

_K_UNIT = 8
_SLICE_ELEMENTS = 2**22


def obstacle(weight: object) -> str | None:
    """Why `thrud.linear` cannot take this weight, if it cannot."""
    if not isinstance(weight, torch.Tensor) or weight.ndim != 2 or weight.element_size() < 2:
        return "it is already quantised"
    if type(weight.data) is not torch.Tensor or not weight.is_floating_point():
        return "it is already quantised, or sharded"
    if weight.numel() == 0 or weight.stride(1) != 1 or weight.stride(0) % _K_UNIT:
        return "its weight has been repacked"
    if weight.shape[1] % _K_UNIT:
        return f"its input size, {weight.shape[1]}, is not a multiple of {_K_UNIT}"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weight is on the device {weight.device}"
    if weight.element_size() != 2 and (weight.is_cuda or weight.dtype != torch.float32):
        return f"its weight is {weight.dtype}, not bfloat16 or float16"
    return None


def is_shared(head: torch.nn.Module, models: Iterable[torch.nn.Module]) -> bool:
    """Whether another module, such as the embedding, holds the memory of the head's weight."""
    weight = head.get_parameter("weight")
    return any(
        other.data_ptr() == weight.data_ptr()
        for model in models
        for module in model.modules()
        if module is not head
        for other in module.parameters(recurse=False)
    )


def placeholder(weight: torch.Tensor) -> torch.nn.Parameter:
    """Stands for a freed weight, since models ask a head's weight for its dtype and device."""
    return torch.nn.Parameter(weight.new_empty(0, weight.shape[1]), requires_grad=False)


def rounding_bias(
    original: torch.Tensor, stored: "thrud.QuantizedWeight", mean: torch.Tensor
) -> torch.Tensor:
    """(original - stored) @ mean, which cancels the error that rounding gives a typical state.

    Hidden states have a few huge channels that hardly vary, and those cause much of that error.
    The original may be on another device. It is read a slice at a time.
    """
    bias = original.new_empty(len(original), device=stored.device)
    step = max(_SLICE_ELEMENTS // original.shape[1], 1)
    for first in range(0, len(original), step):
        rows = slice(first, first + step)
        bias[rows] = (
            original[rows].to(stored.device) - stored.dequantize(rows=rows)
        ) @ mean.float()
    return bias


def summed(bias: torch.Tensor | None, other: torch.Tensor | None) -> torch.Tensor | None:
    return other if bias is None else bias if other is None else bias + other


def mean_kl(exact: torch.Tensor, rounded: torch.Tensor) -> float:
    """Between two sets of logits. A row at a time, which keeps the temporaries small."""
    total = 0.0
    exact, rounded = exact.flatten(0, -2), rounded.flatten(0, -2)
    for rows in zip(exact, rounded, strict=True):
        p, q = (row.float().log_softmax(dim=-1) for row in rows)
        total += torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum().item()
    return total / len(exact)


def poor_head(format: str, kl: float) -> str | None:
    if kl <= MOST_HEAD_KL:
        return None
    return f"in {format} its KL from the original is {kl:.2g} on sample text, above {MOST_HEAD_KL}"
