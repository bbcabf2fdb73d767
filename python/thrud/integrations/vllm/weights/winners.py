"""Decides from measured times which row counts go to Thrud. Imports neither torch nor vLLM."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence

# vLLM's default sizes of CUDA graphs. Each stands for the row counts above the one before it.
ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64)

# vLLM often quantises x inside the kernel before, which timing a layer alone cannot credit.
_MARGIN = 1.02
# Each further range compiles the model once more, so it must add this much to the saving.
_WORTH_A_RANGE = 1.1
_MOST_RANGES = 2

Times = list[tuple[float, float]]  # Microseconds in Thrud and in vLLM, for each of ROW_COUNTS.


def winning_counts(times: Times) -> list[int]:
    pairs = zip(ROW_COUNTS, times, strict=True)
    return [count for count, (ours, theirs) in pairs if ours * _MARGIN < theirs]


def wins_throughout(winning: Sequence[int], first: int, last: int) -> bool:
    """Whether Thrud wins at every number of rows from `first` to `last`."""
    if first < 1 or last > ROW_COUNTS[-1]:
        return False
    begin, end = bisect.bisect_left(ROW_COUNTS, first), bisect.bisect_left(ROW_COUNTS, last) + 1
    return all(count in winning for count in ROW_COUNTS[begin:end])


def slowest_of(ranks: Iterable[Mapping[str, Times | None]]) -> dict[str, Times | None]:
    """A step waits for its slowest rank. None, for a kind that a rank could not time, prevails."""
    merged: dict[str, Times | None] = {}
    for kind, times in itertools.chain.from_iterable(rank.items() for rank in ranks):
        other = merged.get(kind, times)
        if times is None or other is None:
            merged[kind] = None
        else:
            merged[kind] = [
                (max(a[0], b[0]), max(a[1], b[1])) for a, b in zip(times, other, strict=True)
            ]
    return merged


def range_ends(layers: Sequence[tuple[int, Times]]) -> tuple[int, ...]:
    """Where to cut the token counts into ranges that are compiled apart.

    `layers` has the number and times of each kind. A kind goes to Thrud in a range only if it wins
    throughout, so these are the cuts that keep the most of the time that can be saved.
    """
    kinds = [(number, times, winning_counts(times)) for number, times in layers]

    def saving(ends: tuple[int, ...]) -> float:
        return sum(
            number * (theirs - ours)
            for before, end in itertools.pairwise((0, *ends))
            for number, times, winning in kinds
            if wins_throughout(winning, before + 1, end)
            for count, (ours, theirs) in zip(ROW_COUNTS, times, strict=True)
            if before < count <= end
        )

    best: tuple[int, ...] = ()
    for ranges in range(1, _MOST_RANGES + 1):
        ends = max(itertools.combinations(ROW_COUNTS, ranges), key=saving)
        if saving(ends) > _WORTH_A_RANGE * saving(best):
            best = ends
    return best
