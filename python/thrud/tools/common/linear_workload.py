"""Copies of a weight, so that each timed call finds its own cold, and the calls on them."""

from collections.abc import Iterable
from copy import deepcopy
from itertools import islice

import torch
from torch import Tensor

import thrud
from thrud._core.device import plain_read
from thrud._core.linear import run_linear
from thrud._core.linear_table import LinearPlan
from thrud._core.weights import Weight, operands
from thrud.tools.common.clocks import CALLS, Call, Clock, GraphClock, WallClock
from thrud.tools.common.devices import choose_device, set_threads
from thrud.tools.common.linear_shapes import Shape
from thrud.tools.common.weight_formats import sample_weight

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_MAX_ROWS = 4096
_CHECKED_COLUMNS = 256
_MAX_ERROR = 0.01


class Bench:
    """A device, its clock and a type."""

    def __init__(self, device: str | None, dtype: str, threads: int | None = None) -> None:
        if dtype.lower() not in DTYPES:
            raise ValueError(f"dtype {dtype!r} is not bf16 or fp16")
        if threads is not None:
            set_threads(threads)
        self.dtype = DTYPES[dtype.lower()]
        self.device = choose_device(device, insist_on_gpu=True)
        self.gpu = self.device.type == "cuda"
        if self.gpu:
            torch.cuda.set_device(self.device)
        self.clock: Clock = GraphClock() if self.gpu else WallClock()
        self._generator = torch.Generator(self.device).manual_seed(0)

    def normal(self, *shape: int, deviation: float = 1) -> Tensor:
        try:
            values = torch.empty(shape, dtype=self.dtype, device=self.device)
        except RuntimeError:
            raise MemoryError(f"{list(shape)} values do not fit on {self.device}") from None
        return values.normal_(0, deviation, generator=self._generator)

    def copies(self, shape: Shape) -> list[Tensor]:
        """Copies of a weight: one for each call, or enough to far exceed the processor's caches."""
        enough = (2 << 30) if self.gpu else (256 << 20)
        count = min(max(enough // (2 * shape.n * shape.k), 1), CALLS)
        first = self.normal(shape.n, shape.k, deviation=shape.k**-0.5)
        return [first, *(first.clone() for _ in range(count - 1))]


def check_rows(rows: Iterable[int]) -> None:
    for count in rows:
        if not 1 <= count <= _MAX_ROWS:
            raise ValueError(f"rows is {count} but must be 1 to {_MAX_ROWS}")


def check_product(name: str, y: Tensor, x: Tensor, weight: Weight) -> None:
    """Compares evenly spaced columns of y with the product in float64."""
    n = weight.shape[0]
    columns = torch.linspace(0, n - 1, min(n, _CHECKED_COLUMNS), dtype=torch.float64)
    columns = columns.long().to(y.device)
    rows = weight[columns] if isinstance(weight, Tensor) else weight.dequantize(rows=columns)
    exact = x.double() @ rows.double().T
    error = ((y[:, columns].double() - exact).norm() / exact.norm()).item()
    if not error <= _MAX_ERROR:
        raise RuntimeError(f"{name} is wrong for {len(x)} rows: its relative error is {error:.3g}")


def read_call(copies: list[Tensor]) -> Call:
    flat = [copy.view(torch.uint8).view(-1) for copy in copies]
    views = [copy[: len(copy) // 16 * 16] for copy in flat]
    return lambda index: plain_read(views[index % len(views)])


class Workload:
    """One shape. PyTorch multiplies by the 16-bit weight even where Thrud's is quantised."""

    def __init__(self, bench: Bench, shape: Shape) -> None:
        self._bench, self.shape = bench, shape
        self._plain = bench.copies(shape)
        self._weights: list[Weight] = list(self._plain)
        if shape.format:
            first = sample_weight(shape.format, self._plain[0])
            count = min(int(2 / shape.value_bytes) * len(self._plain), CALLS)
            self._weights = [first, *(deepcopy(first) for _ in range(count - 1))]
        self.weight_bytes = self._weights[0].nbytes
        self.set_rows(1)

    def set_rows(self, rows: int, residual: bool = False) -> None:
        self._x = self._bench.normal(rows, self.shape.k)
        self._out = self._x.new_empty(rows, self.shape.n)
        self._residual = torch.zeros_like(self._out) if residual else None

    def read_call(self) -> Call:
        """Reads as many bytes as the weight has, with its scales."""
        size = min(self.weight_bytes, self._plain[0].nbytes) // 16 * 16
        parts = (part for x in self._plain for part in x.view(torch.uint8).view(-1).split(size))
        return read_call([part for part in islice(parts, 4 * CALLS) if len(part) == size])

    def torch_call(self) -> Call:
        x, residual, weights = self._x, self._residual, self._plain
        if residual is None:
            return lambda index: torch.nn.functional.linear(x, weights[index % len(weights)])
        return lambda index: torch.addmm(residual, x, weights[index % len(weights)].T)

    def thrud_call(
        self, constant: bool, plan: LinearPlan | None = None, check: bool = True
    ) -> Call:
        """The public call, or the given plan."""
        x, residual, out, weights = self._x, self._residual, self._out, self._weights

        def call(index: int) -> Tensor:
            weight = weights[index % len(weights)]
            if plan is None:
                return thrud.linear(x, weight, residual=residual, constant=constant)
            tensors = operands(weight)
            run_linear(x, out, *tensors, None, residual, constant, plan=plan)
            return out

        if check:
            out.fill_(torch.nan)
            check_product(f"Thrud's {self.shape}", call(0), x, weights[0])
        return call
