"""Chooses a layer's route by trying each dense kernel on this device."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

import thrud
from thrud._files.reading import with_type
from thrud.integrations.common.prefill.kernel import DenseKernel, LayerShape
from thrud.integrations.common.prefill.route import Route, limits_for
from thrud.integrations.common.prefill.sample import Sample, seconds
from thrud.integrations.common.prefill.slabs import Limits, Prompt

Mode = Literal["auto", "thrud", "dense"]

FEWEST_ROWS = 32  # Even a forced route leaves shorter chunks to Thrud's kernel.

# A decoding request, two prompts that share a slab, and a chunk that needs several.
_CHECKED_ROWS, _CHECKED_LENGTHS = (1, 40, 70, 150), (37, 40, 101, 700)
_CHECKED_LIMITS = Limits(slab_tokens=416, rows=128, merged_rows=128)
_LARGEST_DIFFERENCE = 0.02  # Relative L2, for each request. Rounding alone gives under 0.006.

# The context, and the chunks that end it.
_TIMED = {"cuda": (16384, (8192, 4096, 2048, 1024, 512, 256, 128)), "cpu": (1024, (512, 256))}

# The largest timed chunk has this many rows. Few heads or a window get more, up to this many
# multiplications of q and k, or else only the host's time would show.
_ENOUGH_ROWS, _ENOUGH_PRODUCTS = 2048, 1 << 37

# A smaller gain may be noise, and the choice would then change from one start to the next.
_LEAST_SPEEDUP = {"cuda": 1.02, "cpu": 1.2}


class Choice(NamedTuple):
    route: Route | None  # None leaves everything to Thrud's kernel.
    reason: str  # Names the route too.


class _PassedOverError(Exception):
    """The kernel ran, but its result or its time rules it out."""


def parse_mode(text: str | None) -> Mode:
    modes: tuple[Mode, ...] = get_args(Mode)
    for mode in modes:
        if mode == ((text or "").strip().casefold() or "auto"):
            return mode
    raise ValueError(f"THRUD_PREFILL is {text!r}, but must be one of {', '.join(modes)}")


@torch.inference_mode()
def choose(
    shape: LayerShape,
    kernels: Sequence[DenseKernel],
    mode: Mode,
    *,
    max_length: int = 1 << 30,
    max_rows: int = 1 << 30,
    fewest_rows: int = FEWEST_ROWS,
) -> Choice:
    """Picks the fastest kernel that agrees with Thrud's, which also compiles it if need be.

    A request has up to `max_length` tokens, and a step up to `max_rows` rows. Requests with under
    `fewest_rows` always stay on Thrud's kernel.
    """
    if mode == "thrud":
        return Choice(None, "Thrud's kernel, as THRUD_PREFILL asks")
    if shape.attention_chunk or shape.has_alibi:
        return Choice(None, "Thrud's kernel: no dense kernel is given chunked attention or ALiBi")
    if shape.softcap and thrud.is_packed(shape.format):
        return Choice(None, "Thrud's kernel: a softcap needs the keys' offsets in full precision")

    fastest: tuple[float, Route] | None = None
    notes = []
    for kernel in kernels:
        limits = limits_for(shape, kernel, max_length + max_rows)
        route = Route(shape, kernel, limits, fewest_rows)
        try:
            _check_window(route, max_length)
            _check_result(route)
            if mode == "dense":
                return Choice(route, f"{kernel.name}, as THRUD_PREFILL asks")
            speedup = _set_thresholds(route, max_rows)
        except _PassedOverError as error:
            notes.append(f"{kernel.name} {error}")
        except Exception as error:
            notes.append(f"{kernel.name} failed ({with_type(error)})")
        else:
            if fastest is None or speedup > fastest[0]:
                fastest = speedup, route

    why = "; ".join(notes)
    if mode == "dense":
        raise thrud.UnsupportedError(
            f"THRUD_PREFILL is dense, but {why or 'there is no dense kernel'}. "
            "Unset it to let Thrud choose."
        )
    if fastest is None:
        return Choice(None, f"Thrud's kernel: {why or 'there is no dense kernel'}")
    speedup, route = fastest
    chosen = f"{route.kernel.name} from {route.min_rows} tokens, {speedup:.2f} times Thrud's speed"
    return Choice(route, "; ".join([chosen, *notes]))


def _check_window(route: Route, max_length: int) -> None:
    window, slab_tokens = route.shape.window, route.limits.slab_tokens
    if window and not route.kernel.reads_pages and max_length > slab_tokens < 2 * window:
        raise _PassedOverError(f"would need a window of at most {slab_tokens // 2:,} tokens")


def _check_result(route: Route) -> None:
    # A window shorter than the sample, so that a kernel which ignores it is caught.
    shape = route.shape._replace(window=route.shape.window and min(route.shape.window, 90))
    small = Route(shape, route.kernel, _CHECKED_LIMITS, min_rows=2)
    sample = Sample(shape, _CHECKED_LENGTHS, sum(_CHECKED_ROWS))
    dense, own = (sample.step(x, _CHECKED_ROWS)().split(_CHECKED_ROWS) for x in (small, None))
    worst = torch.stack(list(map(_difference, dense, own))).max().item()
    if not worst <= _LARGEST_DIFFERENCE:
        raise _PassedOverError(f"gave a wrong result (a relative error of {worst:.2g})")


def _difference(got: Tensor, right: Tensor) -> Tensor:
    size: Tensor = right.float().norm()
    return torch.dist(got.float(), right.float()) / size


def _set_thresholds(route: Route, max_rows: int) -> float:
    """Finds how small a chunk and a step still gain. Returns the speed-up on the largest chunk."""
    shape, device, fewest_rows = route.shape, route.shape.device, route.min_rows
    context, chunks = _TIMED[device.type]
    row_products = shape.q_heads * shape.head_dim * min(shape.window or context, context)
    most_rows = min(max(_ENOUGH_ROWS, _ENOUGH_PRODUCTS // row_products), chunks[0], max_rows)
    if most_rows < max(chunks[-1], fewest_rows):
        raise _PassedOverError(f"was not timed, since no chunk has over {most_rows} tokens")
    sample = Sample(shape, [context], most_rows)
    own, dense = _own_and_dense_seconds(sample, route, most_rows)
    if own < dense * _LEAST_SPEEDUP[device.type]:
        raise _PassedOverError(f"has {own / dense:.2f} times Thrud's speed")
    route.min_rows = most_rows
    for rows in (x for x in chunks if fewest_rows <= x < most_rows):
        own_short, dense_short = _own_and_dense_seconds(sample, route, rows)
        if own_short < dense_short * _LEAST_SPEEDUP[device.type]:
            break
        route.min_rows = rows

    # The route makes more calls, whose fixed cost a step's gain must cover.
    tiny = Sample(shape, [FEWEST_ROWS], FEWEST_ROWS)
    own_fixed, dense_fixed = _own_and_dense_seconds(tiny, route, FEWEST_ROWS)
    gain_a_score = (own - dense) / route.scores(Prompt(0, 0, most_rows, context))
    route.min_scores = int((dense_fixed - own_fixed) / gain_a_score)
    return own / dense


def _own_and_dense_seconds(sample: Sample, route: Route, rows: int) -> list[float]:
    any_size = Route(route.shape, route.kernel, limits_for(route.shape, route.kernel), min_rows=1)
    return seconds([sample.step(None, [rows]), sample.step(any_size, [rows])], route.shape.device)
