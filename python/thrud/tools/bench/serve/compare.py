"""Runs every set-up at every context, concurrency and number of drafts."""

import contextlib
import importlib.util
import itertools
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Result:
    setup: str
    context: int
    concurrency: int
    drafts: int
    tokens_per_second: float  # All requests together, from the first token to the last.
    seconds_to_first_token: float  # The mean, with all prompts sent at once to a cold cache.
    acceptance: float | None  # The share of drafted tokens that were accepted.
    cache_tokens: int | None  # vLLM's own count.


def compare(
    setups: Sequence[str],
    *,
    contexts: Sequence[int],
    concurrencies: Sequence[int],
    drafts: Sequence[int] = (),
    output_tokens: int = 128,
    text: str | None = None,
    baseline: bool | None = None,
    flags: Sequence[str] = (),
) -> Iterator[Result]:
    """Yields each result as it is measured, the baseline's first. One server runs at a time.

    Args:
        setups: Each a running server's URL; or a model, a YAML file, a config folder or a
            preset, optionally followed by flags. A model runs on Thrud with fp6 unless its flags
            say otherwise.
        drafts: Starts each server once for each number. By default a set-up runs as it is.
        text: What the prompts are cut from. By default, Python's own library.
        baseline: Whether to begin with the first model or config on vLLM's own backend with fp8.
            By default, only when there is nothing else to compare it with.
        flags: More of vLLM's flags, for every server that is started.
    """
    if importlib.util.find_spec("vllm") is None:
        raise ImportError("this benchmark needs vLLM: pip install vllm")
    from thrud.tools.bench.serve.server import serving
    from thrud.tools.common.vllm.setups import Launch, parse

    chosen = [parse(setup, flags) for setup in setups]
    launches = [setup for setup in chosen if isinstance(setup, Launch)]
    if not launches and (baseline or drafts or flags):
        raise ValueError("--baseline, --drafts and vLLM's flags cannot change a running server")
    if launches and (baseline or (baseline is None and len(chosen) == 1)):
        chosen.insert(0, launches[0].baseline())
    longest = max(contexts) + output_tokens + max(drafts, default=0)
    runs: list[tuple[str, int | None, contextlib.AbstractContextManager[str]]] = []
    for setup in chosen:
        if isinstance(setup, Launch):
            setup = setup.with_default("max-model-len", longest)
            runs += [(setup.name, n, serving(setup.with_drafts(n))) for n in drafts]
            runs += [] if drafts else [(setup.name, None, serving(setup))]
        else:
            runs.append((setup.name, None, contextlib.nullcontext(setup.url)))

    from thrud.tools.bench.serve.client import measure

    text = _library_source() if text is None else text
    for name, count, server in runs:
        with server as url:
            for context, concurrency in itertools.product(contexts, concurrencies):
                seen = measure(
                    url, text, context=context, concurrency=concurrency, output_tokens=output_tokens
                )
                yield replace(seen, setup=name, drafts=seen.drafts if count is None else count)


def _library_source() -> str:
    """Real code and prose that every machine has. No draft is accepted after random ids."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(file.read_text("utf-8", errors="replace") for file in files)
