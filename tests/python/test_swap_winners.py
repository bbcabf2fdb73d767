"""From the times of vLLM's start-up to the row counts that go to Thrud."""

from hypothesis import given
from hypothesis import strategies as st
from mutations import assert_survives_damage

from thrud._files import swap_times
from thrud.integrations.vllm.weights.winners import (
    ROW_COUNTS,
    range_ends,
    slowest_of,
    winning_counts,
    wins_throughout,
)

MICROSECONDS = st.floats(1, 100)
TIMES = st.lists(st.tuples(MICROSECONDS, MICROSECONDS), min_size=11, max_size=11)


def winning_to(most, saving=5):
    return [(10 - saving if count <= most else 11, 10) for count in ROW_COUNTS]


@given(TIMES, st.integers(0, 70), st.integers(0, 70))
def test_thrud_gets_no_range_in_which_it_was_ever_slower(times, first, length):
    def faster(rows):
        later = [pair for count, pair in zip(ROW_COUNTS, times, strict=True) if count >= rows]
        return rows > 0 and bool(later) and later[0][0] * 1.02 < later[0][1]

    expected = all(map(faster, range(first, first + length + 1)))
    assert wins_throughout(winning_counts(times), first, first + length) == expected


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.none() | TIMES), max_size=4))
def test_ranks_agree_in_any_order(ranks):
    merged = slowest_of(ranks)
    assert merged == slowest_of(ranks[::-1])
    for kind, times in merged.items():
        each = [rank[kind] for rank in ranks if kind in rank]
        assert times is None if None in each else times[3][0] == max(x[3][0] for x in each)


def test_a_range_is_compiled_only_where_it_pays():
    assert range_ends([]) == range_ends([(9, winning_to(0))]) == ()
    assert range_ends([(9, winning_to(16))]) == (16,)
    assert range_ends([(9, winning_to(16)), (9, winning_to(64))]) == (16, 64)
    assert range_ends([(9, winning_to(16, saving=0.5)), (9, winning_to(64))]) == (64,)


def test_remembered_times_come_back_and_damage_is_named(tmp_path):
    path, times = tmp_path / "new" / "times.json", {"8x8 fp8": winning_to(4)}
    swap_times.write(path, times)
    assert swap_times.read(path, len(ROW_COUNTS)) == times
    assert_survives_damage(lambda path: swap_times.read(path, len(ROW_COUNTS)), path)
