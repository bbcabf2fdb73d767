"""What the tests ask of vLLM. These functions run in a child process: see `in_vllm` in conftest."""

import asyncio
import contextlib
import random
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

ON_GPU = torch.cuda.device_count() > 0  # Unlike is_available, it leaves a process safe to fork.
FP6 = {"attention_backend": "THRUD", "kv_cache_dtype": "fp6_e2m3"}
NEW_TOKENS = 12

SMALL_ENGINE = {
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 192,  # Less than the long prompts, so their prefill is chunked.
    "kv_cache_memory_bytes": 2**27,
    "gpu_memory_utilization": 0.04,
    "enable_prefix_caching": True,
    "kernel_config": {"enable_jit_warmup": False},
} | (
    {"compilation_config": {"custom_ops": ["none"], "mode": 0, "cudagraph_mode": "FULL"}}
    if ON_GPU
    else {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
)


@dataclass
class Reply:
    prompt: list
    tokens: list
    logprobs: list
    cached: int = 0


@dataclass
class Run:
    replies: list = field(default_factory=list)
    cache_tokens: int = 0
    block_size: int = 0
    drafted: int = 0
    accepted: int = 0


def prompt_rounds(length=420):
    """A batch that mixes prefill with decode, then one that meets its prefix in the cache."""
    ids = random.Random(1).choices(range(3, 300), k=length)
    return [[ids[:-30], ids[7:10], ids[40:105]], [ids, ids[11:40] * 2]]


def start(model, **options):
    from vllm import LLM

    return LLM(model, disable_log_stats=False, **SMALL_ENGINE | options)


def _sampling(temperature=0):
    from vllm import SamplingParams

    return SamplingParams(
        temperature=temperature, seed=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0
    )


def _reply(done):
    tokens, steps = list(done.outputs[0].token_ids), done.outputs[0].logprobs
    logprobs = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
    return Reply(list(done.prompt_token_ids), tokens, logprobs, done.num_cached_tokens)


def ask(llm, prompts, *, temperature=0, **options):
    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    outputs = llm.generate(prompts, _sampling(temperature), use_tqdm=False, **options)
    return [_reply(done) for done in outputs]


def exercise(llm, rounds=None, **options):
    replies = [r for prompts in rounds or prompt_rounds() for r in ask(llm, prompts, **options)]
    cache = llm.llm_engine.vllm_config.cache_config
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    drafts = (counts.get(f"vllm:spec_decode_num_{x}_tokens", 0) for x in ("draft", "accepted"))
    return Run(replies, cache.kv_cache_size_tokens, cache.block_size, *drafts)


@contextlib.contextmanager
def running(model, **options):
    llm = start(model, **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def generate(model, *, rounds=None, save_to=None, adapter=None, **options):
    from vllm.lora.request import LoRARequest

    from thrud.integrations.vllm import save_calibration

    with running(model, **options) as llm:
        run = exercise(llm, rounds, lora_request=adapter and LoRARequest("adapter", 1, adapter))
        if save_to:
            save_calibration(llm, save_to)
        return run


def generate_on_each_replica(model, replicas):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def ask_replica(rank):
        prompt = {"prompt_token_ids": prompt_rounds()[0][0]}
        outputs = llm.generate(prompt, _sampling(), str(rank), data_parallel_rank=rank)
        return _reply([output async for output in outputs][-1])

    async def ask_all():
        try:
            return await asyncio.gather(*map(ask_replica, range(replicas)))
        finally:
            llm.shutdown()

    arguments = AsyncEngineArgs(model, data_parallel_size=replicas, **SMALL_ENGINE | FP6)
    llm = AsyncLLM.from_engine_args(arguments)
    return asyncio.run(ask_all())


def layers_of(llm):
    return llm.llm_engine.vllm_config.compilation_config.static_forward_context


def generate_with_and_without_calibration(model, rounds, **options):
    with running(model, **FP6, **options) as llm:
        calibrated = exercise(llm, rounds)
        llm.reset_prefix_cache()
        for layer in layers_of(llm).values():
            layer.impl.cache.view(layer.kv_cache).set_calibration(None)
        return calibrated, exercise(llm, rounds[:1])


def generate_around_new_weights(model, *, save_to=None, **options):
    """Starts on random weights, as trainers do. Gives the run after the real ones have come, and
    whether each layer kept its view of the cache, whose addresses the graphs hold."""
    from thrud.integrations.vllm import save_calibration

    def views():
        layers = (x for x in layers_of(llm).values() if hasattr(x, "kv_cache_dtype"))
        return [layer.impl.cache.view(layer.kv_cache) for layer in layers]

    with running(model, load_format="dummy", **FP6, **options) as llm:
        ask(llm, prompt_rounds()[0][:1])
        before = views()
        llm.llm_engine.vllm_config.load_config.load_format = "auto"
        llm.collective_rpc("reload_weights")
        if save_to:
            save_calibration(llm, save_to)
        run = exercise(llm, prompt_rounds()[1:])
        llm.collective_rpc("reload_weights")  # The same again.
        return run, ask(llm, prompt_rounds()[1][:1])[0], views() == before


def generate_with_cut_pages(model, drafter):
    """The drafter's backend takes only three block sizes, as FlashInfer does."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from thrud.integrations.vllm.backend import PackedThrudBackend, ThrudBackend

    any_size = ThrudBackend.get_supported_kernel_block_sizes
    PackedThrudBackend.get_supported_kernel_block_sizes = staticmethod(any_size)
    ThrudBackend.get_supported_kernel_block_sizes = staticmethod(lambda spec=None: [16, 32, 64])
    speculation = {"method": "eagle", "model": drafter, "num_speculative_tokens": 2}
    options = {"block_size": 128, "speculative_config": speculation | {"kv_cache_dtype": "fp8"}}
    with running(model, **FP6, **options) as llm:
        page_sizes = {layer.kv_cache.shape[2] for layer in layers_of(llm).values()}
        return exercise(llm, prompt_rounds()[1:]), page_sizes


def generate_around_sleep(model):
    with running(model, enable_sleep_mode=True, kv_cache_memory_bytes=2**31, **FP6) as llm:
        runs = [exercise(llm)]
        llm.sleep(level=1)
        llm.wake_up()
        runs.append(exercise(llm))
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        llm.collective_rpc("reload_weights")
        llm.wake_up(["kv_cache"])
        return [*runs, exercise(llm)]


def generate_from_offloaded_pages(model):
    with running(model, kv_offloading_size=0.25, **FP6) as llm:
        exercise(llm)
        assert llm.reset_prefix_cache()  # The GPU's alone.
        return exercise(llm, prompt_rounds()[1:])


def generate_alone_and_in_company(model):
    options = {"enable_chunked_prefill": False, "enable_prefix_caching": False}
    with running(model, max_num_batched_tokens=1024, **FP6, **options) as llm:
        first, second = prompt_rounds()
        return ask(llm, first[:1])[0], ask(llm, [*second, first[0], *first[1:]])[2]


def describe_image(model, image, prompt, **options):
    if not ON_GPU:  # Triton's interpreter has no bfloat16 arithmetic.
        from vllm.model_executor.models import qwen3_vl

        qwen3_vl.triton_pos_embed_interpolate = qwen3_vl.pos_embed_interpolate_native
    with running(model, **options) as llm:
        request = {"prompt_token_ids": prompt, "multi_modal_data": {"image": image}}
        return exercise(llm, [[request], [request]]), exercise(llm)


def score(llm, prompts):
    """Replies whose tokens are the prompts' own. They take nothing from the prefix cache."""
    from vllm import SamplingParams

    def as_reply(done):
        first, *rest = done.prompt_token_ids
        steps = zip(rest, done.prompt_logprobs[1:], strict=True)
        return Reply([first], rest, [step[token].logprob for token, step in steps])

    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    return list(map(as_reply, llm.generate(prompts, sampling, use_tqdm=False)))


def describe_images(model, prompts, **options):
    """Gives replies to the prompts, asked twice; the prompts scored, and on the CPU again as if in
    graphs; the longest query and the window of each real call that was given spans; and the
    bytes of a token in each cache."""
    import thrud

    with running(model, **options) as llm:
        with mock.patch.object(thrud, "attention", wraps=thrud.attention) as attention:
            replies, scored = ask(llm, prompts) + ask(llm, prompts), score(llm, prompts)
        if not ON_GPU:
            with spans_as_captured(llm):
                scored += score(llm, prompts)
        (sizes,) = llm.collective_rpc("thrud_token_bytes")
    calls = [call.kwargs for call in attention.call_args_list]
    with_spans = [(x["max_q_len"], x["window"]) for x in calls if x.get("spans") is not None]
    return replies, scored, with_spans, sizes


@contextlib.contextmanager
def spans_as_captured(llm):
    """Each step reads the spans that a graph of its size would hold, captured without an image."""
    from vllm.config import CUDAGraphMode

    from thrud.integrations.vllm.backend import StepBuilder

    build, captured = StepBuilder.build, {}

    def replay(builder, common_prefix_len, common_attn_metadata, **options):
        batch = common_attn_metadata
        graph = builder, batch.num_reqs, batch.num_actual_tokens
        if graph not in captured:
            with mock.patch.object(StepBuilder, "build", build):
                text = replace(batch, mm_req_doc_ranges={})
                captured[graph] = builder.build_for_cudagraph_capture(text).spans
        return replace(build(builder, common_prefix_len, batch, **options), spans=captured[graph])

    compilation = llm.llm_engine.vllm_config.compilation_config
    with (
        mock.patch.object(compilation, "cudagraph_mode", CUDAGraphMode.FULL),
        mock.patch.object(StepBuilder, "build", replay),
    ):
        yield


def configure(model, **options):
    """The backends that a configuration ends up with, without starting anything."""
    from vllm import EngineArgs

    config = EngineArgs(model, **SMALL_ENGINE | options).create_engine_config()
    drafter = getattr(config.speculative_config, "attention_backend", None)
    return [
        getattr(backend, "name", None) for backend in (config.attention_config.backend, drafter)
    ]
