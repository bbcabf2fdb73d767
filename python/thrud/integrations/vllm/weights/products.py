"""A product that Thrud could take over, which can be run both ways and checked."""

import contextlib
from typing import Any
from unittest import mock

import torch
from vllm.logger import init_logger

from thrud import linear  # Now, since torch.compile cannot trace the package's lazy import.
from thrud.integrations.vllm.weights import layouts

logger = init_logger("vllm.thrud")

# A misread layout is wrong by about 1. This leaves room for vLLM's own rounding.
_MOST_ERROR = 0.05


class Product:
    """One linear layer or, given the module `mlp`, its gate and up projection and their SiLU."""

    def __init__(self, layer: Any, mlp: Any = None, *, constant: bool) -> None:
        self.layer = layer
        self.mlp = mlp
        self.weight = layouts.weight_of(layer)
        self.constant = constant
        self.activation = None if mlp is None else "silu_gate"
        self.stock_apply = layer.quant_method.apply
        self.bias = None if getattr(layer, "skip_bias_add", False) else getattr(layer, "bias", None)

    @property
    def format(self) -> str:
        return "unquantised" if isinstance(self.weight, torch.Tensor) else self.weight.format

    @property
    def kind(self) -> str:
        """The same for products that take the same time."""
        n, k = self.weight.shape
        kernel = type(layouts.kernel_of(self.layer)).__name__
        options = {
            "gated": self.mlp is not None,
            "bias": self.bias is not None,
            "static": getattr(self.layer, "input_scale", None) is not None,
            "offloaded": not self.constant,
        }
        words = f"{n}x{k}", self.format, str(self.layer.params_dtype), kernel
        return " ".join([*words, *(word for word, present in options.items() if present)])

    def in_thrud(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return linear(x, self.weight, bias, activation=self.activation, constant=self.constant)

    def in_vllm(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        y: torch.Tensor = self.stock_apply(self.layer, x, bias)
        if self.mlp is None:
            return y
        if not y.is_cuda:
            gate, up = y.chunk(2, dim=-1)
            return torch.nn.functional.silu(gate) * up
        gated = y.new_empty(len(y), y.shape[1] // 2)
        torch.ops._C.silu_and_mul(gated, y)
        return gated

    def as_if_compiled(self) -> contextlib.AbstractContextManager[object]:
        """Quantises x in one kernel. A model that is to be compiled has slow PyTorch code there."""
        quantizer = getattr(layouts.kernel_of(self.layer), "quant_fp8", None)
        if quantizer is None:
            return contextlib.nullcontext()
        on_gpu = self.weight.device.type == "cuda"
        method = quantizer.forward_cuda if on_gpu else quantizer.forward_native
        return mock.patch.dict(vars(quantizer), _forward_method=method)

    def input(self, rows: int) -> torch.Tensor:
        """Random signs on one magnitude, which vLLM can quantise with next to no loss."""
        device = self.weight.device
        generator = torch.Generator(device).manual_seed(rows)
        bits = torch.randint(2, (rows, self.weight.shape[1]), device=device, generator=generator)
        magnitude = torch.ones((), device=device)
        if (scale := getattr(self.layer, "input_global_scale_inv", None)) is not None:
            magnitude = 6 * 16 / scale.max()  # NVFP4's largest code, at a block scale of 16.
        elif (scale := getattr(self.layer, "input_scale", None)) is not None:
            magnitude = 16 * scale.max()
        x: torch.Tensor = ((2 * bits - 1) * magnitude).to(self.layer.params_dtype)
        return x

    def agrees(self, rows: int) -> bool:
        """Warns if not. Some models never call a layer as it is here, so errors are no surprise."""
        try:
            x = self.input(rows)
            with self.as_if_compiled():
                ours, theirs = self.in_thrud(x, self.bias), self.in_vllm(x, self.bias)
            problem = _difference(ours, theirs)
        except Exception as error:
            problem = repr(error)
        if problem:
            logger.warning_once("Thrud leaves %s to vLLM: %s", self.kind, problem)
        return not problem


def _difference(ours: torch.Tensor, theirs: torch.Tensor) -> str | None:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return "their results differ in shape or type"
    if not (ours.float() - theirs.float()).norm() <= _MOST_ERROR * theirs.float().norm():
        return f"their results differ by over {_MOST_ERROR:.0%}"
    return None
