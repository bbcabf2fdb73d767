"""The models, engines and cases that can be timed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Options = dict[str, Any]

_MOST_REQUESTS = 1024
REPLY_TOKENS = 1024  # Room for every step of a case, with all its drafts accepted.


class Model(NamedTuple):
    config: Options  # As in config.json.
    options: Options  # For vLLM.


QWEN3_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
}
MODELS = {
    "qwen3-8b": Model(
        {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", **QWEN3_8B}, {}
    ),
    "qwen3.5-27b-fp8": Model(
        {
            "architectures": ["Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_text",
            "vocab_size": 248_320,
            "hidden_size": 5120,
            "intermediate_size": 17_408,
            "num_hidden_layers": 64,
            "head_dim": 256,
            "num_attention_heads": 24,
            "num_key_value_heads": 4,
            "max_position_embeddings": 262_144,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 48,
            "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1,
        },
        # Triton's linear attention needs no FlashInfer.
        {"quantization": "fp8_per_channel", "gdn_prefill_backend": "triton"},
    ),
}

_FP6 = {"attention_backend": "THRUD", "kv_cache_dtype": "fp6_e2m3"}
ENGINES: dict[str, Options] = {
    "stock-bf16": {},
    "stock-fp8": {"kv_cache_dtype": "fp8"},
    "thrud": _FP6,
    "thrud-swaps": _FP6 | {"additional_config": {"thrud_linear": "1", "thrud_lm_head": "int8"}},
}


class Case(NamedTuple):
    requests: int
    context: int

    def __str__(self) -> str:
        thousands, rest = divmod(self.context, 1024)
        return f"{self.requests}x{self.context if rest else f'{thousands}K'}"

    @classmethod
    def parse(cls, text: str) -> "Case":
        match = re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})(k?)", text.strip().lower())
        if not match:
            raise ValueError(f"case {text!r} is not like 8x32K (requests x tokens of context)")
        if int(match[1]) > _MOST_REQUESTS:
            raise ValueError(f"case {text} has over {_MOST_REQUESTS} requests")
        return cls(int(match[1]), int(match[2]) * (1024 if match[3] else 1))


@dataclass(frozen=True)
class Plan:
    model: str
    engines: tuple[str, ...]
    cases: tuple[Case, ...]
    steps: int = 64
    drafts: int = 0
    layers: int | None = None
    profile: bool = False
    options: Mapping[str, Any] | None = None  # They override all others.

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"model {self.model!r} is not one of {', '.join(MODELS)}")
        if unknown := [engine for engine in self.engines if engine not in ENGINES]:
            raise ValueError(f"engine {unknown[0]!r} is not one of {', '.join(ENGINES)}")
        config = MODELS[self.model].config
        if self.drafts and "mtp_num_hidden_layers" not in config:
            raise ValueError(f"{self.model} has no MTP head, so it cannot draft")
        longest = config["max_position_embeddings"] - REPLY_TOKENS
        if long := [case for case in self.cases if case.context > longest]:
            raise ValueError(
                f"case {long[0]} has over the {longest:,} tokens that fit {self.model}"
            )

    def config(self) -> Options:
        layers = {"num_hidden_layers": self.layers} if self.layers else {}
        return MODELS[self.model].config | {"tie_word_embeddings": False} | layers

    def arguments(self, engine: str) -> Options:
        """For `vllm.LLM`."""
        common = {
            "load_format": "dummy",
            "dtype": "bfloat16",
            "skip_tokenizer_init": True,
            "gpu_memory_utilization": 0.9,
            "max_model_len": max(case.context for case in self.cases) + REPLY_TOKENS,
            "max_num_seqs": max(8, *(case.requests for case in self.cases)),
            "kernel_config": {"enable_jit_warmup": False},  # The first case runs once untimed.
        }
        if self.drafts:
            common["speculative_config"] = {"method": "mtp", "num_speculative_tokens": self.drafts}
        return common | MODELS[self.model].options | ENGINES[engine] | dict(self.options or {})
