"""Spans of tokens that all see each other, as an image's do in Gemma 3, Gemma 4 and PaliGemma.

Such a step is cut into runs, and each run is a request of its own over its row's pages. The request
ends where the run does, so a run that is not causal sees all of itself and nothing later.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

import thrud
from thrud import UnsupportedError
from thrud.integrations.transformers.layout import Plan, host_tensor

_UNKNOWN_PATTERN = (
    "the attention pattern is not causal, nor made of spans that see themselves whole; "
    "several sequences packed into one row by position_ids are not supported"
)


class Run(NamedTuple):
    row: int
    tokens: int  # Without padding.
    later_tokens: int  # The same, between the run's end and the step's.
    causal: bool


class Spans(NamedTuple):
    runs: list[Run]
    in_window: bool  # The window hides a span's early tokens, as in Gemma but not in PaliGemma.
    needs_window: bool  # False for a first step in which the window hides nothing.


def find_spans(
    arguments: dict[str, Any], real: tuple[bytes, ...]
) -> tuple[int | None, Spans | None]:
    """Reads a mask's pattern. Returns its window, and its spans unless it is plainly causal."""
    wanted, queries, keys = _pattern(arguments, len(real[0]))
    first = len(keys) - len(queries)
    causal, in_span, runs = keys <= queries, torch.zeros_like(wanted), []
    for row, flags in enumerate(real):
        for start, end, is_causal in _cut(wanted[row], first):
            in_span[row, start - first : end - first, start:end] = not is_causal
            runs.append(Run(row, flags.count(1, start, end), flags.count(1, end), is_causal))

    # Gemma 3 lays its window over the pattern, and names it only in the config.
    named = arguments.get("local_size")
    window = named or getattr(arguments.get("config"), "sliding_window", None)
    near = keys > queries - (window or len(keys))
    hides_nothing = torch.equal(wanted, causal | in_span)
    in_window = torch.equal(wanted, (causal | in_span) & near)
    if not in_window and hides_nothing and not named:
        window = None
    elif not in_window and not torch.equal(wanted, (causal & near) | in_span):
        raise UnsupportedError(_UNKNOWN_PATTERN)
    if all(run.causal for run in runs):
        return window, None
    return window, Spans(runs, in_window, needs_window=first > 0 or not hides_nothing)


def check_chunks(arguments: dict[str, Any], real: tuple[bytes, ...], chunk: int) -> None:
    """Refuses a chunked mask that has another pattern laid over it."""
    wanted, queries, keys = _pattern(arguments, len(real[0]))
    for seen, flags in zip(wanted, real, strict=True):
        padding = len(flags) - len(flags.lstrip(b"\0"))
        in_chunk = (keys - padding) // chunk == (queries - padding) // chunk
        if not torch.equal(seen, (keys <= queries) & in_chunk):
            raise UnsupportedError(_UNKNOWN_PATTERN)


def _pattern(arguments: dict[str, Any], columns: int) -> tuple[torch.Tensor, ...]:
    """The mask without its padding, as [rows, tokens, columns], and the columns of its two axes."""
    first = columns - arguments["q_length"]
    whole = {"q_offset": first, "kv_offset": 0, "kv_length": columns, "attention_mask": None}
    wanted = masking_utils.sdpa_mask(**{**arguments, **whole, "allow_is_bidirectional_skip": False})
    assert wanted is not None
    keys = torch.arange(columns, device=wanted.device)
    return wanted[:, 0], keys[first:, None], keys


def _cut(seen: torch.Tensor, first: int) -> Iterator[tuple[int, int, bool]]:
    """Yields the first column of each run of a row, the column after it, and if it is causal."""
    ends = (seen.shape[1] - seen.flip(1).byte().argmax(1)).tolist()  # After each last seen column.
    start = first
    for end, group in itertools.groupby(ends):
        size = len(list(group))
        if size > 1:
            if start < end - size:
                yield start, end - size, True
            yield max(start, end - size), end, False
            start = end
    if start < seen.shape[1]:
        yield start, seen.shape[1], True


@torch.compiler.disable(reason="Thrud plans bidirectional spans on the host")  # type: ignore[untyped-decorator]
def attend_runs(
    q: torch.Tensor, pages: thrud.PagedCache, plan: Plan, spans: Spans, logits: dict[str, Any]
) -> torch.Tensor:
    """For a step whose K and V are in the pages."""
    row, tokens, later, causal = (
        host_tensor(field).to(q.device) for field in zip(*spans.runs, strict=True)
    )
    lengths = plan.seq_lens[row] - later
    window = plan.window if spans.needs_window else None
    masks: dict[str, Any] = {"causal": causal.bool()}
    # That needs none of the rare masks, and so keeps a GPU's lean kernels. But the window would
    # cut a longer span at both ends.
    if window is not None and any(run.tokens > window for run in spans.runs if not run.causal):
        bounds = torch.stack([lengths - tokens * (1 - causal), lengths], dim=1)
        masks = {"spans": bounds[:, None].int(), "spans_in_window": spans.in_window}
    out: torch.Tensor = thrud.attention(
        q,
        pages,
        plan.page_table[row],
        lengths.int(),
        q_starts=torch.nn.functional.pad(tokens.cumsum(0), (1, 0)).int(),
        max_q_len=max(run.tokens for run in spans.runs),
        window=window,
        **masks,
        **logits,
    )
    return out
