"""Finds and loads libthrud.so, and turns its statuses into exceptions."""

import ctypes
import functools
import os
from pathlib import Path

import thrud
from thrud._core.native.structs import TYPES


class UnsupportedError(ValueError):
    """A well-formed request that this release, this build or this device does not serve."""


UnsupportedError.__module__ = "thrud"

ERRORS = {1: ValueError, 2: UnsupportedError, 3: ValueError}  # Other statuses: RuntimeError.

# Each function's result, and then its arguments. A status other than 0 is raised.
FUNCTIONS = {
    "thrud_last_error": "str",
    "thrud_version": "str",
    "thrud_cuda_architectures": "str",
    "thrud_platform_count": "i32",
    "thrud_platform_name": "str i32",
    "thrud_platform_capability": "i32 i32",
    "thrud_platform_backend": "str i32",
    "thrud_check_context": "status ptr",
    "thrud_format_count": "i32",
    "thrud_format_name": "str i32",
    "thrud_format_is_packed": "i32 i32",
    "thrud_format_head_dim": "i32 i32 i32",
    "thrud_check_layer": "status ptr",
    "thrud_layer_page_bytes": "status ptr ptr",
    "thrud_page_bytes": "status i32 i32 i32 i32 ptr",
    "thrud_cache_bind": "status ptr ptr i64",
    "thrud_append": "status ptr ptr ptr ptr ptr",
    "thrud_read": "status ptr ptr ptr ptr ptr",
    "thrud_expand": "status ptr ptr",
    "thrud_attention": "status ptr ptr",
    "thrud_attention_workspace_size": "status ptr ptr ptr",
    "thrud_attention_kernel_name": "status ptr ptr ptr i64",
    "thrud_attention_reference": "status ptr ptr ptr",
    "thrud_merge": "status ptr ptr",
    "thrud_calibration_add": "status ptr ptr ptr ptr",
    "thrud_calibration_fit": "status ptr ptr ptr",
    "thrud_calibration_fit_values": "status ptr ptr",
    "thrud_weight_format_count": "i32",
    "thrud_weight_format_name": "str i32",
    "thrud_linear": "status ptr ptr",
    "thrud_linear_reference": "status ptr ptr",
    "thrud_linear_overlapped": "status ptr ptr ptr",
    "thrud_quantize": "status ptr ptr",
    "thrud_quantize_weight": "status ptr ptr i32 ptr ptr",
    "thrud_plain_read": "status ptr ptr i64",
}


def _find() -> Path:
    if named := os.environ.get("THRUD_LIBRARY"):
        if not Path(named).is_file():
            raise ImportError(f"THRUD_LIBRARY names {named}, which is not a file")
        return Path(named).absolute()

    # An editable install keeps the library and the sources in different folders of the package.
    places = [Path(folder, "lib", "libthrud.so") for folder in thrud.__path__]
    for place in places:
        if place.is_file():
            return place
    raise ImportError(
        f"{places[0]} is missing: install Thrud with pip, which builds it, "
        "or set THRUD_LIBRARY to a libthrud.so built with CMake"
    )


@functools.cache
def library() -> ctypes.CDLL:
    path = _find()
    try:
        loaded = ctypes.CDLL(str(path))
        for name, signature in FUNCTIONS.items():
            result, *arguments = signature.split()
            function = getattr(loaded, name)
            function.restype = _raise_if_failed if result == "status" else TYPES[result]
            function.argtypes = [TYPES[argument] for argument in arguments]
    except (OSError, AttributeError) as error:
        raise ImportError(f"cannot load Thrud's library from {path}: {error}") from None
    return loaded


def _raise_if_failed(status: int) -> None:
    if status:
        raise ERRORS.get(status, RuntimeError)(library().thrud_last_error().decode())
