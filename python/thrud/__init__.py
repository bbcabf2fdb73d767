"""Paged attention over 6-bit, fp8 and 16-bit KV caches, on NVIDIA GPUs and on the CPU.

Importing this package loads neither torch nor the C library: each name is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thrud._core.attention import attention, merge, reference_attention
    from thrud._core.cache import PagedCache
    from thrud._core.calibration import Calibration, CalibrationSums
    from thrud._core.device import check_device, kernel_name, workspace_size
    from thrud._core.flash import flash_attn_with_kvcache
    from thrud._core.linear import linear, linear_overlapped, linear_plan
    from thrud._core.native import UnsupportedError
    from thrud._core.quantize import quantize_weight
    from thrud._core.support import (
        check_layer,
        cuda_architectures,
        formats,
        get_include,
        head_dims,
        is_packed,
        page_bytes,
        supports,
    )
    from thrud._core.weights import (
        Fp8BlockWeight,
        Fp8Weight,
        Int8Weight,
        Nvfp4Weight,
        QuantizedWeight,
        SwizzledNvfp4Weight,
    )
    from thrud._files.calibration_file import load_calibration
    from thrud.integrations.transformers import disable as disable
    from thrud.integrations.transformers import enable as enable

    __version__: str

# `enable` and `disable` need transformers, which `from thrud import *` must not.
__all__ = [
    "Calibration",
    "CalibrationSums",
    "Fp8BlockWeight",
    "Fp8Weight",
    "Int8Weight",
    "Nvfp4Weight",
    "PagedCache",
    "QuantizedWeight",
    "SwizzledNvfp4Weight",
    "UnsupportedError",
    "attention",
    "check_device",
    "check_layer",
    "cuda_architectures",
    "flash_attn_with_kvcache",
    "formats",
    "get_include",
    "head_dims",
    "is_packed",
    "kernel_name",
    "linear",
    "linear_overlapped",
    "linear_plan",
    "load_calibration",
    "merge",
    "page_bytes",
    "quantize_weight",
    "reference_attention",
    "supports",
    "workspace_size",
]

_EXPORTS = {
    "_core.native": ["UnsupportedError"],
    "_core.attention": ["attention", "merge", "reference_attention"],
    "_core.cache": ["PagedCache"],
    "_core.calibration": ["Calibration", "CalibrationSums"],
    "_core.device": ["check_device", "kernel_name", "workspace_size"],
    "_core.flash": ["flash_attn_with_kvcache"],
    "_files.calibration_file": ["load_calibration"],
    "integrations.transformers": ["disable", "enable"],
    "_core.linear": ["linear", "linear_overlapped", "linear_plan"],
    "_core.support": [
        "__version__",
        "check_layer",
        "cuda_architectures",
        "formats",
        "get_include",
        "head_dims",
        "is_packed",
        "page_bytes",
        "supports",
    ],
    "_core.quantize": ["quantize_weight"],
    "_core.weights": [
        "Fp8BlockWeight",
        "Fp8Weight",
        "Int8Weight",
        "Nvfp4Weight",
        "QuantizedWeight",
        "SwizzledNvfp4Weight",
    ],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'thrud' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"thrud.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(_HOMES)
