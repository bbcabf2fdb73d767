"""Paged attention over 6-bit, fp8 and 16-bit KV caches, on NVIDIA GPUs and on the CPU.

Importing this package loads neither torch nor the C library: each name is imported on first use.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thrud._native import UnsupportedError
    from thrud.attention import attention, merge, reference_attention
    from thrud.cache import PagedCache
    from thrud.calibration import Calibration, CalibrationSums
    from thrud.device import check_device, kernel_name, workspace_size
    from thrud.integrations.transformers import enable as enable
    from thrud.linear import linear, linear_overlapped, linear_plan
    from thrud.support import cuda_architectures, formats, is_packed, page_bytes, supports
    from thrud.weights import Fp8Weight, Nvfp4Weight, quantize_weight

    __version__: str

# `enable` needs transformers, which `from thrud import *` must not.
__all__ = [
    "Calibration",
    "CalibrationSums",
    "Fp8Weight",
    "Nvfp4Weight",
    "PagedCache",
    "UnsupportedError",
    "attention",
    "check_device",
    "cuda_architectures",
    "formats",
    "is_packed",
    "kernel_name",
    "linear",
    "linear_overlapped",
    "linear_plan",
    "merge",
    "page_bytes",
    "quantize_weight",
    "reference_attention",
    "supports",
    "workspace_size",
]

_EXPORTS = {
    "_native": ["UnsupportedError"],
    "attention": ["attention", "merge", "reference_attention"],
    "cache": ["PagedCache"],
    "calibration": ["Calibration", "CalibrationSums"],
    "device": ["check_device", "kernel_name", "workspace_size"],
    "integrations.transformers": ["enable"],
    "linear": ["linear", "linear_overlapped", "linear_plan"],
    "support": [
        "__version__",
        "cuda_architectures",
        "formats",
        "is_packed",
        "page_bytes",
        "supports",
    ],
    "weights": ["Fp8Weight", "Nvfp4Weight", "quantize_weight"],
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


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the module thrud.attention must not hide the function of that name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
