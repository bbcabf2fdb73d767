"""Children that run real engines with the swaps on."""

import contextlib
import functools
import random
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import engines
import torch


def first_draft_counts(llm):
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    accepted = metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values[0]
    return torch.tensor([accepted, metrics["vllm:spec_decode_num_drafts"].value])


def drafted_replies(llm, prompts, tokens, temperature):
    """Returns the replies, and the share of first drafts that were accepted."""
    from vllm import SamplingParams

    options = {"temperature": temperature, "max_tokens": tokens, "ignore_eos": True}
    samplings = [SamplingParams(seed=seed, **options) for seed in range(len(prompts))]
    before = first_draft_counts(llm)
    done = llm.generate([{"prompt_token_ids": p} for p in prompts], samplings, use_tqdm=False)
    accepted, drafts = (first_draft_counts(llm) - before).tolist()
    return [list(x.outputs[0].token_ids) for x in done], accepted / drafts


def acceptance(model, prompts, *, tokens, temperatures):
    """A model drafts for itself: with THRUD_DRAFT_VOCAB, a shuffled whole one, and its own head."""
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils as kernels

    from thrud.integrations.vllm.weights import drafter
    from thrud.integrations.vllm.weights.options import DraftVocab

    if not engines.ON_GPU:  # Triton's interpreter has no libdevice.
        kernels.tldevice = SimpleNamespace(log1p=lambda x: kernels.tl.log(1 + x))
    trim, stock_heads = drafter.trim, {}

    def remember_and_trim(draft_model, *args):
        stock_heads[draft_model] = draft_model.lm_head
        trim(draft_model, *args)

    speculation = {"method": "draft_model", "model": model, "num_speculative_tokens": 1}
    options = {
        "speculative_config": speculation | {"draft_sample_method": "probabilistic"},
        "attention_backend": "THRUD",
        "enable_prefix_caching": False,
        "enforce_eager": True,  # A graph would keep the first head.
        "compilation_config": {"custom_ops": ["none"]},
        "max_model_len": 256,
    }
    with (
        mock.patch.object(drafter, "trim", remember_and_trim),
        engines.running(model, **options) as llm,
    ):
        ((draft_model, stock_head),) = stock_heads.items()
        size = stock_head.org_vocab_size
        runs = {("trimmed", t): drafted_replies(llm, prompts, tokens, t) for t in temperatures}
        few = prompts[:8]
        runs["long", 0] = drafted_replies(llm, few, 64, 0)
        draft_model.lm_head = stock_head
        # Nearly every draft is accepted from here on, so the rates need few prompts.
        runs |= {("untrimmed", t): drafted_replies(llm, few, tokens, t) for t in temperatures}
        shuffled = random.Random(0).sample(range(size), size)
        trim(draft_model, DraftVocab(Path(), shuffled, size, default_size=False))
        runs |= {("shuffled", t): drafted_replies(llm, few, tokens, t) for t in temperatures}
        return runs


def look_at_heads(worker):
    """The formats of one rank's heads, and their logits for the same hidden states."""
    from thrud.integrations.vllm.weights.head import heads

    generator = torch.Generator().manual_seed(0)
    found = []
    for model in (worker.get_model(), worker.get_draft_model()):
        (head,) = set(heads(model).values())
        hidden = torch.randn(3, head.embedding_dim, generator=generator.manual_seed(0))
        with torch.inference_mode():
            logits = model.compute_logits(hidden.to(worker.device, torch.bfloat16))
        weight = getattr(head.quant_method, "weight", head.weight)
        found.append((type(weight).__name__, weight.shape[0], len(head.weight), logits.tolist()))
    return found


def assert_trimmed_copy(target_logits, draft_logits, kept):
    target, draft = torch.tensor(target_logits), torch.tensor(draft_logits)
    assert target.isfinite().all()
    assert (~draft.isneginf()).nonzero()[:, 1].tolist() == kept * len(draft)
    # In int8 each head has a bias for its own hidden states.
    torch.testing.assert_close(draft[:, kept], target[:, kept], rtol=0.01, atol=0.03)


def generate(model, *, save_to=None, **options):
    from thrud.integrations.vllm import save_calibration

    with engines.running(model, **options) as llm:
        run = engines.exercise(llm, [engines.prompt_rounds()[0][1:]])
        if save_to:
            save_calibration(llm, save_to)
        ranks = llm.collective_rpc(look_at_heads)
        refusal = None
        try:
            llm.collective_rpc("reload_weights")
        except Exception as error:
            refusal = str(error)
        return run, ranks, refusal


def few_and_many(llm):
    """Replies whose every step has few rows, and one to a long prompt."""
    prompts = [random.Random(seed).choices(range(3, 300), k=5) for seed in range(8)]
    return engines.ask(llm, prompts), engines.ask(llm, [list(range(3, 103))])


@contextlib.contextmanager
def running_qwen3(model, **options):
    from vllm.model_executor.models import ModelRegistry, qwen3

    # Given the class, vLLM starts no process to inspect it.
    ModelRegistry.register_model("Qwen3ForCausalLM", qwen3.Qwen3ForCausalLM)
    options |= {"attention_backend": "THRUD", "enable_prefix_caching": False}
    with engines.running(model, **options) as llm:
        yield llm


def generate_quantized(model, **options):
    with running_qwen3(model, **options) as llm:
        return few_and_many(llm), llm.collective_rpc(linear_line)


def before_and_after_swapping(model, **options):
    """One eager engine serves as both, since starting it takes most of the time."""
    from thrud.integrations.vllm.weights import linears

    def swap(worker):
        return linears.swap([worker.get_model()], worker.vllm_config, worker.device, timed=False)

    with running_qwen3(model, enforce_eager=True, **options) as llm:
        stock, lines = few_and_many(llm), llm.collective_rpc(swap)
        return stock, few_and_many(llm), lines[0]


def swap_each(checkpoints):
    """In one process, since every engine needs the same imports and Triton kernels."""
    from swapped_layers import outcome

    return {
        name: outcome(functools.partial(before_and_after_swapping, model, **options))
        for name, (model, options) in checkpoints.items()
    }


def generate_after_reloading(model, other, **options):
    with running_qwen3(model, **options) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        return few_and_many(llm)[0]


def linear_line(worker):
    return getattr(worker, "thrud_swaps", {}).get("linear")


def load_only(model, **options):
    """Stops once the models are loaded, since no stock backend may be able to run here."""
    from vllm.v1.executor.abstract import Executor

    ranks = []

    def stop(executor):
        ranks.extend(executor.collective_rpc(lambda x: (look_at_heads(x), x.thrud_swaps)))
        raise InterruptedError

    with (
        mock.patch.object(Executor, "determine_available_memory", stop),
        contextlib.suppress(InterruptedError),
    ):
        engines.start(model, **options)
    return ranks[0]


def build_vocabulary(config, out, prompts):
    from thrud.tools.draft_vocab import Sampling, build

    return build(config=config, out=out, prompts=prompts, sampling=Sampling(1, 8, temperature=0))
