"""Cuts a step's prompts into slabs: the cached tokens that one call of a dense kernel sees.

    positions   0                                                      L
                |   earlier slab   |   earlier slab   |  causal slab   |
                                                               | rows  |

A prompt whose tokens fit one slab shares it with its neighbours. Otherwise its last tokens make a
causal slab. Every row sees all of the earlier ones, and their results are merged into the first.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

# A dense kernel reads whole tiles of values, past a sequence's end, and weights the excess by 0.
# That does not hide a neighbour's NaN, so prompts are kept apart by zeros: the widest such tile.
GAP_TOKENS = 256

# Of one call. Past 256 sequences, gaps included, FlashAttention-4 would compile another kernel.
MOST_PROMPTS = 128


class Limits(NamedTuple):
    slab_tokens: int
    rows: int  # Of one call.
    merged_rows: int  # Of a call that is merged, and so needs room for a second output.


class Prompt(NamedTuple):
    """Some rows of one request, the last of which is at position `length` - 1."""

    request: int
    first_row: int
    rows: int
    length: int

    def first_seen(self, window: int | None) -> int:
        return 0 if window is None else max(0, self.length - self.rows - window + 1)


@dataclass
class Slab:
    first_row: int
    causal: bool
    row_counts: list[int] = field(default_factory=list)
    key_counts: list[int] = field(default_factory=list)
    spans: list[tuple[int, int, int, int]] = field(default_factory=list)  # For `cache.expand`.

    @property
    def end_row(self) -> int:
        return self.first_row + sum(self.row_counts)

    def has_room(self, prompt: Prompt, tokens: int, limits: Limits) -> bool:
        return (
            self.causal
            and self.end_row == prompt.first_row
            and len(self.spans) < MOST_PROMPTS
            and sum(self.row_counts) + prompt.rows <= limits.rows
            and sum(self.key_counts) + GAP_TOKENS + tokens <= limits.slab_tokens
        )

    def add(self, prompt: Prompt, begin: int, end: int) -> None:
        if self.spans:
            self.row_counts.append(0)
            self.key_counts.append(GAP_TOKENS)
        self.spans.append((prompt.request, begin, sum(self.key_counts), end - begin))
        self.row_counts.append(prompt.rows)
        self.key_counts.append(end - begin)


def cut_into_slabs(
    prompts: Iterable[Prompt], limits: Limits, window: int | None, square_mask: bool
) -> list[Slab]:
    """Each causal slab is followed by the earlier slabs of the same rows, if it has any."""
    slabs: list[Slab] = []
    for whole_prompt in prompts:
        for prompt in _cut_rows(whole_prompt, limits, window, square_mask):
            begin = prompt.first_seen(window)
            most_tokens = prompt.rows if square_mask else limits.slab_tokens
            causal_begin = max(begin, prompt.length - most_tokens)
            fits = causal_begin == begin
            if not (fits and slabs and slabs[-1].has_room(prompt, prompt.length - begin, limits)):
                slabs.append(Slab(prompt.first_row, causal=True))
            slabs[-1].add(prompt, causal_begin, prompt.length)
            for part in _even_parts(begin, causal_begin, limits.slab_tokens):
                slabs.append(Slab(prompt.first_row, causal=False))
                slabs[-1].add(prompt, *part)
    return slabs


def _cut_rows(
    prompt: Prompt, limits: Limits, window: int | None, square_mask: bool
) -> Iterator[Prompt]:
    tokens = prompt.length - prompt.first_seen(window)
    if tokens <= limits.slab_tokens and not square_mask:
        most_rows = limits.rows
    elif window is None:
        most_rows = limits.merged_rows
    else:  # Rows would see different parts of an earlier slab, so each part must fit one.
        most_rows = min(limits.rows, limits.slab_tokens - window + 1)
    past = prompt.length - prompt.rows
    for begin, end in _even_parts(0, prompt.rows, most_rows):
        yield Prompt(prompt.request, prompt.first_row + begin, end - begin, past + end)


def _even_parts(begin: int, end: int, largest: int) -> Iterable[tuple[int, int]]:
    count = -(-(end - begin) // largest)
    return pairwise([begin + (end - begin) * part // count for part in range(count)] + [end])
