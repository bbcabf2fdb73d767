"""The weights to measure."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# Each quantised format's bytes a value, without its scales, and what K must be a multiple of.
FORMATS = {
    "fp8": (1, 8),
    "fp8_blocks": (1, 8),
    "int8": (1, 8),
    "nvfp4": (0.5, 16),
    "nvfp4_swizzled": (0.5, 16),
}

_PLAIN = 2, 8
_MAX_VALUES = 1 << 33


class Shape(NamedTuple):
    n: int
    k: int
    format: str = ""  # Empty for 16 bits.

    def __str__(self) -> str:
        return f"{self.n}x{self.k}{self.format and ':'}{self.format}"

    @property
    def value_bytes(self) -> float:
        return FORMATS.get(self.format, _PLAIN)[0]

    @classmethod
    def parse(cls, text: str) -> "Shape":
        match = re.fullmatch(r"([1-9]\d*)\s*x\s*([1-9]\d*)(?::(\w+))?", text.strip().lower())
        if not match:
            raise ValueError(f"shape {text!r} is not like 4096x4096 (N x K) or 248320x5120:fp8")
        shape = cls(int(match[1]), int(match[2]), match[3] or "")
        if shape.format and shape.format not in FORMATS:
            raise ValueError(f"shape {shape} has a format that is none of {', '.join(FORMATS)}")
        if shape.k % (unit := FORMATS.get(shape.format, _PLAIN)[1]):
            raise ValueError(f"shape {shape} has a K that is not a multiple of {unit}")
        if shape.n * shape.k > _MAX_VALUES:
            raise ValueError(f"shape {shape} has over 2^33 values")
        return shape


def _shapes(text: str) -> list[Shape]:
    return [Shape.parse(item) for item in text.split()]


# Kimi-K3's projections are those that vLLM lists for Hopper.
NAMED = {
    "kimi-k3": _shapes(
        """1536x128 3072x128 2304x1536 4608x1536 1536x7168 2112x7168 3072x7168 3584x7168 6288x7168
        12448x7168 20480x7168 7168x768 7168x1536 7168x3072 7168x3584 7168x4224 7168x8448
        7168x14336"""
    ),
    "qwen3-8b": _shapes("6144x4096 4096x4096 24576x4096 4096x12288"),
    "qwen3.5-27b": _shapes("34816x5120 5120x17408 16384x5120 14336x5120 5120x6144"),
    "smollm2": _shapes("576x576 1536x576 576x1536 49152x576 49152x576:fp8"),
    "head": _shapes("248320x5120:fp8 248320x5120:int8"),
}

# Kimi-K3's KDA layer: a packed weight whose rows from KDA_SPLIT on feed a second one.
KDA_FIRST, KDA_SECOND, KDA_SPLIT = Shape(6288, 7168), Shape(1536, 128), 6144


def parse_shapes(items: Iterable[str]) -> list[Shape]:
    """Each item is a shape or the name of a list of them, and may end in a format."""
    shapes = []
    for item in items:
        name, _, format = item.partition(":")
        if name in NAMED and format:
            shapes += [Shape.parse(f"{each.n}x{each.k}:{format}") for each in NAMED[name]]
        else:
            shapes += NAMED.get(item) or [Shape.parse(item)]
    return list(dict.fromkeys(shapes))
