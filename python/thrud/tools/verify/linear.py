"""Thrud's linear kernels against float64. Each check gives its relative error, or raises."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import thrud
from thrud.tools.verify.scene import relative_error, worst

WEIGHTS = "bf16", "fp16", "fp8", "nvfp4"

_N, _K = 1000, 1040

Weight = Tensor | thrud.Fp8Weight | thrud.Nvfp4Weight


def checks(weights: str) -> dict[str, Callable[[str, torch.device], float]]:
    found: dict[str, Callable[[str, torch.device], float]] = {
        "1 to 16 rows": partial(_product, counts=(1, 3, 8, 16)),
        "17 to 64 rows": partial(_product, counts=(17, 64)),
        "bias and residual": partial(_product, counts=(4,), added=True),
    }
    return found | ({"overlapped": _overlapped} if weights in ("bf16", "fp16") else {})


def _normal(weights: str, device: torch.device, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device, torch.float16 if weights == "fp16" else torch.bfloat16)


def _weight(weights: str, device: torch.device) -> tuple[Weight, Tensor]:
    """A weight, and its values in float64."""
    plain = _normal(weights, device, _N, _K) / 32
    weight: Weight = plain
    if weights == "fp8":
        weight = thrud.quantize_weight(plain)
        if not relative_error(weight.dequantize(), plain) < 0.04:
            raise ArithmeticError("the weight is quantised wrongly")
    if weights == "nvfp4":
        codes = plain.view(torch.uint8)[:, ::4].contiguous()
        block_scales = (plain[:, ::16].abs() * 32).to(torch.float8_e4m3fn)
        weight = thrud.Nvfp4Weight(codes, block_scales, torch.tensor([0.01], device=device))
    return weight, (weight if isinstance(weight, Tensor) else weight.dequantize()).cpu().double()


def _product(
    weights: str, device: torch.device, *, counts: tuple[int, ...], added: bool = False
) -> float:
    weight, values = _weight(weights, device)
    errors = []
    for rows in counts:
        x = _normal(weights, device, rows, _K)
        terms = [_normal(weights, device, _N), _normal(weights, device, rows, _N)] * added
        exact = x.cpu().double() @ values.T + sum(term.cpu().double() for term in terms)
        # A row-invariant call never leaves the product to PyTorch.
        for invariant in False, True:
            y = thrud.linear(x, weight, *terms, row_invariant=invariant)
            errors.append(relative_error(y, exact))
    return worst(errors)


def _overlapped(weights: str, device: torch.device) -> float:
    x, first, second = (_normal(weights, device, *s) / 8 for s in ((2, _K), (1024, _K), (256, 128)))
    y, z = (x.cpu() for x in thrud.linear_overlapped(x, first, second, split=896))
    x, first, second = (each.cpu().double() for each in (x, first, second))
    return worst(
        [relative_error(y, x @ first.T), relative_error(z, y[:, 896:].double() @ second.T)]
    )
