"""The GPUs that Thrud knows, and which of them this machine has. It needs no torch."""

import ctypes
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from thrud._core import support
from thrud._files.mjolnir.names import PLATFORM_VARIABLES

_THOR_UNDER_CUDA_12 = 101  # It is not of sm_100's family.
_PRODUCTS = {
    "a100": "A100, A30",
    "rtx30": "RTX 30, A10, A40",
    "orin": "Jetson Orin",
    "ada": "RTX 40, L4, L40",
    "hopper": "H100, H200",
    "b200": "B200",
    "b300": "B300",
    "thor": "Jetson Thor",
    "rtx50": "RTX 50",
    "spark": "DGX Spark",
}
_RUN_ON = {"hopper"}


@dataclass(frozen=True)
class Platform:
    name: str
    capability: int  # 87 for 8.7.
    products: str
    backend: str
    code: str | None  # Which of the build's code it loads, such as "sm_80".
    run_on_one: bool


@dataclass(frozen=True)
class Detection:
    platform: Platform
    source: str  # "--platform", a variable, or "device".
    device_name: str | None = None


def known() -> list[Platform]:
    return [_describe(name, capability) for capability, name in support.gpu_names().items()]


def detect(
    flag: str | None = None, environment: Mapping[str, str] = os.environ
) -> Detection | None:
    """By the flag, or else a variable, or else the first visible GPU. None if there is no GPU."""
    if flag is not None:
        return Detection(_parse("--platform", flag), "--platform")
    for variable in ("THRUD_ARCH", *PLATFORM_VARIABLES):
        if value := environment.get(variable, "").strip():
            return Detection(_parse(variable, value), variable)
    return first_gpu()


def first_gpu() -> Detection | None:
    """Asks the driver itself, since some Jetsons have no nvidia-smi."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    capability_major, capability_minor = 75, 76  # Of CUdevice_attribute.
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), capability_major, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), capability_minor, device)
    )
    if failed:
        return None
    platform = _with_capability(10 * major.value + minor.value)
    return Detection(platform, "device", name.value.decode(errors="replace"))


def loaded_code(capability: int, architectures: Sequence[str]) -> str | None:
    """The driver takes the latest binary of the GPU's major version, or else compiles PTX."""
    binaries, portable = {}, []
    for entry in architectures:
        number = int(re.findall(r"\d+", entry)[-1])
        if number > capability:
            continue
        same_family = number // 10 == capability // 10 and capability != _THOR_UNDER_CUDA_12
        if entry.endswith("ptx"):
            portable.append(number)
        elif number == capability or (same_family and entry[-1] != "a"):
            binaries[number] = f"sm_{entry}"
    if binaries:
        return binaries[max(binaries)]
    return f"PTX {max(portable)}" if portable else None


def _describe(name: str, capability: int) -> Platform:
    widest = support.gpu_backends().get(capability, "mma.sync")
    backend = widest if widest == "mma.sync" else f"{widest}, mma.sync"
    code = loaded_code(capability, support.cuda_architectures())
    return Platform(name, capability, _PRODUCTS.get(name, ""), backend, code, name in _RUN_ON)


def _with_capability(capability: int) -> Platform:
    return _describe(support.gpu_names().get(capability, "unlisted"), capability)


def _parse(source: str, text: str) -> Platform:
    names, word = support.gpu_platforms(), text.strip().strip("\"'").casefold()
    if word in names:
        return _describe(word, names[word])
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", word)
    if not match or int(match[1]) < 8:
        raise ValueError(
            f"{source} is {text!r}, but must be one of {', '.join(names)}, or a compute "
            "capability from 8.0, such as sm_110 or 11.0"
        )
    return _with_capability(int(match[1] + match[2]))
