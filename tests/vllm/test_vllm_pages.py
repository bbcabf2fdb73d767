"""Capacity and prefix hits at real models' sizes, from vLLM's own planner."""

import planner
import pytest
from planner import Case

from thrud.tools.plan import plan

FP6 = "fp6_e2m3"
LEAST_GAINS = {FP6: 1.22, "thrud_k6v4": 1.4, "thrud_int4": 1.6}
DRAFTERS = [None, *(name for name in planner.DRAFTERS if name != "eagle d96")]
SET_UPS = [
    *(("hybrid", drafter) for drafter in DRAFTERS),
    *(("dense", drafter) for drafter in DRAFTERS if drafter != "mtp"),
    *(("windowed", drafter) for drafter in (None, "eagle", "dspark")),
    *((model, drafter) for model in ("Gemma 4", "MiMo") for drafter in (None, "eagle")),
    ("Gemma 4, sharing", None),
    ("d96", None),
]
PACKED = [Case(*set_up, dtype) for set_up in SET_UPS for dtype in LEAST_GAINS]
STILL_GAINING = {
    Case("hybrid", "dspark", FP6, block_size=16): 1.22,
    Case("hybrid", "dspark, windowed", FP6, skip="sliding_window"): 1.15,
    Case("hybrid", "eagle d96", FP6, "fp8"): 1.22,
    Case("hybrid", "eagle d96", FP6): 1.22,
    Case("hybrid", "dspark", "thrud_int4", FP6): 1.22,
    Case("dense", "dspark", FP6, "fp8"): 1.25,
}
AS_FP8 = {
    Case("hybrid", "mtp", FP6, "fp8"): 'Drop "kv_cache_dtype"',
    Case("hybrid", "dspark", FP6, "fp8"): 'Drop "kv_cache_dtype"',
    Case("hybrid", "dspark", "fp8", FP6): 'Drop "kv_cache_dtype"',
    Case("windowed", "dspark", FP6, "fp8"): 'Drop "kv_cache_dtype"',
    Case("hybrid", None, FP6, skip="11"): "Drop --kv-cache-dtype-skip-layers",
    Case("hybrid", None, FP6, context=1024): "mostly recurrent state",
}
SKIPPED_WINDOWS = Case("windowed", None, FP6, skip="sliding_window")
SKIPPED_AMONG_WINDOWS = Case("windowed", None, FP6, skip="11")
UNLIKE_BLOCKS = Case("hybrid", "dspark", FP6, context=1024, exact_pages=True)
FILLED_OUT = Case("d144", None, FP6)
REFUSED = Case("hybrid", "dspark", FP6, "auto")
TIMED = Case("hybrid", None, FP6, context=33 * 1024)
FORMATS = {"auto": "bf16", "fp8": "fp8", FP6: "fp6", "thrud_k6v4": "k6v4", "thrud_int4": "int4"}
PLANNED = [(model, context) for model in planner.MODELS for context in (5000, planner.CONTEXT)]


def in_fp8(case):
    return case._replace(dtype="fp8", drafter_dtype=None)


@pytest.fixture(scope="module")
def answers(in_vllm, tmp_path_factory):
    cases = [*PACKED, *STILL_GAINING, *AS_FP8, SKIPPED_WINDOWS, UNLIKE_BLOCKS, FILLED_OUT, TIMED]
    others = [*map(in_fp8, cases), SKIPPED_AMONG_WINDOWS, REFUSED]
    others += [Case(model, None, x, context=context) for model, context in PLANNED for x in FORMATS]
    folder = tmp_path_factory.mktemp("configs")
    return in_vllm(planner.ask, folder, [*dict.fromkeys(cases + others)], banners=cases)


def gain(answers, case):
    return answers[case].tokens / answers[in_fp8(case)].tokens


@pytest.mark.parametrize("case", [*PACKED, *STILL_GAINING], ids=str)
def test_a_packed_cache_holds_more_than_fp8_and_keeps_its_prefix_cache(answers, case):
    assert gain(answers, case) > (STILL_GAINING.get(case) or LEAST_GAINS[case.dtype])
    assert answers[case].hit_tokens <= 2 * answers[in_fp8(case)].hit_tokens
    assert answers[case].banner_gain == pytest.approx(gain(answers, case), abs=0.005)
    assert not answers[case].warnings


@pytest.mark.parametrize("case", AS_FP8, ids=str)
def test_where_it_cannot_gain_it_matches_fp8_and_says_why(answers, case):
    assert gain(answers, case) == pytest.approx(1, abs=0.001)
    assert answers[case].hit_tokens <= 2 * answers[in_fp8(case)].hit_tokens
    assert AS_FP8[case] in answers[case].warnings


def test_unquantised_layers_that_cost_the_gain_are_named(answers):
    assert f"holds {gain(answers, SKIPPED_WINDOWS):.2f} times" in answers[SKIPPED_WINDOWS].warnings
    assert "Drop --kv-cache-dtype-skip-layers" in answers[SKIPPED_WINDOWS].warnings
    assert answers[SKIPPED_AMONG_WINDOWS].tokens > planner.CONTEXT


def test_a_head_size_that_costs_the_gain_is_named(answers):
    assert gain(answers, FILLED_OUT) < 1
    assert "fp6 stores head size 144 at a greater width" in answers[FILLED_OUT].warnings


def test_prefix_hits_that_land_far_apart_are_named(answers):
    hit_tokens = answers[UNLIKE_BLOCKS].hit_tokens
    assert f"only every {hit_tokens:,} tokens" in answers[UNLIKE_BLOCKS].warnings


def test_a_16_bit_drafter_beside_a_packed_hybrid_is_refused_with_the_remedy(answers):
    assert 'Drop "kv_cache_dtype" from --speculative-config' in answers[REFUSED]


def test_the_banner_gives_the_gain_that_an_engine_counted(answers):
    assert answers[TIMED].banner_gain == pytest.approx(
        1_044_848 / 842_619, abs=0.005
    )  # On an H100.


@pytest.mark.parametrize(("model", "context"), PLANNED)
def test_thrud_plan_counts_tokens_as_vllm_does(answers, tmp_path, model, context):
    folder = planner.save(tmp_path, planner.MODELS[model])
    report = plan(folder, gpu="H100", cache_memory=planner.MEMORY, context=context)
    for dtype, format in FORMATS.items():
        counted = answers[Case(model, None, dtype, context=context)].tokens
        assert report.tokens[format] == pytest.approx(counted, abs=1)
