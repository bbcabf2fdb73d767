"""thrud.h for ctypes: its constants, structs and functions. A test holds them to the header."""

from thrud._core.native import structs
from thrud._core.native.library import UnsupportedError, library
from thrud._core.native.structs import Struct

__all__ = ["Struct", "UnsupportedError", "library", "structs"]

DEVICE_CPU, DEVICE_CUDA = 0, 1
DTYPE_BF16, DTYPE_FP16, DTYPE_FP32 = 0, 1, 2
WEIGHT_FORMATS = {"plain": 0, "fp8": 1, "nvfp4": 2, "int8": 3, "fp8_blocks": 4, "nvfp4_swizzled": 5}
ACTIVATION_SILU_GATE = 1
CHAIN_WORKSPACE_BYTES = 2048
