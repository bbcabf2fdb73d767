"""The few timings that `thrud verify` shows, each beside a plain read of the same bytes."""

from collections.abc import Sequence

import torch

from thrud._files.reading import first_line
from thrud.tools.bench.attention import Batch, Heads, Options, run
from thrud.tools.bench.attention.results import PLAIN_READ
from thrud.tools.common.linear_shapes import Shape
from thrud.tools.common.linear_workload import Bench, Workload
from thrud.tools.common.results import Speed


def measure(device: torch.device, formats: Sequence[str]) -> list[Speed]:
    return [*_attention(device, formats), _head(device)]


def _attention(device: torch.device, formats: Sequence[str]) -> list[Speed]:
    gpu = device.type == "cuda"
    options = Options(
        heads=[Heads(24, 4, 256)],
        q_lens=(1, 4, 8) if gpu else (1,),
        batches=[Batch.parse("1x64K" if gpu else "1x8K")],
        formats=formats,
        peers=False,
        device=str(device),
    )
    rows = run(["grid"], options).measurements
    reads = {(row.case, row.format): row.us for row in rows if row.kernel == PLAIN_READ}
    return [
        Speed(f"{r.format} {r.case}", r.bytes, r.us, reads.get((r.case, r.format)), r.failure)
        for r in rows
        if r.kernel != PLAIN_READ
    ]


def _head(device: torch.device) -> Speed:
    """Some rows of a large model's fp8 head."""
    shape = Shape(65536 if device.type == "cuda" else 4096, 5120, "fp8")
    try:
        bench = Bench(str(device), "bf16")
        work = Workload(bench, shape)
        us, read_us = map(bench.clock.time, (work.thrud_call(constant=True), work.read_call()))
        return Speed(f"linear {shape}", shape.n * shape.k, us, read_us)
    except (RuntimeError, MemoryError) as error:
        return Speed(f"linear {shape}", failure=first_line(error))
