"""A small filled cache, and how far a result lies from the reference's."""

from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import thrud
from thrud.tools.common.paging import Paging, ints

TOLERANCE = 0.01
Q_HEADS, KV_HEADS, PAGE_SIZE = 12, 2, 48


def relative_error(actual: Tensor, exact: Tensor) -> float:
    exact = exact.cpu().double()
    return float((actual.cpu().double() - exact).norm() / exact.norm().clamp(min=1e-30))


def worst(errors: list[float]) -> float:
    """Unlike `max`, it never loses a NaN."""
    return float(torch.tensor(errors, dtype=torch.float64).max())


def _with_outliers(dim: int, size: float) -> Tensor:
    return torch.ones(dim).index_fill(0, torch.tensor([3, 40 % dim]), size)


class Scene:
    """Four requests on shuffled pages. Keys have outlier channels, and unused bytes are NaN."""

    def __init__(
        self,
        format: str,
        head_dim: int,
        v_head_dim: int,
        device: torch.device,
        *,
        value_outliers: bool = False,
    ) -> None:
        self.format, self.device = format, device
        self.head_dim, self.v_head_dim = head_dim, v_head_dim
        self.dtype = torch.float16 if format == "fp16" else torch.bfloat16
        # On a GPU the last is long enough to be split, and to reach the long-chunk kernel.
        self.lengths = 12, 37, 130, 1500 if device.type == "cuda" else 300
        self._generator = torch.Generator().manual_seed(head_dim)
        self._gains = _with_outliers(head_dim, 16)
        self.value_sizes = _with_outliers(v_head_dim, 64 if value_outliers else 1)

    def normal(self, *shape: int, times: Tensor | float = 1) -> Tensor:
        values = torch.randn(shape, generator=self._generator) * times
        return values.to(self.device, self.dtype)

    def queries(self, rows: int) -> Tensor:
        return self.normal(rows, Q_HEADS, self.head_dim, times=2 / self._gains)

    @cached_property
    def paging(self) -> Paging:
        return Paging(self.lengths, PAGE_SIZE, self.device)

    @cached_property
    def seq_lens(self) -> Tensor:
        return ints(self.lengths, self.device)

    @cached_property
    def tokens(self) -> tuple[Tensor, Tensor]:
        rows = sum(self.lengths), KV_HEADS
        k = self.normal(*rows, self.head_dim, times=self._gains)
        return k, self.normal(*rows, self.v_head_dim, times=self.value_sizes)

    @cached_property
    def cache(self) -> thrud.PagedCache:
        (k, v), packed = self.tokens, thrud.is_packed(self.format)
        fitted = thrud.Calibration.fit(self.queries(64), k[:64], v[:64]) if packed else None
        shape = len(self.paging.order), PAGE_SIZE, KV_HEADS, self.head_dim
        cache = thrud.PagedCache(
            *shape,
            v_head_dim=self.v_head_dim,
            format=self.format,
            device=self.device,
            calibration=fitted,
        )
        cache.data.fill_(0xFF)
        cache.append(*self.tokens, self.paging.slots)
        return cache

    def step(self, rows: int | tuple[int, ...]) -> dict[str, Any]:
        """The arguments of `thrud.attention`, for these rows in each request."""
        counts = (rows,) * len(self.lengths) if isinstance(rows, int) else rows
        step = {"q": self.queries(sum(counts)), "cache": self.cache}
        step |= {"page_table": self.paging.table, "seq_lens": self.seq_lens}
        if not isinstance(rows, int):
            step["q_starts"] = ints(accumulate(counts, initial=0), self.device)
        return step


def step_error(out: Tensor, lse: Tensor, step: dict[str, Any]) -> float:
    """The relative error of the worst row, over all its heads."""
    exact, exact_lse = thrud.reference_attention(**step)
    if not torch.allclose(lse.cpu().double(), exact_lse, rtol=0.002, atol=0.02):
        raise ArithmeticError("the log of a denominator is wrong")
    return worst([relative_error(*rows) for rows in zip(out.cpu(), exact, strict=True)])
