"""Compares cache formats on a transformers model.

Each format gets a twin of the model that shares its weights. All read the text in step, a chunk at
a time, so only one chunk's logits ever exist.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

import thrud
from thrud._files.calibration_file import open_file
from thrud.integrations.common.layers import head_bytes
from thrud.integrations.transformers.attention import STORAGE
from thrud.integrations.transformers.calibration import max_positions
from thrud.integrations.transformers.weights import QuantizedHead
from thrud.tools.accuracy import nvfp4, scaled_fp8
from thrud.tools.accuracy.report import (
    NVFP4,
    SCALED_FP8,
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
from thrud.tools.common.checkpoint import load_config, load_model, load_tokenizer
from thrud.tools.common.devices import choose_device

CHUNK_TOKENS = 256

_USUAL_CONTEXT = {"cpu": 2048, "cuda": 8192}


def measure(
    name: str, request: Request, *, device: str | None = None, progress: Progress = lambda *_: None
) -> Report:
    """`name` is a hub name or a folder."""
    place = choose_device(device)
    if request.calibration is not None:
        open_file(request.calibration)  # A damaged file need not wait for the weights.
    config = load_config(name).get_text_config(decoder=True)
    tokenizer = load_tokenizer(name)
    token_ids, passages = request.passages(
        tokenizer, positions=max_positions(config), usual_context=_USUAL_CONTEXT[place.type]
    )
    progress("loading", 0)
    stock = load_model(name, place).eval()
    if getattr(config, "attn_logit_softcapping", None):
        stock.set_attn_implementation("eager")  # SDPA would leave the cap out.

    progress("calibrating", 0)
    notes: list[str] = []
    try:
        twins = dict(_twins(stock, tokenizer, request, notes))
        storages = _storages(twins[STOCK_FP8])
        if all(storage.head_dim % nvfp4.BLOCK == 0 for storage in storages.values()):
            twins[NVFP4] = nvfp4.simulate(twin(stock), storages)
        scores = compare(stock, twins, token_ids, passages, watch=storages, progress=progress)
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"{place} is full; try a shorter --context, or fewer --kv") from error

    channels = _token_bytes(twins[STOCK_FP8])  # It has a byte for each.
    rows = [Row(UNQUANTISED, channels * stock.dtype.itemsize, scores[UNQUANTISED])]
    for label, model in twins.items():
        size = nvfp4.token_bytes(channels) if label == NVFP4 else _token_bytes(model)
        rows.append(Row(label, size, scores[label]))
    dtype = str(stock.dtype).removeprefix("torch.")
    return Report(name, f"transformers, {dtype} on {place}", passages, rows, notes)


def twin(model: Any) -> Any:
    """A copy of a model that takes no memory for weights."""
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared)


@torch.no_grad()
def compare(
    stock: Any,
    twins: Mapping[str, Any],
    token_ids: Sequence[int],
    passages: Sequence[Passage],
    *,
    watch: Mapping[str, object] | None = None,
    progress: Progress = lambda *_: None,
) -> dict[str, dict[str, Score]]:
    """Scores by model and passage. The keys of `watch` name the attention modules to compare."""
    models = {UNQUANTISED: stock, **twins}
    scores: dict[str, dict[str, Score]] = {label: {} for label in models}
    text = torch.tensor(token_ids, device=stock.device)
    done, total = 0, len(models) * sum(passage.context for passage in passages)
    for passage in passages:
        readers = {label: _Reader(model, list(watch or ())) for label, model in models.items()}
        tallies = {label: Tally() for label in models}
        for first, last, scored in _chunks(passage):
            for label, reader in readers.items():
                progress(f"{passage.name}: {label}", done / total)
                done += last - first
                rounded, outputs = reader.read(text[first:last], passage.start + first, scored)
                if label == UNQUANTISED:
                    exact, exact_outputs = rounded, outputs
                if scored:
                    same_top = exact.argmax(dim=-1) == rounded.argmax(dim=-1)
                    next_token = rounded.gather(1, text[first + 1 : last + 1, None])[:, 0]
                    tallies[label].add(exact, rounded, same_top, next_token)
                    tallies[label].add_layers(exact_outputs, outputs)
        for label, tally in tallies.items():
            scores[label][passage.name] = tally.score()
    return scores


class _Reader:
    """One model part-way through a passage."""

    def __init__(self, model: Any, watched: Sequence[str]) -> None:
        self._model = model
        self._watched = [model.get_submodule(name) for name in watched]
        self._cache: dict[str, Cache] = {}  # The argument's name varies by release and model.

    def read(self, token_ids: Tensor, start: int, scored: bool) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns the log-probabilities, and what each watched layer's attention gave."""
        attended = {}

        def keep(module: Any, inputs: object, output: Any) -> None:
            attended[module.layer_idx] = (
                output[0] if isinstance(output, tuple) else output
            ).clone()

        hooks = [module.register_forward_hook(keep) for module in self._watched]
        positions = torch.arange(start, start + len(token_ids), device=token_ids.device)
        try:
            outputs = self._model(
                input_ids=token_ids[None],
                position_ids=positions[None],
                use_cache=True,
                logits_to_keep=0 if scored else 1,
                **self._cache,
            )
        finally:
            for hook in hooks:
                hook.remove()
        self._cache = {key: value for key, value in outputs.items() if isinstance(value, Cache)}
        return outputs.logits[0].float().log_softmax(dim=-1), attended


def _chunks(passage: Passage) -> Iterator[tuple[int, int, bool]]:
    unscored = passage.context - passage.scored
    for begin, end, scored in ((0, unscored, False), (unscored, passage.context, True)):
        for first in range(begin, end, CHUNK_TOKENS):
            yield first, min(first + CHUNK_TOKENS, end), scored


def _twins(
    stock: Any, tokenizer: Any, request: Request, notes: list[str]
) -> Iterator[tuple[str, Any]]:
    def on(format: str, lm_head: str | None = None) -> Any:
        file = request.calibration if thrud.is_packed(format) else None
        return thrud.enable(
            twin(stock), format, tokenizer=tokenizer, calibration=file, lm_head=lm_head
        )

    chosen = request.formats or ["bf16", *filter(thrud.is_packed, thrud.formats())]
    for format in thrud.formats():
        if format in chosen or format == STOCK_FP8:
            yield format, on(format)
        if format == STOCK_FP8:
            scaled = on(format)
            scaled_fp8.set_scales(scaled, scaled_fp8.sample_peaks(stock, tokenizer))
            yield SCALED_FP8, scaled
    if request.lm_head is None:
        return
    head = None
    for format in dict.fromkeys(["bf16", *chosen]):
        model = on(format, request.lm_head if head is None else None)
        if head is not None:
            model.set_output_embeddings(head)  # One copy serves them all.
        head = model.get_output_embeddings()
        if not isinstance(head, QuantizedHead):
            notes.append(f"There are no rows for an {request.lm_head} head: Thrud keeps this one.")
            return
        yield with_head(format, request.lm_head), model


def _storages(model: Any) -> dict[str, Any]:
    return {name: getattr(m, STORAGE) for name, m in model.named_modules() if hasattr(m, STORAGE)}


def _token_bytes(model: Any) -> int:
    own = {id(s): s for s in _storages(model).values()}  # Layers may share K and V.
    return sum(s.kv_heads * head_bytes(s.format, s.head_dim, s.v_head_dim) for s in own.values())
