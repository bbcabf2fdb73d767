"""The weights to measure."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_MAX_VALUES = 1 << 33


class Shape(NamedTuple):
    n: int
    k: int
    fp8: bool = False

    def __str__(self) -> str:
        return f"{self.n}x{self.k}{':fp8' if self.fp8 else ''}"

    @classmethod
    def parse(cls, text: str) -> "Shape":
        match = re.fullmatch(r"([1-9]\d*)\s*x\s*([1-9]\d*)(:fp8)?", text.strip().lower())
        if not match:
            raise ValueError(f"shape {text!r} is not like 4096x4096 (N x K) or 248320x5120:fp8")
        shape = cls(int(match[1]), int(match[2]), bool(match[3]))
        if shape.k % 8:
            raise ValueError(f"shape {shape} has a K that is not a multiple of 8")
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
    "smollm2": _shapes("576x576 1536x576 576x1536 49152x576 49152x576:fp8"),
    "head": _shapes("248320x5120:fp8"),
}

# Kimi-K3's KDA layer: a packed weight whose rows from KDA_SPLIT on feed a second one.
KDA_FIRST, KDA_SECOND, KDA_SPLIT = Shape(6288, 7168), Shape(1536, 128), 6144


def parse_shapes(items: Iterable[str]) -> list[Shape]:
    """Each item is a shape, or the name of a list of them."""
    shapes = (shape for item in items for shape in NAMED.get(item) or [Shape.parse(item)])
    return list(dict.fromkeys(shapes))
