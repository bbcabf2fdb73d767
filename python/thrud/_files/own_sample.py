"""A calibration sample cut from a user's own text."""

import random
from collections.abc import Sequence

from thrud._files.calibration_sample import SNIPPETS, Snippet, spread_starts

RUN_TOKENS = 32
MOST_RUNS = 128
FEWEST_DISTINCT_TOKENS = 32


def cut(token_ids: Sequence[int], *, prefix: Sequence[int], source: str) -> list[list[int]]:
    """Equal runs from all over the text. Each begins with `prefix`, as the model's prompts do."""
    if (distinct := len(set(token_ids))) < FEWEST_DISTINCT_TOKENS:
        raise ValueError(
            f"{source} has {distinct} distinct tokens, and a calibration needs "
            f"{FEWEST_DISTINCT_TOKENS}; give more text, or none for the built-in sample"
        )
    length = RUN_TOKENS - len(prefix)
    count = max(SNIPPETS, min(MOST_RUNS, len(token_ids) // length))
    firsts = (index * (len(token_ids) - length) // (count - 1) for index in range(count))
    return [[*prefix, *token_ids[first : first + length]] for first in firsts]


def spread(runs: Sequence[Sequence[int]], max_positions: int) -> list[Snippet]:
    """Places the runs as `calibration_sample` does its own."""
    length = min(len(runs[0]), max_positions)
    starts = spread_starts(random.Random(0), len(runs), max_positions - length)
    return [Snippet(list(run[:length]), start) for run, start in zip(runs, starts, strict=True)]
