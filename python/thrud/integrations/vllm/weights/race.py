"""Times each kind of product in Thrud and in vLLM, on the model's own weights, and remembers it."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.config import CUDAGraphMode
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger

import thrud
from thrud._files import swap_times
from thrud.integrations.common.graph_clock import GraphClock
from thrud.integrations.vllm.weights.products import Product
from thrud.integrations.vllm.weights.winners import ROW_COUNTS, Times, slowest_of

logger = init_logger("vllm.thrud")

MOST_SECONDS = 10
_SECONDS_TO_FINISH = 1  # The measurement in flight, and saving.
_MOST_LAYERS = 8  # Of one kind in a measurement. Each is called once, so its weight is cold.
_EAGER_REPEATS = 3

Kinds = Mapping[str, Sequence[Product]]


class Race:
    def __init__(self, config: Any, device: torch.device) -> None:
        self._device = device
        self._graphs = (
            device.type == "cuda" and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        )
        self.path = self._path(config)
        self.seconds = 0.0  # Spent on measuring.

    def times(self, kinds: Kinds) -> dict[str, Times | None]:
        """The same on every rank. None for a kind that could not be timed."""
        remembered = self._remembered()
        ours: dict[str, Times | None] = {kind: remembered.get(kind) for kind in kinds}
        if missing := {kind: kinds[kind] for kind in kinds if ours[kind] is None}:
            ours |= self._measure(missing)
        for group in get_tp_group(), get_pp_group():
            if group.world_size > 1:
                ranks: list[Any] = [None] * group.world_size
                torch.distributed.all_gather_object(ranks, ours, group=group.cpu_group)
                ours = slowest_of(ranks)
        known = {kind: times for kind, times in ours.items() if times is not None}
        if remembered | known != remembered:
            self._remember(remembered | known)
        return ours

    def _measure(self, kinds: Kinds) -> dict[str, Times]:
        """The kinds with the most bytes come first, in case time runs out."""
        started, clock = time.monotonic(), GraphClock() if self._graphs else None
        measured: dict[str, Times] = {}
        for kind in sorted(kinds, key=lambda x: -len(kinds[x]) * kinds[x][0].weight.nbytes):
            times: Times = []
            try:
                for rows in ROW_COUNTS:
                    if time.monotonic() - started < MOST_SECONDS - _SECONDS_TO_FINISH:
                        times.append(self._time_both(kinds[kind][:_MOST_LAYERS], rows, clock))
            except Exception as error:  # The other ranks are waiting, and vLLM's kernel can serve.
                logger.warning("Thrud could not time %s: %r", kind, error)
            if len(times) == len(ROW_COUNTS):
                measured[kind] = times
        self.seconds = time.monotonic() - started
        return measured

    def _time_both(
        self, products: Sequence[Product], rows: int, clock: GraphClock | None
    ) -> tuple[float, float]:
        x = products[0].input(rows)

        def microseconds(run: Callable[[Product, torch.Tensor, Any], object]) -> float:
            def call(index: int) -> None:
                x.neg_()  # As in a model, a small kernel lies between two products.
                run(products[index], x, products[index].bias)

            if clock is not None:
                return clock.time(call, rough=True, calls=len(products))
            return min(self._time_eagerly(call, len(products)) for _ in range(_EAGER_REPEATS))

        with contextlib.ExitStack() as stack:
            for product in products:
                stack.enter_context(product.as_if_compiled())
            ours, theirs = microseconds(Product.in_thrud), microseconds(Product.in_vllm)
        if not products[0].agrees(rows):
            ours = theirs
        return round(ours, 2), round(theirs, 2)

    def _time_eagerly(self, call: Callable[[int], None], calls: int) -> float:
        """Without graphs, Python's share of a call counts too."""
        module = torch.get_device_module(self._device)
        module.synchronize()
        started = time.perf_counter()
        for index in range(calls):
            call(index)
        module.synchronize()
        return (time.perf_counter() - started) * 1e6 / calls

    def _path(self, config: Any) -> Path:
        """One file for each combination of the things that the times depend on."""
        on_gpu = self._device.type == "cuda"
        factors = (
            torch.cuda.get_device_name(self._device) if on_gpu else torch.cpu.get_capabilities(),
            (thrud.__version__, vllm.__version__, torch.__version__),
            (self._graphs, config.kernel_config.linear_backend, ROW_COUNTS),
        )
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        name = hashlib.sha256(repr(factors).encode()).hexdigest()[:16]
        return Path(cache, "thrud", "swaps", f"{name}.json")

    def _remembered(self) -> dict[str, Times]:
        try:
            return swap_times.read(self.path, len(ROW_COUNTS)) if self.path.exists() else {}
        except (OSError, ValueError) as error:
            logger.warning("Thrud times the linear layers again: %s", error)
            return {}

    def _remember(self, times: dict[str, Times]) -> None:
        try:
            swap_times.write(self.path, times)
        except (OSError, ValueError) as error:
            logger.warning("Thrud will time the linear layers at the next start too: %s", error)
