"""The swaps on vLLM's layer classes, and their switches in its configuration."""

import json

import pytest
import swapped_layers
from swapped_layers import KEPT
from tiny_models import WIDTH

BF16_ROUNDING = 0.005


@pytest.fixture(scope="module")
def outcomes(in_vllm, qwen3):
    return in_vllm(swapped_layers.check_layers, qwen3)


@pytest.mark.parametrize("case", ["shared head", "soft cap"])
def test_trimming_drops_the_other_logits_and_leaves_the_target_alone(outcomes, case):
    assert outcomes[case] < 2 * BF16_ROUNDING


@pytest.mark.parametrize("case", ["ModelOpt NVFP4", "compressed-tensors NVFP4", "ModelOpt fp8"])
def test_quantised_rows_keep_their_format_and_match_a_float64_decode(outcomes, case):
    kind, shape, error = outcomes[case]
    assert kind == ("Nvfp4Weight" if "NVFP4" in case else "Fp8Weight")
    assert shape == (len(KEPT), WIDTH)
    assert error < BF16_ROUNDING


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("no head", "Identity: it has no lm_head"),
        ("direct reader", "DirectReader: the model reads its head's weight directly"),
        ("other quantization", "Model: its head is quantised by Int4Method"),
        ("own vocabulary", "Model: it already has a reduced vocabulary of its own, of 100 tokens"),
        ("own kernels", "Model: the drafter picks its tokens with kernels of its own"),
        ("head_dtype", "Model: head_dtype differs"),
    ],
)
def test_a_drafter_that_cannot_be_trimmed_is_refused_by_name(outcomes, case, reason):
    refusal = "UnsupportedError: Thrud cannot trim the vocabulary of the drafter"
    assert outcomes[case].startswith(f"{refusal} {reason}")


@pytest.mark.parametrize(
    ("case", "rows_left"),
    [("fp8", 0), ("fp8 tied", 320), ("fp8 trimmed", 0), ("fp8 poor but scaled down", 0)],
)
def test_an_fp8_head_frees_the_original_unless_it_is_tied(outcomes, case, rows_left):
    kl, error, rows = outcomes[case]
    assert 0 < kl < 0.01
    assert 0.01 < error < 0.035
    assert rows == rows_left


@pytest.mark.parametrize("case", ["fp8 poor", "fp8 poor and trimmed"])
def test_a_poor_fp8_head_gives_way_to_the_original(outcomes, case):
    verdict, error, _ = outcomes[case]
    assert verdict.startswith("Kept: in fp8 its KL from the original is")
    assert error == 0


@pytest.mark.parametrize("case", ["int8", "int8 trimmed", "int8 with a huge channel"])
def test_an_int8_head_is_closer_and_its_bias_cancels_a_constant_channel(outcomes, case):
    kl, error, rows = outcomes[case]
    assert 0 < kl < (0.03 if "huge" in case else outcomes["fp8"][0] / 3)
    assert error < 0.01
    assert rows == 0


def test_other_heads_are_not_converted(outcomes):
    assert outcomes["fp8 of a quantised head"] == "Kept: it is already quantised"
    assert outcomes["fp8 of a direct reader"] == "Kept: the model reads its head's weight directly"


@pytest.fixture(scope="module")
def configured(in_vllm, qwen3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabularies")
    ids = list(range(320))
    mjolnirs = {"format": "mjolnir.draft_vocab/1", "model": "other/model", "tokens": ids[::-1]}
    for name, text in {"list": ids, "mjolnir": mjolnirs}.items():
        (folder / name).write_text(json.dumps(text))
    (folder / "damaged").write_text("[1, 2,")

    def drafting(file, size="", method="draft_model"):
        variables = {"THRUD_DRAFT_VOCAB": str(folder / file), "THRUD_DRAFT_VOCAB_SIZE": size}
        model = {"model": qwen3} if method == "draft_model" else {}
        speculation = {"method": method, "num_speculative_tokens": 1} | model
        return variables, {"speculative_config": speculation}

    choices = {
        "unset": ({}, {}),
        "off": ({"THRUD_LINEAR": "0", "THRUD_LM_HEAD": ""}, {}),
        "variables": ({"THRUD_LINEAR": "Yes", "THRUD_LM_HEAD": " FP8"}, {}),
        "config": ({}, {"additional_config": {"thrud_linear": True}}),
        "overridden": ({"THRUD_LINEAR": "1"}, {"additional_config": {"thrud_linear": False}}),
        "list": drafting("list", "100"),
        "mjolnir": drafting("mjolnir", "100"),
        "damaged": drafting("damaged"),
        "bad size": drafting("list", "half"),
        "ngram": drafting("list", method="ngram"),
        "bad format": ({"THRUD_LM_HEAD": "int4"}, {}),
        "size alone": ({"THRUD_DRAFT_VOCAB_SIZE": "32K"}, {}),
    }
    return in_vllm(swapped_layers.configure_each, qwen3, choices)


def test_the_switches_are_in_the_compile_caches_key(configured):
    assert configured["off"][:2] == configured["unset"][:2]
    assert configured["unset"][0] == {}
    assert configured["variables"][0] == {"thrud_linear": "Yes", "thrud_lm_head": "FP8"}
    assert configured["overridden"][0] == {"thrud_linear": False}
    names = "unset", "variables", "config", "list", "mjolnir"
    assert len({configured[name][1] for name in names}) == len(names)


def test_another_models_name_only_warns(configured):
    assert any("was made for other/model" in warning for warning in configured["mjolnir"][2])
    assert not any("was made for" in warning for warning in configured["list"][2])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("damaged", "damaged: it is cut short, or not JSON"),
        ("bad size", "THRUD_DRAFT_VOCAB_SIZE is 'half'"),
        ("ngram", "the drafter ngram"),
        ("bad format", "THRUD_LM_HEAD is 'int4', but must be fp8, int8 or 0"),
        ("size alone", "THRUD_DRAFT_VOCAB names no file"),
    ],
)
def test_mistakes_are_named_before_anything_loads(configured, case, message):
    assert message in configured[case]
