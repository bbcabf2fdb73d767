"""Completes a configuration that selects Thrud, and refuses by name what Thrud cannot run."""

from collections.abc import Iterator

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import thrud
from thrud._files.calibration_file import Source, open_file
from thrud.integrations.common.layers import Feature
from thrud.integrations.common.prefill import parse_mode
from thrud.integrations.vllm import pages
from thrud.integrations.vllm.connectors import sharing_connectors
from thrud.integrations.vllm.settings import (
    BACKEND_NAME,
    CALIBRATION_FILE,
    FALLBACK_BACKEND,
    PACKED_DTYPES,
    PREFILL,
    fits_calibration,
    is_thrud,
    option,
    packed_dtype,
)

STANDARD_REMEDY = "Use --kv-cache-dtype fp8 or auto, which can send such layers to a stock backend"
FILE_REMEDY = 'Set THRUD_CALIBRATION to a file from "thrud calibrate", or use --kv-cache-dtype fp8.'


def configure(config: VllmConfig) -> None:
    """Safe to repeat: the front end calls it to fail early, and each worker to be sure."""
    _name_backends(config)
    _record_options(config)
    _keep_images_whole(config)
    for reason in _refusals(config):
        raise thrud.UnsupportedError(reason)
    fallback_backend(config)
    parse_mode(option(config, PREFILL))
    calibration_file(config)


def fallback_backend(config: VllmConfig) -> AttentionBackendEnum | None:
    """The stock backend for layers that Thrud cannot serve. None leaves the choice to vLLM."""
    name = option(config, FALLBACK_BACKEND)
    if name is None:
        return None
    stock = [other.name for other in AttentionBackendEnum if not is_thrud(other)]
    if name.upper() not in stock:
        raise ValueError(f"THRUD_FALLBACK is {name!r}, but must be one of {', '.join(stock)}")
    return AttentionBackendEnum[name.upper()]


def calibration_file(config: VllmConfig) -> Source | None:
    path = option(config, CALIBRATION_FILE)
    return open_file(path) if path and packed_dtype(config) else None


def _name_backends(config: VllmConfig) -> None:
    attention, speculation = config.attention_config, config.speculative_config
    member = AttentionBackendEnum[BACKEND_NAME]
    if attention.backend is None and config.cache_config.cache_dtype in PACKED_DTYPES:
        attention.backend = member
    # DFlash and DSpark drafters do not inherit the target's backend.
    if (
        speculation is not None
        and speculation.attention_backend is None
        and (is_thrud(attention.backend) or speculation.kv_cache_dtype in PACKED_DTYPES)
    ):
        speculation.attention_backend = member


def _record_options(config: VllmConfig) -> None:
    """The configuration reaches workers on other machines, and the environment may not."""
    chosen = {key: option(config, key) for key in (CALIBRATION_FILE, FALLBACK_BACKEND, PREFILL)}
    if isinstance(config.additional_config, dict):
        config.additional_config = config.additional_config | {k: v for k, v in chosen.items() if v}


def _keep_images_whole(config: VllmConfig) -> None:
    """A span's tokens see each other, so they need one step. vLLM ensures that only on a GPU."""
    if config.model_config.is_mm_prefix_lm and config.model_config.is_multimodal_model:
        config.scheduler_config.disable_chunked_mm_input = True


def _refusals(config: VllmConfig) -> Iterator[str]:
    cache = config.cache_config
    all_packed = cache.cache_dtype in PACKED_DTYPES and not cache.kv_cache_dtype_skip_layers
    if all_packed and (feature := _latent_or_sparse(config.model_config)):
        reason = f"Thrud cannot serve {feature.value}, and only it reads {cache.cache_dtype}"
        yield f"{reason}. {STANDARD_REMEDY}."
    for phase in ("decode", "prefill"):
        if getattr(config.parallel_config, f"{phase}_context_parallel_size") > 1:
            yield (
                f"Thrud does not support {phase} context parallelism. "
                f"Drop --{phase}-context-parallel-size, or use another --attention-backend."
            )
    if envs.VLLM_BATCH_INVARIANT and (
        config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching
    ):
        yield (
            "Thrud does not support VLLM_BATCH_INVARIANT with chunked prefill or prefix caching: "
            "other requests then decide where a prompt is cut, and its bits depend on the cuts. "
            "Add --no-enable-chunked-prefill --no-enable-prefix-caching."
        )
    if fits_calibration(config):
        for obstacle in _obstacles_to_calibrating(config):
            yield f"With the cache dtype {packed_dtype(config)}, {obstacle}. {FILE_REMEDY}"
    if _drafter_doubles_states(config):
        yield (
            "A 16-bit drafter would enlarge every recurrent state's page in this hybrid model, so "
            f"{config.cache_config.cache_dtype} would hold fewer tokens than plain fp8. Drop "
            '"kv_cache_dtype" from --speculative-config, or set it to "fp8".'
        )


def _latent_or_sparse(model: ModelConfig) -> Feature | None:
    """Such models often build their own attention, which fails before Thrud is asked about it."""
    text = model.hf_text_config
    if model.use_mla and getattr(text, "kv_lora_rank", None):
        return Feature.LATENT
    is_sparse = (
        model.use_mla  # DeepSeek-V4, whose compressed layers vLLM counts as latent.
        or getattr(text, "indexer_n_heads", None)  # Qwen4.
        or any("sparse" in str(kind) for kind in getattr(text, "layer_types", None) or ())
    )
    return Feature.SPARSE if is_sparse else None


def _drafter_doubles_states(config: VllmConfig) -> bool:
    if not config.model_config.is_hybrid or config.cache_config.cache_dtype not in PACKED_DTYPES:
        return False
    drafter, in_fp8 = pages.drafter_heads(config), pages.target_heads(config)._replace(format="fp8")
    return (
        drafter is not None
        and drafter.format in ("bf16", "fp16")
        and drafter.token_bytes > in_fp8.token_bytes
    )


def _obstacles_to_calibrating(config: VllmConfig) -> Iterator[str]:
    for name in sharing_connectors(config):
        yield (
            f"the KV connector {name} needs every instance to load the same calibration file, "
            "because pages mean nothing under another calibration"
        )
    if config.model_config.is_moe and config.parallel_config.data_parallel_size > 1:
        yield "Thrud cannot calibrate a mixture of experts under data parallelism"
    if config.model_config.runner_type == "pooling":
        yield "Thrud cannot calibrate a pooling model"
    if not getattr(config, "use_v2_model_runner", True):
        yield "Thrud cannot calibrate on vLLM's V1 model runner"
