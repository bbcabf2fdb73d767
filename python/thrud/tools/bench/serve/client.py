"""Measures one server, with the request function of vLLM's own benchmarks."""

import asyncio
import itertools
import os
import statistics
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from vllm.benchmarks.lib.endpoint_request_func import (
    RequestFuncInput,
    RequestFuncOutput,
    async_request_openai_completions,
)

from thrud.tools.bench.serve.compare import Result

_WARM_UP_CONTEXT = 512
_TOKENS_BETWEEN_PROMPTS = 997
_SECONDS_OF_SILENCE = 3600  # Long prompts wait for each other's prefill.


def measure(url: str, text: str, *, context: int, concurrency: int, output_tokens: int) -> Result:
    async def run() -> Result:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SECONDS_OF_SILENCE),
        ) as session:
            return await _Client(url, session).measure(text, context, concurrency, output_tokens)

    try:
        return asyncio.run(run())
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        raise ConnectionError(f"{url} does not answer as a vLLM server: {error}") from None


def decode_rate(replies: Sequence[RequestFuncOutput]) -> float:
    """Tokens a second over all replies. Adding their own rates would overstate turn-taking."""
    first = min(reply.start_time + reply.ttft for reply in replies)
    last = max(reply.start_time + reply.latency for reply in replies)
    return float(sum(reply.output_tokens - 1 for reply in replies) / (last - first))


class _Client:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url = url
        self._session = session

    async def measure(self, text: str, context: int, concurrency: int, tokens: int) -> Result:
        model = (await (await self._call("/v1/models")).json())["data"][0]
        self._model = model["id"]
        if context + tokens > (longest := model.get("max_model_len") or context + tokens):
            raise ValueError(
                f"a context of {context} and {tokens} output tokens exceed the server's "
                f"--max-model-len of {longest}"
            )
        prompts = await self._prompts(text, context, concurrency, longest)
        await self._send([prompt[:_WARM_UP_CONTEXT] for prompt in prompts], min(tokens, 8))

        # The first pass finds the prefix cache cold and fills it, so the second only decodes.
        salts = [uuid.uuid4().hex for _ in prompts]
        prefills = await self._send(prompts, 1, salts)
        before, _ = await self._metrics()
        decodes = await self._send(prompts, tokens, salts)
        after, cache_tokens = await self._metrics()
        if any(reply.latency == reply.ttft for reply in decodes):
            raise ValueError("a reply came all at once, so raise --output-tokens to time it")
        steps, drafted, accepted = (
            (after - before)[f"vllm:spec_decode_num_{name}_total"]
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        return Result(
            setup=self._url,
            context=context,
            concurrency=concurrency,
            tokens_per_second=decode_rate(decodes),
            seconds_to_first_token=statistics.fmean(reply.ttft for reply in prefills),
            drafts=round(drafted / steps) if steps else 0,
            acceptance=accepted / drafted if drafted else None,
            cache_tokens=cache_tokens,
        )

    async def _prompts(self, text: str, context: int, count: int, part: int) -> list[list[int]]:
        """Windows on the text, which is repeated if it is too short."""
        characters = 8 * (context + count * _TOKENS_BETWEEN_PROMPTS)
        ids: list[int] = []
        for start in range(0, min(len(text), characters), part):  # A server limits each call.
            body = {"model": self._model, "prompt": text[start : start + part]}
            reply = await self._call("/tokenize", body | {"add_special_tokens": False})
            ids += (await reply.json())["tokens"]
        if not ids:
            raise ValueError("the text for the prompts has no tokens")
        starts = (index * _TOKENS_BETWEEN_PROMPTS for index in range(count))
        return [list(itertools.islice(itertools.cycle(ids), s, s + context)) for s in starts]

    async def _send(
        self, prompts: Sequence[list[int]], tokens: int, salts: Sequence[str] = ()
    ) -> list[RequestFuncOutput]:
        requests = [
            RequestFuncInput(
                prompt=prompt,
                api_url=f"{self._url}/v1/completions",
                prompt_len=len(prompt),
                output_len=tokens,
                model=self._model,
                ignore_eos=True,
                extra_body={"temperature": 0, "cache_salt": salt},
            )
            for prompt, salt in itertools.zip_longest(prompts, salts)
        ]
        replies = await asyncio.gather(
            *(async_request_openai_completions(request, self._session) for request in requests)
        )
        for reply in replies:
            if not reply.success:
                cause = reply.error.strip().rpartition("\n")[2]
                raise ConnectionError(f"a request to {self._url} failed: {cause}")
        return replies

    async def _metrics(self) -> tuple[Counter[str], int | None]:
        """The server's counters, summed over its engines, and its own count of cache tokens."""
        counters: Counter[str] = Counter()
        cache_tokens = None
        for family in text_string_to_metric_families(await (await self._call("/metrics")).text()):
            for sample in family.samples:
                if family.type == "counter":
                    counters[sample.name] += int(sample.value)
                elif (size := sample.labels.get("kv_cache_size_tokens", "")).isdigit():
                    cache_tokens = int(size)
        return counters, cache_tokens

    async def _call(self, path: str, body: dict[str, Any] | None = None) -> aiohttp.ClientResponse:
        key = os.environ.get("OPENAI_API_KEY")
        return await self._session.request(
            "POST" if body else "GET",
            self._url + path,
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            raise_for_status=True,
        )
