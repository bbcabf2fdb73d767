"""A child for test_thrud_serve.py: vLLM's own choices, on a GPU that is not here."""

from types import SimpleNamespace
from unittest import mock


def choices(command, fallback, capability):
    """The share of memory, linear attention's prefill, and whether the fallback can run."""
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as linear_attention
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    class Board(Platform):
        _enum = PlatformEnum.CUDA
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(*capability))
        get_cuda_runtime_major = classmethod(lambda _: 13)

    options = make_arg_parser(FlexibleArgumentParser()).parse_args(command[2:])
    heads = SimpleNamespace(linear_key_head_dim=128, linear_value_head_dim=128)
    config = SimpleNamespace(
        additional_config={"gdn_prefill_backend": options.gdn_prefill_backend or "auto"},
        model_config=SimpleNamespace(hf_text_config=heads),
    )
    with mock.patch.object(linear_attention, "current_platform", Board()):
        _, prefill = linear_attention._resolve_gdn_prefill_backend(config)
    backend = AttentionBackendEnum[fallback].get_class()
    usable = backend.supports_compute_capability(DeviceCapability(*capability))
    return options.gpu_memory_utilization, prefill, usable
