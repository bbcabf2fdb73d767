"""Weights of every format, with their float64 values worked out here, and a check of a product."""

import torch

import thrud
from thrud._core.linear import run_linear
from thrud._core.linear_table import LinearPlan
from thrud._core.weights import operands

KINDS = ["plain", "fp8", "int8", "fp8_blocks", "nvfp4", "nvfp4_swizzled"]
DTYPES = [torch.bfloat16, torch.float16]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def placed(tensor, device, gap=0, offset=0):
    """The same matrix inside a wider one, whose other bytes are NaN in every type."""
    rows, width = tensor.shape
    size = tensor.element_size()
    wide = torch.full((rows, (offset + width + gap) * size), 0xFF, dtype=torch.uint8)
    wide[:, offset * size : (offset + width) * size] = tensor.contiguous().view(torch.uint8)
    return wide.to(device).view(tensor.dtype)[:, offset : offset + width]


def e4m3_codes(*shape):
    codes = torch.randint(0, 256, shape, dtype=torch.uint8)
    return codes.masked_fill(codes & 0x7F == 0x7F, 1).view(torch.float8_e4m3fn)


def make_weight(kind, n, k, dtype, device, **place):
    if kind == "plain":
        values = (torch.randn(n, k) / k**0.5).to(dtype)
        return placed(values, device, **place), values.double()
    if kind == "fp8":
        codes, scale = e4m3_codes(n, k), (torch.rand(n) + 0.5) / (100 * k**0.5)
        weight = thrud.Fp8Weight(placed(codes, device, **place), scale.to(device))
        return weight, codes.double() * scale.double()[:, None]
    if kind == "int8":
        codes, scale = (
            torch.randint(-128, 128, (n, k)).char(),
            (torch.rand(n) + 0.5) / (70 * k**0.5),
        )
        weight = thrud.Int8Weight(placed(codes, device, **place), scale.to(device))
        return weight, codes.double() * scale.double()[:, None]
    if kind == "fp8_blocks":
        codes = e4m3_codes(n, k)
        scale = (torch.rand((n + 127) // 128, (k + 127) // 128) + 0.5) / (100 * k**0.5)
        weight = thrud.Fp8BlockWeight(*(placed(x, device, **place) for x in (codes, scale)))
        return weight, codes.double() * scale.double()[torch.arange(n) // 128][
            :, torch.arange(k) // 128
        ]
    codes, blocks = torch.randint(0, 16, (n, k)), e4m3_codes(n, k // 16)
    scale = torch.tensor(1 / (300 * k**0.5))
    data = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    tensors = placed(data, device, **place), placed(blocks, device, **place), scale.to(device)
    values = E2M1[codes] * blocks.double().repeat_interleave(16, 1) * scale.double()
    if kind == "nvfp4_swizzled":
        return thrud.SwizzledNvfp4Weight(
            tensors[0], swizzled(blocks).to(device), tensors[2]
        ), values
    return thrud.Nvfp4Weight(*tensors), values


def swizzled(scales):
    """Places each byte by the formula for Blackwell. The padding is NaN, so it must go unused."""
    n, width = scales.shape
    row, column, tiles = torch.arange(n)[:, None], torch.arange(width), (width + 3) // 4
    at = (
        512 * (row // 128 * tiles + column // 4)
        + 16 * (row % 32)
        + 4 * (row % 128 // 32)
        + column % 4
    )
    memory = torch.full(((n + 127) // 128 * 128, 4 * tiles), 0xFF, dtype=torch.uint8)
    memory.view(-1)[at] = scales.view(torch.uint8)
    return memory.view(scales.dtype)


def run_kernel(x, weight, bias=None, residual=None, out=None, settings=(0, 0, 0, 0), **options):
    """Thrud's own kernel, whatever the table would choose."""
    if out is None:
        out = x.new_full((len(x), weight.shape[0]), torch.nan)
    flags = (
        options.get("constant", False),
        options.get("row_invariant", False),
        options.get("gated", False),
    )
    plan = LinearPlan("tiles", settings)
    run_linear(x, out, *operands(weight), bias, residual, *flags, plan=plan)
    return out


def assert_product(y, x, values, *added, roundings=1):
    """Every element is within the output's rounding, and float32's error in the sum."""
    x = x.cpu().double()
    terms = [x @ values.T, *(term.cpu().double() for term in added if term is not None)]
    size = sum(terms).abs() if roundings == 1 else sum(term.abs() for term in terms)
    limit = roundings * torch.finfo(y.dtype).eps / 2 * size + 4e-6 * (x.abs() @ values.abs().T + 1)
    assert y.shape == terms[0].shape
    assert ((y.cpu().double() - sum(terms)).abs() <= limit).all()
