"""Compares cache formats through vLLM's prompt log-probabilities, with one engine after another."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import thrud
from thrud.integrations.vllm.settings import (
    CALIBRATION_FILE,
    DTYPE_OF_FORMAT,
    LM_HEAD,
    STANDARD_DTYPES,
)
from thrud.tools.accuracy.report import (
    STOCK_FP8,
    UNQUANTISED,
    Passage,
    Progress,
    Report,
    Request,
    Row,
    Score,
    with_head,
)
from thrud.tools.accuracy.tally import Tally
from thrud.tools.common.vllm import engine as vllm_engine
from thrud.tools.common.vllm.setups import Launch

TOP_TOKENS = 128

_USUAL_CONTEXT = 8192
_LEAST_REMAINDER = 1e-6  # What float32 log-probabilities can tell from nothing.

Top = Mapping[int, float]  # One position's likeliest tokens, and the one that follows.


class _Engine(NamedTuple):
    label: str
    cache_dtype: str
    lm_head: str = ""


def measure(launch: Launch, request: Request, *, progress: Progress = lambda *_: None) -> Report:
    # A drafter has no part in a prompt's log-probabilities.
    launch = vllm_engine.on_thrud(launch, "auto").with_option("speculative-config", None)
    progress("importing vLLM", 0)
    model = vllm_engine.engine_arguments(launch).create_model_config()
    from vllm.tokenizers import cached_tokenizer_from_config

    token_ids, passages = request.passages(
        cached_tokenizer_from_config(model),
        positions=model.max_model_len - 2,  # Room for the last predicted token, and a reply.
        usual_context=_USUAL_CONTEXT,
        late=False,
    )
    top_tokens = min(TOP_TOKENS, model.get_vocab_size())
    engines = _engines(request, model.dtype)
    rows = []
    for index, engine in enumerate(engines):
        progress(engine.label, index / len(engines))
        with vllm_engine.running(_arguments(launch, engine, request)) as llm:
            rounded = _predict(llm, token_ids, passages, top_tokens)
            size = _token_bytes(llm)
        if engine.label == UNQUANTISED:
            exact = rounded
        scores = {p.name: score(exact, rounded, token_ids, p) for p in passages}
        rows.append(Row(engine.label, size, scores))
    notes = [
        f"KL is a lower bound: vLLM gives the likeliest {top_tokens} tokens, and the rest count "
        "as one.",
        "fp8 has the checkpoint's scales, or 1 if it has none.",
    ]
    dtype = str(model.dtype).removeprefix("torch.")
    return Report(model.model, f"vLLM, {dtype}", passages, rows, notes)


def score(
    exact: Mapping[int, Top], rounded: Mapping[int, Top], token_ids: Sequence[int], passage: Passage
) -> Score:
    tally = Tally()
    for place in _scored(passage):
        pair = exact[place], rounded[place]
        shared = sorted(pair[0].keys() & pair[1].keys())
        tally.add(
            _with_remainder(pair[0], shared),
            _with_remainder(pair[1], shared),
            torch.tensor([_greedy(pair[0]) == _greedy(pair[1])]),
            torch.tensor([pair[1][token_ids[place + 1]]]),
        )
    return tally.score()


def _greedy(top: Top) -> int:
    """In 16 bits two tokens often tie, and the lower id is then chosen."""
    return min(top, key=lambda token: (-top[token], token))


def _with_remainder(top: Top, tokens: Sequence[int]) -> Tensor:
    known = torch.tensor([[top[token] for token in tokens]], dtype=torch.float64)
    remainder = (1 - known.exp().sum(dim=1, keepdim=True)).clamp(min=_LEAST_REMAINDER)
    return torch.cat([known, remainder.log()], dim=1)


def _scored(passage: Passage) -> range:
    return range(passage.context - passage.scored, passage.context)


def _engines(request: Request, model_dtype: torch.dtype) -> list[_Engine]:
    own = str(model_dtype).removeprefix("torch.")  # "auto" would be fp8 for some checkpoints.
    if own not in STANDARD_DTYPES:
        raise ValueError(f"vLLM would run this model in {own}; add -- --dtype bfloat16")
    dtypes = DTYPE_OF_FORMAT
    chosen = request.formats or list(filter(thrud.is_packed, thrud.formats()))
    own_row = _Engine(UNQUANTISED, own)
    others = [_Engine(f, dtypes[f]) for f in thrud.formats() if f in chosen and dtypes[f] != own]
    engines = list(dict.fromkeys([own_row, _Engine(STOCK_FP8, dtypes[STOCK_FP8]), *others]))
    if request.lm_head is not None:
        engines += [
            _Engine(with_head(engine.label, request.lm_head), engine.cache_dtype, request.lm_head)
            for engine in (own_row, *others)
        ]
    return engines


def _arguments(launch: Launch, engine: _Engine, request: Request) -> Any:
    arguments = vllm_engine.engine_arguments(
        launch.with_option("kv-cache-dtype", engine.cache_dtype)
    )
    arguments.max_logprobs = TOP_TOKENS
    arguments.logprobs_mode = "raw_logprobs"
    options = {}
    if request.lm_head is not None:
        options[LM_HEAD] = engine.lm_head
    if request.calibration is not None:
        options[CALIBRATION_FILE] = str(request.calibration)
    arguments.additional_config = arguments.additional_config | options
    return arguments


def _token_bytes(llm: Any) -> int:
    """The engine is asked, since layers may differ in shape or share a cache."""
    return sum(ChainMap(*llm.collective_rpc("thrud_token_bytes")).values())


def _predict(
    llm: Any, token_ids: list[int], passages: Sequence[Passage], top_tokens: int
) -> dict[int, Top]:
    """What the token at each scored place predicts. One prompt holds every passage."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        max_tokens=1, prompt_logprobs=top_tokens, detokenize=False, flat_logprobs=True
    )
    (reply,) = llm.generate([{"prompt_token_ids": token_ids}], sampling, use_tqdm=False)
    return {
        place: {token: entry.logprob for token, entry in reply.prompt_logprobs[place + 1].items()}
        for passage in passages
        for place in _scored(passage)
    }
