"""One model and one static cache, decoding through `generate()` as a user would."""

import itertools
import time
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import CompileConfig, Qwen3Config, Qwen3ForCausalLM, StaticCache
from transformers.generation.streamers import BaseStreamer
from transformers.modeling_outputs import CausalLMOutputWithPast

from thrud.integrations.transformers import PagedLayer, cache_bytes, enable

NEW_TOKENS = 24
_CHECKED_TOKENS = 4
# transformers has renamed this argument, and warns about the old name.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class FirstRun(NamedTuple):
    logits: torch.Tensor
    cache_bytes: int
    graphs_a_token: float


class _Clock(BaseStreamer):
    """generate() hands over each token on the host, so after the device has finished it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Contestant:
    @staticmethod
    def random_model(shape: dict[str, Any], device: torch.device) -> Any:
        torch.manual_seed(0)
        with device:
            model = Qwen3ForCausalLM._from_config(Qwen3Config(**shape), dtype=torch.bfloat16)
        return model.eval().requires_grad_(False)

    def __init__(self, model: Any, context: int, cache: str) -> None:
        self._model = model if cache == "sdpa" else enable(model, cache)
        self._ids = torch.ones(1, context, dtype=torch.long, device=model.device)
        self._cache = StaticCache(model.config, max_cache_len=context + NEW_TOKENS)
        self._layers: list[Any] = self._cache.layers
        self._fill(context)

    def _fill(self, tokens: int) -> None:
        """With the same random K and V for every contestant, in place of a long prefill."""
        self._model.generate(self._ids[:, :1], max_new_tokens=1, **{_CACHE: self._cache})
        config, device = self._model.config, self._model.device
        generator = torch.Generator(device).manual_seed(0)
        shape = 2, tokens, config.num_key_value_heads, config.head_dim
        for layer in self._layers:
            k, v = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)
            if isinstance(layer, PagedLayer) and layer.pages is not None:
                layer.pages.append(k, v, torch.arange(tokens, device=device))
            else:
                layer.keys[0, :, :tokens] = k.transpose(0, 1)
                layer.values[0, :, :tokens] = v.transpose(0, 1)

    def _generate(self, tokens: int, **options: Any) -> Any:
        """The prompt's last token runs eagerly, and gives the first of `tokens`."""
        for layer in self._layers:
            layer.cumulative_length.fill_(self._ids.shape[1] - 1)
        return self._model.generate(
            self._ids,
            attention_mask=torch.ones_like(self._ids),
            max_new_tokens=tokens,
            compile_config=CompileConfig(fullgraph=True) if self._ids.is_cuda else None,
            **{_CACHE: self._cache},
            **options,
        )

    def first_run(self) -> FirstRun:
        """Compiles, then decodes a reply that is forced to be the same for every contestant."""
        self._generate(_CHECKED_TOKENS)
        graph = torch.cuda.CUDAGraph
        with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
            outputs = self._generate(
                _CHECKED_TOKENS,
                sequence_bias=[[[2], 1e4]],
                output_logits=True,
                return_dict_in_generate=True,
            )
        logits = torch.cat(outputs.logits[1:]).cpu()
        return FirstRun(logits, cache_bytes(self._cache), replay.call_count / len(logits))

    def time_tokens(self) -> list[float]:
        """The seconds of each compiled step, with all of generate()'s own work."""
        clock = _Clock()
        self._generate(NEW_TOKENS, streamer=clock)
        return [after - before for before, after in itertools.pairwise(clock.times[1:])]
