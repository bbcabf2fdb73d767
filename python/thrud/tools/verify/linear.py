"""Thrud's linear kernels against float64. Each check gives its relative error, or raises."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import thrud
from thrud.tools.common.linear_shapes import FORMATS
from thrud.tools.common.weight_formats import sample_weight
from thrud.tools.verify.scene import relative_error, worst

WEIGHTS = "bf16", "fp16", *FORMATS

_N, _K = 1000, 1040
_MOST_ROUNDING = {"fp8": 0.04, "int8": 0.01}


def checks(weights: str) -> dict[str, Callable[[str, torch.device], float]]:
    found: dict[str, Callable[[str, torch.device], float]] = {
        "1 to 16 rows": partial(_product, counts=(1, 3, 8, 16)),
        "17 to 64 rows": partial(_product, counts=(17, 64)),
        "bias and residual": partial(_product, counts=(4,), added=True),
        "SiLU gate": _gated,
    }
    return found | ({"overlapped": _overlapped} if weights in ("bf16", "fp16") else {})


def _normal(weights: str, device: torch.device, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device, torch.float16 if weights == "fp16" else torch.bfloat16)


def _weight(weights: str, device: torch.device) -> tuple[Tensor | thrud.QuantizedWeight, Tensor]:
    """A weight, and its values in float64."""
    plain = _normal(weights, device, _N, _K) / 32
    if weights not in FORMATS:
        return plain, plain.cpu().double()
    weight = sample_weight(weights, plain)
    values = weight.dequantize(torch.float64).cpu()
    if weights in _MOST_ROUNDING and not relative_error(values, plain) < _MOST_ROUNDING[weights]:
        raise ArithmeticError("the weight is quantised wrongly")
    return weight, values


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


def _gated(weights: str, device: torch.device) -> float:
    weight, values = _weight(weights, device)
    errors = []
    for rows in 1, 16, 48:
        x = _normal(weights, device, rows, _K)
        gate, up = (x.cpu().double() @ values.T).chunk(2, dim=1)
        y = thrud.linear(x, weight, activation="silu_gate", row_invariant=rows == 16)
        errors.append(relative_error(y, torch.nn.functional.silu(gate) * up))
    return worst(errors)


def _overlapped(weights: str, device: torch.device) -> float:
    x, first, second = (_normal(weights, device, *s) / 8 for s in ((2, _K), (1024, _K), (256, 128)))
    y, z = (x.cpu() for x in thrud.linear_overlapped(x, first, second, split=896))
    x, first, second = (each.cpu().double() for each in (x, first, second))
    return worst(
        [relative_error(y, x @ first.T), relative_error(z, y[:, 896:].double() @ second.T)]
    )
