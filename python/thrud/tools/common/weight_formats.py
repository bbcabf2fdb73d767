"""Makes a weight in any format, to check or to time."""

import torch
from torch import Tensor

import thrud


def sample_weight(format: str, plain: Tensor) -> "thrud.QuantizedWeight":
    """Random values about as large as those of `plain`. Only fp8 and int8 round it faithfully."""
    if format in ("fp8", "int8"):
        return thrud.quantize_weight(plain, format)
    (n, k), device = plain.shape, plain.device
    generator = torch.Generator(device).manual_seed(0)

    def near_one(*shape: int) -> Tensor:
        return torch.rand(shape, device=device, generator=generator) + 0.5

    if format == "fp8_blocks":
        by_row = thrud.quantize_weight(plain)
        scale = near_one(-(-n // 128), -(-k // 128)) * by_row.scale.mean()
        return thrud.Fp8BlockWeight(by_row.data, scale)
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device, generator=generator)
    scale, blocks = plain[0].float().std() / 3, k // 16
    if format == "nvfp4":
        return thrud.Nvfp4Weight(codes, near_one(n, blocks).to(torch.float8_e4m3fn), scale)
    if format == "nvfp4_swizzled":
        padded = near_one(n + -n % 128, blocks + -blocks % 4)
        return thrud.SwizzledNvfp4Weight(codes, padded.to(torch.float8_e4m3fn), scale)
    raise ValueError(f"there is no weight format {format!r}")
