"""Streams a model's reply, and measures it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, TextStreamer

import thrud
from thrud.integrations.common.positions import model_positions
from thrud.integrations.transformers import PagedLayer, enable
from thrud.integrations.transformers.model import named_calibration
from thrud.tools.common.checkpoint import load_config, load_model, load_tokenizer
from thrud.tools.common.devices import choose_device
from thrud.tools.common.texts import Document
from thrud.tools.common.tokens import encode_prompt

# Bounds the activations of a long prompt.
_PREFILL_CHUNK = 2048


@dataclass(frozen=True)
class Report:
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # After the first token, so None for a reply of one.
    format: str
    kernel: str  # The one that served the reply's tokens, or one for each shape of head.
    cache_bytes: int  # The size of all allocated pages.
    bf16_bytes: int  # The size of the same pages in bf16.


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.write = write
        self.times: list[float] = []  # When the prompt came, and then each new token.

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.write(text)


def stream_reply(
    name: str,
    prompt: str,
    *,
    write: Callable[[str], object],
    format: str = "fp6",
    max_new_tokens: int = 256,
    temperature: float = 0,
    seed: int = 0,
    chat: bool = True,
    device: str | None = None,
) -> Report:
    """Loads the model `name` (a hub name or a folder), and gives `write` its reply as it comes."""
    format = format.lower()
    if format not in thrud.formats():
        raise ValueError(f"format {format!r} is not one of {', '.join(thrud.formats())}")
    if temperature != 0 and not 0.001 <= temperature <= 1000:
        raise ValueError(f"temperature {temperature} is neither 0 nor from 0.001 to 1000")
    named_calibration(None, format)  # A damaged file is named before the weights load.
    place = choose_device(device)
    config = load_config(name).get_text_config(decoder=True)
    tokenizer = load_tokenizer(name)
    positions = model_positions(config)
    document: Document = [{"role": "user", "content": prompt}] if chat else prompt
    prompt_ids = encode_prompt(document, tokenizer, positions=positions)
    if positions is not None:
        max_new_tokens = min(max_new_tokens, positions - len(prompt_ids))

    model = enable(load_model(name, place), format, tokenizer=tokenizer)
    token_ids = torch.tensor([prompt_ids], device=place)
    streamer = _TimedStreamer(tokenizer, write)
    torch.manual_seed(seed)
    outputs = model.generate(
        token_ids,
        attention_mask=torch.ones_like(token_ids),
        max_new_tokens=max_new_tokens,
        max_length=None,
        num_beams=1,
        do_sample=temperature > 0,
        **({"temperature": temperature} if temperature > 0 else {}),
        pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id,
        use_cache=True,
        cache_implementation=None,
        prefill_chunk_size=_PREFILL_CHUNK if len(prompt_ids) > _PREFILL_CHUNK else None,
        streamer=streamer,
        return_dict_in_generate=True,
    )
    cache = next(value for value in outputs.values() if isinstance(value, Cache))
    return _report(cache, config.num_attention_heads, len(prompt_ids), streamer.times)


def _report(cache: Cache, q_heads: int, prompt_tokens: int, times: list[float]) -> Report:
    paged = (layer.pages for layer in cache.layers if isinstance(layer, PagedLayer))
    layers = [pages for pages in paged if pages is not None]
    heads: list[dict[str, Any]] = [
        {"kv_heads": pages.kv_heads, "head_dim": pages.head_dim, "v_head_dim": pages.v_head_dim}
        for pages in layers
    ]
    format, device = layers[0].format, layers[0].device
    kernels = (thrud.kernel_name(format=format, q_heads=q_heads, device=device, **x) for x in heads)
    new_tokens = len(times) - 1
    return Report(
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        first_token_seconds=times[1] - times[0],
        tokens_per_second=(new_tokens - 1) / (times[-1] - times[1]) if new_tokens > 1 else None,
        format=format,
        kernel="; ".join(dict.fromkeys(kernels)),
        cache_bytes=sum(pages.nbytes for pages in layers),
        bf16_bytes=sum(
            pages.num_pages * thrud.page_bytes("bf16", pages.page_size, **shape)
            for pages, shape in zip(layers, heads, strict=True)
        ),
    )
