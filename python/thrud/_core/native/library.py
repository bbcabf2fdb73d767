"""Finds and loads libthrud.so, and turns its statuses into exceptions."""

import ctypes
import functools
import os
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import thrud


class UnsupportedError(ValueError):
    """A well-formed request that this release, this build or this device does not serve."""


UnsupportedError.__module__ = "thrud"

_ERRORS = {1: ValueError, 2: UnsupportedError, 3: ValueError}

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "thrud_last_error": (c_char_p, []),
    "thrud_version": (c_char_p, []),
    "thrud_cuda_architectures": (c_char_p, []),
    "thrud_platform_count": (c_int32, []),
    "thrud_platform_name": (c_char_p, [c_int32]),
    "thrud_platform_capability": (c_int32, [c_int32]),
    "thrud_check_context": (c_int32, [c_void_p]),
    "thrud_format_count": (c_int32, []),
    "thrud_format_name": (c_char_p, [c_int32]),
    "thrud_format_is_packed": (c_int32, [c_int32]),
    "thrud_page_bytes": (c_int32, [c_int32] * 4 + [c_void_p]),
    "thrud_cache_bind": (c_int32, [c_void_p, c_void_p, c_int64]),
    "thrud_append": (c_int32, [c_void_p] * 5),
    "thrud_read": (c_int32, [c_void_p] * 5),
    "thrud_attention": (c_int32, [c_void_p] * 2),
    "thrud_attention_workspace_size": (c_int32, [c_void_p] * 3),
    "thrud_attention_kernel_name": (c_int32, [c_void_p] * 3 + [c_int64]),
    "thrud_attention_reference": (c_int32, [c_void_p] * 3),
    "thrud_merge": (c_int32, [c_void_p] * 2),
    "thrud_calibration_add": (c_int32, [c_void_p] * 4),
    "thrud_calibration_fit": (c_int32, [c_void_p] * 3),
    "thrud_linear": (c_int32, [c_void_p] * 2),
    "thrud_linear_reference": (c_int32, [c_void_p] * 2),
    "thrud_linear_overlapped": (c_int32, [c_void_p] * 3),
    "thrud_quantize_weight": (c_int32, [c_void_p, c_void_p, c_int32, c_void_p, c_void_p]),
    "thrud_plain_read": (c_int32, [c_void_p, c_void_p, c_int64]),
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
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise ImportError(f"cannot load Thrud's library from {path}: {error}") from None
    return loaded


def check(status: int) -> None:
    if status:
        raise _ERRORS.get(status, RuntimeError)(library().thrud_last_error().decode())
