"""A vLLM plugin with the few compiled operators that its CPU platform cannot do without.

The released wheel is built for CUDA. With `custom_ops: ["none"]` vLLM uses its own PyTorch code for
nearly everything; these are the calls that go straight to `torch.ops._C`.
"""

import dataclasses

import torch


def rms_norm(result, x, weight, epsilon):
    if weight.ndim == 2:  # DFlash normalises all its layers at once, with a row for each.
        weight = weight[:, None, None]
    mean_square = x.float().square().mean(dim=-1, keepdim=True)
    result.copy_(x * (mean_square + epsilon).rsqrt() * weight)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    turned = RotaryEmbedding.forward_static(
        positions, query, key, head_size, cos_sin_cache.shape[-1], cos_sin_cache, is_neox
    )
    for target, source in zip((query, key), turned, strict=True):
        if target is not None:
            target.copy_(source)


def init_cpu_memory_env(numa_nodes):
    pass


def causal_conv1d_weight_pack(weight):
    return weight


def spare_the_interpreter():
    """Triton's interpreter takes a second a token to walk a real vocabulary."""
    from triton.runtime.interpreter import interpreter_builder as builder
    from vllm.v1.worker.gpu.sample import logprob, sampler

    sample = sampler.gumbel_sample

    def sample_unless_greedy(logits, requests, temperature, *args, **kwargs):
        if temperature[requests].any():
            return sample(logits, requests, temperature, *args, **kwargs)
        return logits.argmax(dim=-1)

    sampler.gumbel_sample = sample_unless_greedy
    logprob.compute_token_logprobs = lambda x, ids: x.float().log_softmax(-1).gather(-1, ids.long())
    # It checks every integer sum for overflow, and then ignores the answer.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def register():
    if hasattr(torch.ops._C, "init_cpu_memory_env"):  # vLLM's own CPU build.
        return
    for function in (rms_norm, rotary_embedding, init_cpu_memory_env, causal_conv1d_weight_pack):
        setattr(torch.ops._C, function.__name__, function)
    # Linear attention gives zeros. Its state still takes pages, which is all that Thrud meets.
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    for name in ("_cpu_gdn_attention_nonspec", "_cpu_gdn_attention_spec_aware"):
        setattr(gdn_attention, name, lambda *args, **kwargs: None)
    spare_the_interpreter()
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers import utils, vocab_parallel_embedding
    from vllm.platforms import PlatformEnum

    utils.check_cpu_sgl_kernel = lambda *shape: False  # Compiled kernels for CPUs that have AMX.
    # Each rank would compile it with g++ at its first step, which takes longer than a test.
    masked = vocab_parallel_embedding.get_masked_input_and_mask
    vocab_parallel_embedding.get_masked_input_and_mask = masked.__wrapped__
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linear.EmulationNvFp4LinearKernel]
