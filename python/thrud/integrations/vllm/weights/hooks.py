"""The swaps' part in a worker's start-up, in the order that vLLM calls it."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

import thrud
from thrud._files.calibration_sample import SNIPPET_TOKENS
from thrud.integrations.vllm import banner
from thrud.integrations.vllm.settings import DRAFT_VOCAB, selects_thrud, weight_option
from thrud.integrations.vllm.weights import conversion, drafter, linears, stored_rows
from thrud.integrations.vllm.weights.head import heads
from thrud.integrations.vllm.weights.options import cannot_trim, configure, stale_copy

logger = init_logger("vllm.thrud")

_LABELS = "lm_head", "draft head"


class WeightHooks:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._config = worker.vllm_config
        self._options = configure(self._config)
        self._trials: list[tuple[str, conversion.Trial]] = []
        self._lines: dict[str, str] = {}

    def install(self) -> None:
        worker = self._worker
        thrud.check_device(worker.device)
        worker.thrud_swaps = self._lines
        # The runner's method runs inside the memory pool that sleep mode empties.
        _wrap(worker.model_runner, "load_model", self._loading)
        if self._options.linear:  # Outside that pool, in which no graph can be captured.
            _wrap(worker, "load_model", self._swapping_linears)
        _wrap(worker, "compile_or_warm_up_model", self._warming_up)
        if self._options.head_format or self._options.draft_vocab:
            worker.reload_weights = _refuse_reloading
            worker.sleep = functools.partial(_sleep_keeping_weights, worker.sleep)

    def _loading(self) -> Iterator[None]:
        vocab = self._options.draft_vocab
        with stored_rows.keeping(vocab.tokens) if vocab else contextlib.nullcontext():
            yield
        runner, models = self._worker.model_runner, self._models()
        before = self._allocated_bytes()
        if get_pp_group().is_last_rank:
            self._trim(models)
            if self._options.head_format:
                self._convert(models, self._options.head_format)
        else:
            self._lines["heads"] = "see the last pipeline stage"
        runner.model_memory_usage += self._allocated_bytes() - before  # It sizes the KV cache.

    def _trim(self, models: list[Any]) -> None:
        if vocab := self._options.draft_vocab:
            if len(models) == 1:
                raise cannot_trim(self._config.speculative_config.method, "it has no lm_head")
            drafter.trim(models[1], vocab, self._speculator())
            for head in heads(models[0]).values():
                stored_rows.take(head)  # Frees those of a head that the drafter does not share.
            size = f"{len(vocab.tokens):,} of {vocab.vocab_size:,} tokens"
            default = " (THRUD_DRAFT_VOCAB_SIZE is unset: 32,768 at most)" * vocab.default_size
            self._lines["draft vocab"] = f"{size}{default}, from {vocab.path}"
        elif weight_option(self._config, DRAFT_VOCAB):
            logger.warning("THRUD_DRAFT_VOCAB is unused, since there is no --speculative-config")
            self._lines["draft vocab"] = "nothing was swapped: there is no drafter"

    def _convert(self, models: list[Any], format: str) -> None:
        owners: dict[Any, str] = {}
        for label, model in zip(_LABELS, models, strict=False):
            owners = dict.fromkeys(heads(model).values(), label) | owners
        if not heads(models[0]):
            self._keep(_LABELS[0], "the model has no separate head")
        for head, label in owners.items():
            try:
                self._trials.append(
                    (label, conversion.Trial(head, format, models, self._speculator()))
                )
            except conversion.Kept as reason:
                self._keep(label, str(reason))

    def _swapping_linears(self) -> Iterator[None]:
        yield
        if envs.VLLM_BATCH_INVARIANT:
            line = "nothing was swapped: VLLM_BATCH_INVARIANT keeps vLLM's own kernels"
        else:
            device, timed = self._worker.device, self._options.timed
            with set_current_vllm_config(self._config), torch.no_grad():
                line = linears.swap(self._models(), self._config, device, timed=timed)
            if device.type == "cuda":
                torch.cuda.empty_cache()  # Before the memory for the KV cache is measured.
        self._lines["linear"] = line

    def _warming_up(self) -> Iterator[None]:
        if self._options.head_format:
            with torch.inference_mode():
                self._check_heads()  # Before any graph is captured.
        yield
        self._show_banner()

    def _check_heads(self) -> None:
        """Every rank runs the sample, whether or not it has a head."""
        trials, self._trials = self._trials, []  # The originals end with this call.
        if self._can_run_sample():
            from thrud.integrations.vllm.sample_run import SampleRun

            for _, trial in trials:
                trial.record()
            for _ in SampleRun(self._worker, positions=SNIPPET_TOKENS).steps():
                pass
        for label, trial in trials:
            try:
                kl = trial.judge()
            except conversion.Kept as reason:
                self._keep(label, str(reason))
                continue
            original = "stays with the embedding" if trial.tied else "is freed"
            check = "its error is unchecked" if kl is None else f"KL {kl:.2g} on sample text"
            self._lines[label] = f"{trial.format}; {check}; the original {original}"
            if kl is None:
                logger.warning("Thrud could not check the error of the %s %s", trial.format, label)

    def _can_run_sample(self) -> bool:
        model, parallel = self._config.model_config, self._config.parallel_config
        return (
            isinstance(self._worker.model_runner, GPUModelRunner)
            and model.runner_type == "generate"
            and not (model.is_moe and parallel.data_parallel_size > 1)
            and parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1
        )

    def _show_banner(self) -> None:
        stages = get_pp_group()
        if stages.world_size > 1 and stages.is_last_rank:
            rank = self._config.parallel_config.world_size
            banner.log(self._worker, self._lines.items, rank=rank - 1)
        elif not selects_thrud(self._config):  # Otherwise the lines are in the attention's banner.
            banner.log(self._worker, self._lines.items)

    def _keep(self, label: str, reason: str) -> None:
        logger.warning("Thrud keeps the original %s: %s", label, reason)
        self._lines[label] = f"nothing was swapped: {reason}"

    def _models(self) -> list[Any]:
        runner = self._worker.model_runner
        return [x for x in (runner.get_model(), runner.get_draft_model()) if x is not None]

    def _speculator(self) -> Any:
        return getattr(self._worker.model_runner, "speculator", None)

    def _allocated_bytes(self) -> int:
        if self._worker.device.type != "cuda":
            return 0
        gc.collect()  # A replaced head refers to itself through its weight loader.
        return torch.cuda.memory_allocated(self._worker.device)


def _wrap(owner: Any, name: str, hook: Callable[[], Iterator[None]]) -> None:
    setattr(owner, name, contextlib.contextmanager(hook)()(getattr(owner, name)))


def _refuse_reloading(*args: Any, **kwargs: Any) -> None:
    raise stale_copy("reload_weights")


def _sleep_keeping_weights(sleep: Callable[[int], None], level: int = 1) -> None:
    if level == 2:
        raise stale_copy("the reloading of weights that sleep level 2 needs")
    sleep(level)
