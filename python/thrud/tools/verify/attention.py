"""A check for each feature of attention. Each gives its relative error, or raises."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import thrud
from thrud.tools.common.paging import STORED_TYPES
from thrud.tools.verify.scene import (
    KV_HEADS,
    PAGE_SIZE,
    Q_HEADS,
    Scene,
    relative_error,
    step_error,
    worst,
)

STORAGE = "append and read"

_RAGGED = 1, 0, 4, 40
_UNEQUAL_DIMS = (192, 128), (64, 256), (512, 80)


def head_shapes(format: str) -> list[tuple[int, int]]:
    """K's and V's dims: every one that is served, and a few pairs that differ."""
    dims = thrud.head_dims(format)
    return [(dim, dim) for dim in dims] + [x for x in _UNEQUAL_DIMS if set(x) <= set(dims)]


def storage_limit(format: str) -> float:
    """Rounding alone costs about 3% in fp8 and fp6, and 10% in four bits."""
    return {"bf16": 0, "fp16": 0, "fp8": 0.04, "fp6": 0.04}.get(format, 0.16)


def checks(scene: Scene) -> dict[str, Callable[[], float]]:
    def on_device(values: list[Any], dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=scene.device)

    plain = partial(_plain, scene)
    spans = [[(1, 3), (max(length - 30, 5), length - 2)] for length in scene.lengths]
    slopes = [0.5 ** (head + 1) for head in range(Q_HEADS)]
    found: dict[str, Callable[[], float]] = {
        STORAGE: partial(_storage, scene),
        "decode": partial(plain, 1),
        "2 to 10 query tokens": lambda: worst([plain(rows) for rows in (2, 4, 6, 8, 10)]),
        "ragged batch": partial(plain, _RAGGED),
        "long prompt": partial(_long_prompt, scene),
        "non-causal": lambda: plain(8, causal=on_device([0, 1, 1, 0], torch.bool)),
        "window": partial(plain, 4, window=70),
        "window ahead": partial(plain, 8, causal=False, window=70, window_ahead=3),
        "attention chunk": partial(plain, 4, attention_chunk=35),
        "spans": lambda: plain(8, window=20, spans=on_device(spans, torch.int32)),
        "ALiBi": lambda: plain(4, alibi_slopes=on_device(slopes, torch.float32)),
        "soft cap": partial(plain, 4, softcap=2.0),
        "sinks": lambda: plain(1, sinks=on_device([*range(Q_HEADS)], torch.float32)),
        "tree mask": lambda: plain(4, tree_mask=on_device([1, 3, 5, 11] * 4, torch.int64)),
        "append in the call": partial(_append_in_call, scene),
        "batch invariance": partial(_invariance, scene),
        "merge": partial(_merge, scene),
    }
    if thrud.is_packed(scene.format):
        found["value gain"] = partial(_value_gain, scene)
    if thrud.is_packed(scene.format) or scene.format == "fp8":
        found["float16 queries"] = partial(_half_queries, scene)
    if scene.format in STORED_TYPES:
        found["an engine's own layout"] = partial(_wrapped, scene)
    if scene.device.type == "cuda":
        found["CUDA graph"] = partial(_graph, scene)
    return found


def _run(step: dict[str, Any], **extra: Any) -> float:
    out, lse = thrud.attention(**step, **extra, return_lse=True)
    return step_error(out, lse, step)


def _plain(scene: Scene, rows: int | tuple[int, ...], **options: Any) -> float:
    return _run(scene.step(rows) | options)


def _storage(scene: Scene) -> float:
    held = scene.cache.read(scene.paging.slots)
    return worst([relative_error(*pair) for pair in zip(held, scene.tokens, strict=True)])


def _value_gain(usual: Scene) -> float:
    """Channels are compared at one size, or the large ones would hide all others."""
    shape = usual.format, usual.head_dim, usual.v_head_dim, usual.device
    scene = Scene(*shape, value_outliers=True)
    sizes, step = scene.value_sizes, scene.step(4)
    _, held = scene.cache.read(scene.paging.slots)
    rounding = relative_error(held.cpu() / sizes, scene.tokens[1].cpu() / sizes)
    if not rounding <= storage_limit(scene.format):
        raise ArithmeticError(f"the stored values are {rounding:.2%} off")
    exact, _ = thrud.reference_attention(**step)
    return relative_error(thrud.attention(**step).cpu() / sizes, exact / sizes)


def _half_queries(scene: Scene) -> float:
    step = scene.step(4)
    return _run(step | {"q": step["q"].half()})


def _long_prompt(scene: Scene) -> float:
    """The reference is slow, so it checks a few stretches of the rows."""
    length = scene.lengths[-1]
    q, table = scene.queries(length), scene.paging.table[-1:]
    out, lse = thrud.attention(q, scene.cache, table, scene.seq_lens[-1:], return_lse=True)
    errors = []
    for end in 4, 130, length // 2, length:
        rows, seen = slice(end - 4, end), scene.seq_lens.new_tensor([end])
        step = {"q": q[rows], "cache": scene.cache, "page_table": table, "seq_lens": seen}
        errors.append(step_error(out[rows], lse[rows], step))
    return worst(errors)


def _append_in_call(scene: Scene) -> float:
    step, newest = scene.step(1), scene.seq_lens.cumsum(0) - 1
    k, v, slots = (x[newest] for x in (*scene.tokens, scene.paging.slots))
    scene.cache.append(-k, -v, slots)
    out, lse = thrud.attention(**step, k=k, v=v, slots=slots, return_lse=True)
    scene.cache.append(k, v, slots)
    return step_error(out, lse, step)


def _invariance(scene: Scene) -> float:
    step = scene.step(4)
    together, lse = thrud.attention(**step, batch_invariant=True, return_lse=True)
    last = step["q"][-4:], scene.cache, step["page_table"][-1:], step["seq_lens"][-1:]
    if not torch.equal(thrud.attention(*last, batch_invariant=True), together[-4:]):
        raise ArithmeticError("a request's bits depend on the others")
    return step_error(together, lse, step)


def _merge(scene: Scene) -> float:
    step = scene.step(1)
    q, cache, table, lengths = step.values()
    first_page = lengths.clamp(max=PAGE_SIZE)
    head = thrud.attention(q, cache, table, first_page, return_lse=True)
    tail = thrud.attention(q, cache, table[:, 1:], lengths - first_page, return_lse=True)
    return step_error(*thrud.merge(*head, *tail), step)


def _wrapped(scene: Scene) -> float:
    """vLLM's: for each page and head, each token's key and then its value."""
    shape = len(scene.paging.order), KV_HEADS, PAGE_SIZE, scene.head_dim + scene.v_head_dim
    memory = torch.empty(shape, dtype=STORED_TYPES[scene.format], device=scene.device)
    memory.view(torch.uint8).fill_(0xFF)
    k, v = memory.transpose(1, 2).split_with_sizes([scene.head_dim, scene.v_head_dim], dim=-1)
    k_scale, v_scale = (0.5, 0.25) if scene.format == "fp8" else (None, None)
    cache = thrud.PagedCache.wrap(k, v, k_scale=k_scale, v_scale=v_scale)
    cache.append(*scene.tokens, scene.paging.slots)
    return _run(scene.step(4) | {"cache": cache})


def _graph(scene: Scene) -> float:
    """Captured on one batch, and replayed on another."""
    step, graph = scene.step(_RAGGED), torch.cuda.CUDAGraph()
    lengths = step["seq_lens"] = torch.ones_like(scene.seq_lens)
    thrud.attention(**step)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            out, lse = thrud.attention(**step, return_lse=True)
        finally:
            graph.capture_end()
    lengths.copy_(scene.seq_lens)
    graph.replay()
    return step_error(out, lse, step)
