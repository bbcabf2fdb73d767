"""The draft vocabulary's file, and how its tokens are ranked."""

import json
import re
import warnings
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thrud._files import draft_vocab_file
from thrud._files.draft_vocab_file import DraftVocabFile
from thrud.tools.draft_vocab.ranking import held_out_coverage, rank

TOKENS = [7, 2, 9, 0]
OURS = {"format": "thrud.draft_vocab", "version": 1, "model": "a/modèle", "tokens": TOKENS}
MJOLNIRS = {
    "format": "mjolnir.draft_vocab/1",
    "model": "a/modèle",
    "coverage": {"4096": 0.9},
    "coverage_kind": "held-out",
    "tokens": TOKENS,
}


def saved(folder, content):
    path = folder / "draft vocab.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


@pytest.mark.parametrize("document", [OURS, MJOLNIRS, TOKENS], ids=["thrud", "mjolnir", "list"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_kind_of_file_is_read_as_editors_save_it(tmp_path, document, encoding):
    text = json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    file = DraftVocabFile(saved(tmp_path, text.encode(encoding)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        file.expect_model("a/path", "a/modèle")
        assert file.keep(3, vocab_size=10) == TOKENS[:3]
        assert file.keep(0, vocab_size=10) == TOKENS


def test_what_is_written_is_version_1():
    content = draft_vocab_file.encode(TOKENS, model="a/modèle", notes={"replies": 3})
    assert json.loads(content) == OURS | {"replies": 3}


def test_another_model_only_warns(tmp_path):
    with pytest.warns(UserWarning, match="was made for a/modèle, not b"):
        DraftVocabFile(saved(tmp_path, OURS)).expect_model("b")


def test_duplicates_and_strays_are_dropped_and_a_short_list_is_filled(tmp_path):
    file = DraftVocabFile(saved(tmp_path, [7, 7, 99, 1, -3]))
    with pytest.warns(UserWarning, match="2 ids lie outside|lowest others fill it to 5") as caught:
        assert file.keep(5, vocab_size=10) == [7, 1, 0, 2, 3]
    assert len(caught) == 2
    with pytest.raises(ValueError, match="none of its ids is below 1"):
        file.keep(5, vocab_size=1)


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.integers(-5, 40)), st.integers(1, 60))
def test_exactly_the_size_is_kept(tmp_path_factory, ids, size):
    file = DraftVocabFile(saved(tmp_path_factory.getbasetemp(), [3, *ids]))
    kept = file.keep(size, vocab_size=30)
    assert kept[0] == 3
    assert len(set(kept)) == len(kept) == min(size, 30)
    assert set(kept) <= set(range(30))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (json.dumps(OURS).encode()[:-5], "it is cut short, or not JSON"),
        (b"", "it is cut short, or not JSON"),
        (b"\x80\x04\x95", "it is cut short, or not JSON"),
        (b"[" * 100_000, "it is cut short, or not JSON"),
        (OURS | {"version": 2}, "it has version 2, and this release reads version 1"),
        (MJOLNIRS | {"format": "mjolnir.draft_vocab/2"}, "it is mjolnir.draft_vocab/2"),
        ({"format": "mjolnir.kv_scales/2"}, "it is neither a draft vocabulary nor a list"),
        (5, "it is neither a draft vocabulary nor a list"),
        (OURS | {"tokens": None}, "Expected `array`, got `null` - at `$.tokens`"),
        ([], "it has no tokens"),
        ([1, "the"], "Expected `int`, got `str` - at `$[1]`"),
        ([1, 2.5], "Expected `int`, got `float`"),
        ([True], "Expected `int`, got `bool`"),
        ([1, 2**61], f"{2**61} is too large"),
    ],
    ids=range(14),
)
def test_a_damaged_file_is_refused_by_name(tmp_path, content, reason):
    path = saved(tmp_path, content)
    with pytest.raises(ValueError, match=f"^{re.escape(f'{path}: {reason}')}.*thrud draft-vocab"):
        DraftVocabFile(path)


def test_a_missing_or_huge_file_is_refused(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(ValueError, match="there is no such file"):
        DraftVocabFile(path)
    with path.open("wb") as file:
        file.truncate(draft_vocab_file.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 64 MiB"):
        DraftVocabFile(path)


def test_special_tokens_come_first_then_the_frequent_then_the_rest():
    counts = Counter({5: 9, 3: 2, 1: 2, 6: 1, 40: 50})
    assert rank(counts, {7, 6}, 8) == [6, 7, 5, 1, 3, 0, 2, 4]


def test_coverage_counts_only_replies_that_the_ranking_never_saw():
    first, second = Counter({3000: 6, 1500: 1, 5: 1}), Counter({3000: 1, 2900: 1})
    # Only 3000 and the low id are among the first 1,024 of the other half's ranking.
    assert held_out_coverage([first, second], (), 3001) == {1024: 0.8, 2048: 0.9, 3001: 1}
