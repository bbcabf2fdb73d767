"""The swaps in real engines. `pytest -s` prints the acceptance rates."""

import json
import random
import re

import pytest
import swapped_engines
import tiny_models
import torch
import transformers
import yaml
from engines import FP6, ON_GPU, SMALL_ENGINE
from swapped_engines import assert_trimmed_copy
from tiny_models import VOCABULARY, worst_gap

import thrud

RANKING = random.Random(0).sample(range(VOCABULARY), VOCABULARY)
KEPT = sorted(RANKING[:240])
# Many short replies: a random model's long ones repeat a few tokens, whatever their coverage.
REPLIES = 256 if ON_GPU else 32
PROMPTS = [random.Random(seed).choices(range(3, 300), k=6) for seed in range(REPLIES)]
# vLLM's fusion passes need its compiled operators.
NO_FUSIONS = {"pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False}}


def vocabulary(folder, ranking):
    (folder / "vocab.json").write_text(json.dumps(ranking))
    return str(folder / "vocab.json")


@pytest.fixture(scope="module")
def self_drafting(in_vllm, qwen3, tmp_path_factory):
    file = vocabulary(tmp_path_factory.mktemp("vocabulary"), RANKING)
    env = {"THRUD_DRAFT_VOCAB": file, "THRUD_DRAFT_VOCAB_SIZE": str(len(KEPT))}
    options = {"tokens": 9, "temperatures": (0, 1)}
    return in_vllm(swapped_engines.acceptance, qwen3, PROMPTS, env=env, **options)


@pytest.mark.parametrize("temperature", [0, 1], ids=["greedy", "probabilistic"])
def test_acceptance_follows_coverage(self_drafting, temperature):
    (replies, trimmed), (_, untrimmed), (_, shuffled) = (
        self_drafting[name, temperature] for name in ("trimmed", "untrimmed", "shuffled")
    )
    drafted = torch.tensor(replies)[:, 1:]  # The first token comes with the prompt.
    coverage = torch.isin(drafted, torch.tensor(KEPT)).float().mean().item()
    print(f"{untrimmed=:.3f} {shuffled=:.3f} {trimmed=:.3f} {coverage=:.3f}")
    assert untrimmed > 0.9
    assert abs(shuffled - untrimmed) < 0.04
    assert 0.6 < coverage < 0.9
    assert abs(trimmed - coverage * untrimmed) < 0.05


def test_acceptance_in_long_replies_is_the_coverage_of_the_drafted_positions(self_drafting):
    """A rejection puts the next draft on the next token, so runs of dropped ones count twice."""
    replies, accepted = self_drafting["long", 0]
    kept = []
    for reply in replies:
        position = 1
        while position < len(reply):
            kept.append(reply[position] in KEPT)
            position += 2 if kept[-1] else 1
    coverage = torch.isin(torch.tensor(replies)[:, 1:], torch.tensor(KEPT)).float().mean().item()
    drafted_coverage = sum(kept) / len(kept)
    print(f"{accepted=:.3f} {coverage=:.3f} {drafted_coverage=:.3f}")
    assert abs(accepted - drafted_coverage) < 0.02


@torch.no_grad()
def test_the_target_still_samples_dropped_tokens_at_its_own_rate(self_drafting, qwen3):
    replies = torch.tensor(self_drafting["trimmed", 1][0])
    reference = transformers.AutoModelForCausalLM.from_pretrained(qwen3, dtype=torch.float32)
    logits = reference(torch.cat([torch.tensor(PROMPTS), replies], dim=1)).logits
    chance = logits[:, len(PROMPTS[0]) - 1 : -1].softmax(dim=-1)[..., KEPT].sum(dim=-1)
    surplus = torch.isin(replies, torch.tensor(KEPT)).sum() - chance.sum()
    assert surplus.abs() < 3.5 * (chance * (1 - chance)).sum().sqrt()


def test_every_swap_with_a_shared_head(in_vllm, qwen3, tmp_path):
    """On a GPU with vLLM's own backend, compilation and graphs."""
    speculation = {"method": "eagle", "model": tiny_models.eagle_drafter(tmp_path / "eagle")}
    options = {
        "speculative_config": speculation | {"num_speculative_tokens": 2},
        "additional_config": {
            "thrud_linear": "always",
            "thrud_lm_head": "int8",
            "thrud_draft_vocab": vocabulary(tmp_path, KEPT),
            "thrud_draft_vocab_size": 0,
        },
    }
    if ON_GPU:
        options |= {"attention_backend": "TRITON_ATTN"}
        options |= {"compilation_config": {"custom_ops": ["none"]}}
    else:
        options |= FP6
    run, ((target, draft),), refusal = in_vllm(swapped_engines.generate, qwen3, **options)
    assert run.drafted
    assert worst_gap(qwen3, run.replies) < 0.1
    assert target[:3] == ("Int8Weight", VOCABULARY, 0)
    assert draft[:3] == ("Int8Weight", len(KEPT), 0)
    assert_trimmed_copy(target[3], draft[3], KEPT)
    assert "cannot follow reload_weights" in refusal
    assert len(re.findall(r"lm_head +int8; KL (?:0.000\d+|\S+e-\d+) .* is freed", in_vllm.log)) == 1
    assert re.search(r"linear +13 of 13 layers swapped", in_vllm.log)
    assert f"draft vocab {len(KEPT)} of 320 tokens" in in_vllm.log


def test_a_poor_head_is_kept_under_compilation_beside_dspark(in_vllm, tmp_path):
    def add_huge_channel(weights):
        weights["lm_head.weight"][:, 0] = 4 + torch.rand(VOCABULARY)
        weights["lm_head.weight"][:, 1] = 1
        weights["model.norm.weight"][:2] = torch.tensor([0, 60])

    config = transformers.Qwen3Config(**tiny_models.SHAPE)
    model = tiny_models.save(tmp_path / "model", config, edit=add_huge_channel)
    speculation = {
        "method": "dspark",
        "model": tiny_models.dspark_drafter(tmp_path / "d", layers=1),
    }
    env = {"THRUD_LINEAR": "1", "THRUD_LM_HEAD": "fp8", "VLLM_CACHE_ROOT": str(tmp_path)}
    env |= {"XDG_CACHE_HOME": str(tmp_path)}
    env |= {"THRUD_DRAFT_VOCAB": vocabulary(tmp_path, KEPT), "THRUD_DRAFT_VOCAB_SIZE": "0"}
    run, ((target, draft),), _ = in_vllm(
        swapped_engines.generate,
        model,
        env=env,
        speculative_config=speculation | {"num_speculative_tokens": 7},
        attention_backend="THRUD",
        enforce_eager=False,
        compilation_config={"mode": 3, "backend": "eager", "custom_ops": ["none"]} | NO_FUSIONS,
    )
    assert run.drafted
    assert worst_gap(model, run.replies) < 0.3  # Logits this large round coarsely in bf16.
    assert "Thrud keeps the original lm_head: in fp8 its KL" in in_vllm.log
    assert list(tmp_path.glob("torch_compile_cache/*"))
    assert target[:3] == ("Parameter", VOCABULARY, VOCABULARY)
    assert draft[1] == len(KEPT)


def test_an_mtp_head_with_vllms_own_attention(in_vllm, tmp_path):
    model = tiny_models.hybrid_with_vision(tmp_path, mute_linear_attention=True)
    env = {"THRUD_LM_HEAD": "fp8", "THRUD_DRAFT_VOCAB": vocabulary(tmp_path, RANKING)}
    (target, draft), lines = in_vllm(
        swapped_engines.load_only,
        model,
        env=env,
        speculative_config={"method": "mtp", "num_speculative_tokens": 3},
        language_model_only=True,
    )
    assert target[:3] == draft[:3] == ("Fp8Weight", VOCABULARY, 0)
    assert_trimmed_copy(target[3], draft[3], sorted(RANKING))
    assert "THRUD_DRAFT_VOCAB_SIZE is unset: 32,768 at most" in lines["draft vocab"]


def test_a_vocabulary_for_a_config_folder_that_already_asks_for_one(in_vllm, qwen3, tmp_path):
    config, out, prompts = (tmp_path / name for name in ("a/b/c/SETUP", "vocab.json", "prompts"))
    options = SMALL_ENGINE | {
        "model": qwen3,
        "attention_backend": "MJOLNIR",
        "chat_template": "{{ messages[0].content }} t9",
        "speculative_config": {"method": "draft_model", "model": qwen3},
    }
    config.mkdir(parents=True)
    (config / "config.yaml").write_text(yaml.safe_dump(options))
    (config / ".env").write_text("MJOLNIR_DRAFT_VOCAB_SIZE=100\nMJOLNIR_ATTN_BANNER=0\n")
    prompts.write_text("t5 t6\nt40 t41\n")
    env = {"VLLM_LOGGING_LEVEL": "INFO"}
    report = in_vllm(swapped_engines.build_vocabulary, config, out, prompts, env=env)
    assert "Loading weights took" in in_vllm.log
    assert f"Thrud {thrud.__version__}" not in in_vllm.log, "the .env hides the banner"
    assert (report.model, report.generated_tokens) == (qwen3, 16)
    reference = transformers.AutoModelForCausalLM.from_pretrained(qwen3, dtype=torch.float32)
    firsts = reference(torch.tensor([[5, 6, 9], [40, 41, 9]])).logits[:, -1].argmax(dim=-1)
    ranking = json.loads(out.read_text())["tokens"]
    assert set(firsts.tolist()) <= set(
        ranking[4 : 4 + report.distinct_tokens]
    )  # After the special.
