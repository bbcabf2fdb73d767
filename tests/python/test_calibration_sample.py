"""The sample that integrations calibrate on."""

import itertools

import pytest

from thrud._files.calibration_sample import calibration_sample


@pytest.mark.parametrize("positions", [2, 16, 1024, 131072])
@pytest.mark.parametrize("encode", [None, str.encode], ids=["random", "text"])
def test_snippets_are_repeatable_and_within_the_model(positions, encode):
    snippets = calibration_sample(vocab_size=120, max_positions=positions, encode=encode)
    assert snippets == calibration_sample(vocab_size=120, max_positions=positions, encode=encode)
    assert len(snippets) >= 32
    assert len({len(snippet.token_ids) for snippet in snippets}) == 1
    for token_ids, start in snippets:
        assert 0 <= start <= positions - len(token_ids)
        assert all(0 <= token < 120 for token in token_ids)


def test_starts_are_spread_unevenly_from_position_zero():
    starts = sorted(
        snippet.start for snippet in calibration_sample(vocab_size=9, max_positions=131072)
    )
    assert starts[0] == 0
    assert {start * 4 // 131072 for start in starts} == {0, 1, 2, 3}
    assert len({second - first for first, second in itertools.pairwise(starts)}) > 16


def test_text_is_used_unless_the_tokenizer_knows_none_of_it():
    limits = {"vocab_size": 256, "max_positions": 1024}
    first = calibration_sample(**limits, encode=str.encode)[0]
    assert bytes(first.token_ids).startswith(b"The ferry")
    unknown = calibration_sample(**limits, encode=lambda text: [1] * len(text))
    assert unknown == calibration_sample(**limits)
