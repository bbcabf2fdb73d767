"""Paged attention over 6-bit, fp8 and 16-bit KV caches, on NVIDIA GPUs and on the CPU.

Importing this package loads neither torch nor the C library: each name is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thrud._core.attention import attention as attention
    from thrud._core.attention import merge as merge
    from thrud._core.attention import reference_attention as reference_attention
    from thrud._core.cache import PagedCache as PagedCache
    from thrud._core.calibration import Calibration as Calibration
    from thrud._core.calibration import CalibrationSums as CalibrationSums
    from thrud._core.device import check_device as check_device
    from thrud._core.device import kernel_name as kernel_name
    from thrud._core.device import workspace_size as workspace_size
    from thrud._core.flash import flash_attn_with_kvcache as flash_attn_with_kvcache
    from thrud._core.linear import linear as linear
    from thrud._core.linear import linear_overlapped as linear_overlapped
    from thrud._core.linear import linear_plan as linear_plan
    from thrud._core.native import UnsupportedError as UnsupportedError
    from thrud._core.quantize import quantize_weight as quantize_weight
    from thrud._core.support import check_layer as check_layer
    from thrud._core.support import cuda_architectures as cuda_architectures
    from thrud._core.support import formats as formats
    from thrud._core.support import get_include as get_include
    from thrud._core.support import head_dims as head_dims
    from thrud._core.support import is_packed as is_packed
    from thrud._core.support import page_bytes as page_bytes
    from thrud._core.support import supports as supports
    from thrud._core.weights import Fp8BlockWeight as Fp8BlockWeight
    from thrud._core.weights import Fp8Weight as Fp8Weight
    from thrud._core.weights import Int8Weight as Int8Weight
    from thrud._core.weights import Nvfp4Weight as Nvfp4Weight
    from thrud._core.weights import QuantizedWeight as QuantizedWeight
    from thrud._core.weights import SwizzledNvfp4Weight as SwizzledNvfp4Weight
    from thrud._files.calibration_file import load_calibration as load_calibration
    from thrud.integrations.transformers import disable as disable
    from thrud.integrations.transformers import enable as enable

    __version__: str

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

if not TYPE_CHECKING:  # A type checker takes the imports above.
    # `enable` and `disable` need transformers, which `from thrud import *` must not.
    __all__ = sorted(_HOMES.keys() - {"disable", "enable", "__version__"})


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'thrud' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"thrud.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(_HOMES)
