"""Converts a head to 8 bits, on trial until the model has run on text.

Random inputs cannot judge a head: the harm comes from the few huge channels of real hidden states.
Those exist only once the KV cache does, so the original waits in host memory until then, and the
cache is sized as if it were gone.
"""

from collections.abc import Sequence
from typing import Any

import torch

import thrud
from thrud.integrations.common import swaps
from thrud.integrations.vllm.weights.head import HeadMethod, bypass, heads, processors, twin
from thrud.integrations.vllm.weights.layouts import is_unquantized

_CHECKED_STATES = 32
_SLICE_ELEMENTS = 2**23


class Kept(Exception):
    """Says why a head stays as it is."""


class Trial:
    def __init__(
        self, head: Any, format: str, models: Sequence[Any], speculator: Any = None
    ) -> None:
        """`models` is the target, then its drafter if it has one."""
        self.head = head
        self.format = format
        self._stock = head.quant_method
        users = [model for model in models if head in heads(model).values()]
        self._processor = next(iter(processors(users[0])), None)
        trimmed = isinstance(self._stock, HeadMethod)
        if not trimmed and not is_unquantized(head):
            raise Kept("it is already quantised")
        original = self._stock.weight if trimmed else head.weight.data
        # With no rows on this rank, the head still takes part in the others' check.
        empty = trimmed and isinstance(original, torch.Tensor) and not len(original)
        if not empty and (reason := swaps.obstacle(original)):
            raise Kept(reason)
        for model in users:
            if reason := bypass(model, head, None if model is models[0] else speculator):
                raise Kept(reason)

        quantized = original if empty else thrud.quantize_weight(original, format)
        self.method = HeadMethod(quantized, self._stock.rows if trimmed else None)
        self.tied = not trimmed and swaps.is_shared(head, models)
        self._original = original if self.tied else original.cpu()
        if trimmed:
            self._stock.weight = self._original
        elif not self.tied:
            # The parameter stays the same object, which vLLM's loader has given attributes.
            head.weight.data = swaps.placeholder(original).data
        head.quant_method = self.method

    def record(self) -> None:
        self.method.inputs = []

    def judge(self) -> float | None:
        """Fits the bias to any recorded states, and gives the KL on them.

        Restores the original if that is poor.
        """
        inputs, self.method.inputs = self.method.inputs, None
        if not inputs or self._processor is None:
            return None
        states = torch.cat(inputs)
        stored = self.method.weight
        if self.format in swaps.CORRECTED_HEAD_FORMATS and not isinstance(stored, torch.Tensor):
            mean = states.float().mean(dim=0)
            self.method.rounding_bias = swaps.rounding_bias(self._original, stored, mean)
        states = states[:: max(len(states) // _CHECKED_STATES, 1)][:_CHECKED_STATES]
        exact = twin(self.head, _Exact(self._original, self.method.rows))
        # The processor scales, caps and gathers the logits, so every rank reaches one verdict.
        kl = swaps.mean_kl(*(self._processor(x, states, x.bias) for x in (exact, self.head)))
        if reason := swaps.poor_head(self.format, kl):
            self._restore(states.device)
            raise Kept(reason)
        return kl

    def _restore(self, device: torch.device) -> None:
        self.head.quant_method = self._stock
        del self.method  # Makes room.
        if isinstance(self._stock, HeadMethod):
            self._stock.weight = self._original.to(device)
        elif not self.tied:
            self.head.weight.data = self._original.to(device)


class _Exact(HeadMethod):
    """Brings the original to the device a slice at a time."""

    def project(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        assert isinstance(self.weight, torch.Tensor)
        slices = self.weight.split(max(_SLICE_ELEMENTS // x.shape[-1], 1))
        logits = torch.cat([x.float() @ rows.to(x.device).float().T for rows in slices], dim=-1)
        return (logits if bias is None else logits.add_(bias)).to(x.dtype)
