"""A random step, on which a route is compared with Thrud's own kernel."""

import functools
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

import thrud
from thrud.integrations.common.prefill.kernel import LayerShape
from thrud.integrations.common.prefill.route import Route, keys_and_values

# Wide enough that a wrong mask or scale changes the output well past the rounding.
_LOGIT_SPREAD = 2

_SIXTEEN_BIT = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Sample:
    """Requests of these lengths on shuffled pages, whose unused slots hold NaN."""

    def __init__(self, shape: LayerShape, lengths: Sequence[int], most_rows: int) -> None:
        self._shape, self._lengths = shape, lengths
        device, page_size = shape.device, shape.page_size
        generator = torch.Generator(device).manual_seed(0)  # The user's own stays as it is.

        def normal(*size: int, dtype: torch.dtype = shape.dtype) -> Tensor:
            return torch.randn(size, generator=generator, device=device, dtype=dtype)

        width = -(-max(lengths) // page_size)
        pages = torch.randperm(len(lengths) * width, generator=generator, device=device)
        self._pages: Sequence[Tensor] | None = None
        if shape.format in _SIXTEEN_BIT:
            empty = functools.partial(torch.empty, dtype=_SIXTEEN_BIT[shape.format], device=device)
            sides = keys_and_values(shape, empty, len(pages), page_size)
            self._pages = [side.fill_(torch.nan) for side in sides]
            self._cache = thrud.PagedCache.wrap(*self._pages)
        else:
            self._cache = thrud.PagedCache(
                len(pages),
                page_size,
                shape.kv_heads,
                shape.head_dim,
                v_head_dim=shape.v_head_dim,
                format=shape.format,
                device=device,
            )
            self._cache.data.fill_(0xFF)
        self._page_table = pages.view(-1, width).int()
        self._seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
        for table, length in zip(self._page_table.long(), lengths, strict=True):
            slots = table[:, None] * page_size + torch.arange(page_size, device=device)
            k, v = keys_and_values(shape, normal, length)
            self._cache.append(k, v, slots.flatten()[:length])

        self._q = normal(most_rows, shape.q_heads, shape.head_dim)
        self._q *= _LOGIT_SPREAD / (shape.scale * shape.head_dim**0.5)
        self._sinks = normal(shape.q_heads, dtype=torch.float32) + 4 if shape.has_sinks else None

    def step(self, route: Route | None, row_counts: Sequence[int]) -> Callable[[], Tensor]:
        """One layer's work for these rows of each request, by `route` or by Thrud's kernel."""
        shape, cache, sinks = self._shape, self._cache, self._sinks
        starts = list(accumulate(row_counts, initial=0))
        q_starts = torch.tensor(starts, dtype=torch.int32, device=shape.device)
        q = self._q[: starts[-1]]
        out = q.new_full((*q.shape[:2], shape.value_dim), torch.nan)
        batch = self._page_table, self._seq_lens
        plan = route and route.plan(row_counts, self._lengths, *batch, q_starts)

        def run() -> Tensor:
            if route and plan:
                route.attend(plan, q, cache, out, sinks=sinks, pages=self._pages)
                return out
            return thrud.attention(
                q,
                cache,
                *batch,
                q_starts=q_starts,
                max_q_len=max(row_counts),
                scale=shape.scale,
                window=shape.window,
                softcap=shape.softcap,
                sinks=sinks,
                out=out,
            )

        return run


def seconds(steps: Sequence[Callable[[], Tensor]], device: torch.device) -> list[float]:
    """Each step's best time. They take turns, so that a busy moment does not decide."""
    on_gpu = device.type == "cuda"
    rounds, calls = (4, 4) if on_gpu else (2, 1)  # A GPU's queue hides the host's time, as in use.

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def once(step: Callable[[], Tensor]) -> float:
        started = now()
        for _ in range(calls):
            step()
        return (now() - started) / calls

    times = [[once(step) for step in steps] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]
