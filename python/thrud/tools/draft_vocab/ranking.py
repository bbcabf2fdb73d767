"""Ranks tokens by frequency, and measures a ranking on replies that it was not made from."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

SIZES = (1024, 2048, 4096, 8192, 16384, 32768, 49152, 65536)


def rank(counts: Counter[int], special: Collection[int], vocab_size: int) -> list[int]:
    """Special tokens, the used ones by falling count, then the rest by id.

    A BPE tokenizer numbers its tokens roughly by falling frequency, so the last rule is a prior.
    """
    used = sorted(counts, key=lambda token: (-counts[token], token))
    order = dict.fromkeys(itertools.chain(sorted(special), used, range(vocab_size)))
    return [token for token in order if 0 <= token < vocab_size]


def held_out_coverage(
    counts_by_prompt: Sequence[Counter[int]], special: Collection[int], vocab_size: int
) -> dict[int, float]:
    """For each size, the share of one half's tokens in a ranking of the other half, both ways."""
    halves: list[Counter[int]] = [Counter(), Counter()]
    for index, counts in enumerate(counts_by_prompt):
        halves[index % 2].update(counts)
    sizes = [size for size in SIZES if size < vocab_size] + [vocab_size]
    covered = dict.fromkeys(sizes, 0)
    for seen, unseen in itertools.permutations(halves):
        ranking = rank(seen, special, vocab_size)
        for size in sizes:
            covered[size] += sum(unseen[token] for token in ranking[:size])
    total = sum(half.total() for half in halves)
    return {size: count / total for size, count in covered.items()}
