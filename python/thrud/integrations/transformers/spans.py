"""Spans of tokens that all see each other, as an image's do in Gemma 3 and PaliGemma.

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


class Run(NamedTuple):
    row: int
    tokens: int  # Without padding.
    later_tokens: int  # The same, between the run's end and the step's.
    causal: bool
    windowed: bool


def find_runs(
    arguments: dict[str, Any], real: tuple[bytes, ...]
) -> tuple[int | None, list[Run] | None]:
    """Reads a mask's pattern. Returns its window, and its runs unless it is plainly causal."""
    columns = len(real[0])
    first = columns - arguments["q_length"]
    whole = {"q_offset": first, "kv_offset": 0, "kv_length": columns, "attention_mask": None}
    wanted = masking_utils.sdpa_mask(**{**arguments, **whole, "allow_is_bidirectional_skip": False})
    assert wanted is not None
    # Gemma 3 lays its window over the pattern, and names it only in the config.
    named = arguments.get("local_size")
    window = named or getattr(arguments.get("config"), "sliding_window", None)

    runs, fit_window, fit_none = [], [], []
    for row, (seen, flags) in enumerate(zip(wanted[:, 0], real, strict=True)):
        for start, end, causal in _cut(seen, first):
            part = seen[start - first : end - first]
            fit_window.append(window is not None and _matches(part, start, causal, window))
            fit_none.append(_matches(part, start, causal, columns))
            counts = flags.count(1, start, end), flags.count(1, end)
            runs.append(Run(row, *counts, causal, fit_window[-1]))
    # A span may see past its layer's window only at the start, before any page has been dropped.
    fits = all(fit_window) or (first == 0 and all(map(max, fit_window, fit_none)))
    if not named and all(fit_none) and not all(fit_window):
        window = None
    elif not fits:
        raise UnsupportedError(
            "the attention pattern is not causal, nor made of spans that see themselves whole; "
            "several sequences packed into one row by position_ids are not supported"
        )
    plain = all(run.causal and (run.windowed or window is None) for run in runs)
    return window, None if plain else runs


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


def _matches(part: torch.Tensor, start: int, causal: bool, window: int) -> bool:
    served = torch.ones_like(part).tril(start if causal else start + window - 1)
    served[:, start + len(part) :] = False
    return len(part) > 0 and torch.equal(part, served.triu(start - window + 1))


@torch.compiler.disable(reason="Thrud plans bidirectional spans on the host")  # type: ignore[untyped-decorator]
def attend_runs(
    q: torch.Tensor, pages: thrud.PagedCache, plan: Plan, runs: list[Run], options: dict[str, Any]
) -> torch.Tensor:
    """For a step whose K and V are in the pages."""
    row, tokens, later, causal, windowed = (
        host_tensor(field).to(q.device) for field in zip(*runs, strict=True)
    )
    q_starts = torch.nn.functional.pad(tokens.cumsum(0), (1, 0)).int()
    lengths = plan.seq_lens[row] - later
    out = torch.zeros_like(q)
    # A call has one window. In each call the other runs have no keys, and so give zeros.
    for has_window in {run.windowed for run in runs}:
        out += thrud.attention(
            q,
            pages,
            plan.page_table[row],
            (lengths * (windowed == has_window)).int(),
            q_starts=q_starts,
            max_q_len=max(run.tokens for run in runs),
            causal=causal.bool(),
            window=plan.window if has_window else None,
            **options,
        )
    return out
