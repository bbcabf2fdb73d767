"""What vLLM asks of an attention backend before any layer runs: limits, pages and metadata."""

from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

import thrud
from thrud.integrations.common.layers import PAGE_UNIT
from thrud.integrations.vllm import pages
from thrud.integrations.vllm.layer import Step, ThrudImpl
from thrud.integrations.vllm.settings import BACKEND_NAME, PACKED_DTYPES, STANDARD_DTYPES, switch
from thrud.integrations.vllm.spans import Spans


class StepBuilder(AttentionMetadataBuilder[Step]):  # type: ignore[misc]
    """The kernels plan on the device from vLLM's own tensors, so there is nothing to build, and
    a captured step is right for any batch. Only the dense route and spans need the host."""

    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = switch("THRUD_FUSED_DRAFT", default=True)

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._spans = Spans(vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        batch = common_attn_metadata
        requests, causal = batch.num_reqs, batch.causal
        return Step(
            page_table=batch.block_table_tensor[:requests],
            seq_lens=batch.seq_lens[:requests],
            q_starts=batch.query_start_loc[: requests + 1],
            max_q_len=int(batch.max_query_len),
            causal=causal[:requests] if isinstance(causal, torch.Tensor) else bool(causal),
            slot_mapping=batch.slot_mapping,
            host_q_starts=batch.query_start_loc_cpu,
            host_seq_lens=batch.seq_lens_cpu_upper_bound,
            spans=self._spans.of_step(batch),
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Step:
        step = self.build(0, common_attn_metadata)
        step.spans = self._spans.of_graph(common_attn_metadata)
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        pass


class ThrudBackend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[Any]] = ["auto", *STANDARD_DTYPES, *PACKED_DTYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return BACKEND_NAME

    @staticmethod
    def get_impl_cls() -> type[ThrudImpl]:
        return ThrudImpl

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int | MultipleOf]:
        return [MultipleOf(PAGE_UNIT)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return tuple(dict.fromkeys([KVCacheLayout.LBHNC, *KVCacheLayout]))

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return pages.customize(spec)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return thrud.supports("bf16", PAGE_UNIT, 1, head_size)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size) and cls.supports_head_size(head_size_v)

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class PackedThrudBackend(ThrudBackend):
    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Only in these is a page one run of bytes, head after head."""
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC
