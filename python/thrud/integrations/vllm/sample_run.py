"""Runs the calibration sample through a worker, in steps like those that the scheduler sends.

Only real steps reach a drafter, a later pipeline stage or a linear-attention state as a request
would. Every rank derives the same steps from the configuration, so none is left waiting.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.math_utils import round_up
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu import warmup
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

import thrud
from thrud._files.calibration_sample import Snippet, calibration_sample
from thrud.integrations.common.layers import PAGE_UNIT
from thrud.integrations.common.recorder import Placement
from thrud.integrations.vllm.settings import OWN_TOKENS

_MOST_SNIPPETS_A_STEP = 8


class SampleRun:
    def __init__(self, worker: Any, *, positions: int | None = None) -> None:
        """The snippets lie below `positions`, or anywhere in the model's context."""
        self._worker = worker
        self._runner = runner = worker.model_runner
        config = worker.vllm_config
        draft_slots = getattr(config.speculative_config, "max_num_new_slots_for_drafting", 0)
        drafted = config.num_lookahead_tokens + draft_slots + 1
        longest = runner.max_num_tokens - draft_slots
        served = max(config.model_config.max_model_len - drafted, 1)
        sample = _sample(config, min(served, positions or served))
        self._snippets = [Snippet(snippet.token_ids[:longest], snippet.start) for snippet in sample]
        length = len(self._snippets[0].token_ids)

        self._page_sizes: list[int] = runner.block_tables.block_sizes
        self._group_pages = [
            max(len(self._columns(snippet, group)) for snippet in self._snippets)
            for group in range(len(self._page_sizes))
        ]
        extensible = getattr(runner, "extensible_kv_cache", None)
        pages = runner.kv_cache_config.num_blocks
        pages = min(pages, extensible.warmup_committable_blocks) if extensible else pages
        self.batch: int = min(
            _MOST_SNIPPETS_A_STEP,
            runner.max_num_reqs,
            max(1, runner.max_num_tokens // (length + drafted)),
            (pages - 1) // sum(self._group_pages),
        )
        if self.batch == 0:
            raise thrud.UnsupportedError(
                f"Thrud calibrates in {sum(self._group_pages) + 1} KV cache blocks, but there are "
                f"only {pages}. Raise --gpu-memory-utilization or --kv-cache-memory-bytes."
            )
        self._pages = 1 + self.batch * sum(self._group_pages)
        if extensible:
            extensible.commit(self._pages)
        self.span: int = round_up(length + drafted, PAGE_UNIT)  # A snippet and its drafts.
        self.tokens = length * len(self._snippets)

    def steps(self) -> Iterator[Placement]:
        """Yields each step's placement, and runs that step when asked for the next."""
        self._clear_pages()
        with self._unobserved(), self._without_graphs():
            for first in range(0, len(self._snippets), self.batch):
                step, placement = self._schedule(self._snippets[first : first + self.batch])
                yield placement
                self._worker.execute_model(step)
                self._worker.sample_tokens(None)
                torch.accelerator.synchronize()  # vLLM reuses its staging buffers.
                finish = SchedulerOutput.make_empty()
                finish.finished_req_ids = set(step.num_scheduled_tokens)
                self._worker.execute_model(finish)

    def page_size(self, layer_name: str) -> int:
        groups = zip(self._runner.kv_cache_config.kv_cache_groups, self._page_sizes, strict=True)
        return next(size for group, size in groups if layer_name in group.layer_names)

    def _clear_pages(self) -> None:
        """A snippet has no past, so a state or an unpacked layer must read zeros in its place."""
        blocks = self._runner.kv_cache_config.num_blocks
        for layer in self._worker.vllm_config.compilation_config.static_forward_context.values():
            memory = getattr(layer, "kv_cache", ())
            for tensor in [memory] if isinstance(memory, torch.Tensor) else memory:
                tensor[: self._pages * max(1, len(tensor) // blocks)].zero_()

    @contextlib.contextmanager
    def _without_graphs(self) -> Iterator[None]:
        """A replayed step would not pass through Python, where the sample is recorded."""
        owners = filter(None, [self._runner, self._runner.speculator])
        managers = [
            manager
            for owner in owners
            for manager in vars(owner).values()
            if isinstance(manager, CudaGraphManager) and manager._graphs_captured
        ]
        for manager in managers:
            manager._graphs_captured = False
        yield
        for manager in managers:
            manager._graphs_captured = True

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """Hides the sample from KV connectors, expert balancing and drafters that learn."""
        runner = self._runner
        # Adaptive verification has no cost model until graphs have been captured.
        fixed_drafts = getattr(warmup, "_fixed_draft_counts", contextlib.nullcontext)
        runner.kv_connector.set_disabled(True)
        with runner.eplb.suppress(), fixed_drafts(runner):
            yield
        runner.kv_connector.set_disabled(False)
        if hasattr(runner.speculator, "reset_state"):
            runner.speculator.reset_state()

    def _columns(self, snippet: Snippet, group: int) -> range:
        """The columns of a group's page table that the snippet touches. The others stay null."""
        cache_group = self._runner.kv_cache_config.kv_cache_groups[group]
        end = warmup._warmup_block_counter(self._runner)(
            snippet.start + len(snippet.token_ids),
            getattr(cache_group, "kv_cache_spec", cache_group),  # A spec before vLLM 0.35.
        )
        # Linear attention reads its state from the page of the token before.
        return range(min(max(snippet.start - 1, 0) // self._page_sizes[group], end - 1), end)

    def _schedule(self, snippets: Sequence[Snippet]) -> tuple[SchedulerOutput, Placement]:
        step = SchedulerOutput.make_empty()
        config = self._worker.vllm_config
        step.num_spec_tokens_to_schedule = getattr(
            config, "num_scheduled_spec_tokens", config.num_speculative_tokens
        )
        owners, origins = [-1] * self._pages, [0] * self._pages
        # A page serves one group throughout, so no state is read from another kind's bytes.
        free = 1
        for index, snippet in enumerate(snippets):
            tables = []
            for group, page_size in enumerate(self._page_sizes):
                columns = self._columns(snippet, group)
                tables.append([0] * columns.start + list(range(free, free + len(columns))))
                for page, column in enumerate(columns, free):
                    owners[page], origins[page] = index, column * page_size - snippet.start
                free += self._group_pages[group]
            name = f"_thrud_calibration_{index}_"
            step.scheduled_new_reqs.append(_request(name, snippet, tuple(tables)))
            step.num_scheduled_tokens[name] = len(snippet.token_ids)
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        device = self._runner.device
        return step, Placement(*(torch.tensor(x, device=device) for x in (owners, origins)))


def _sample(config: VllmConfig, positions: int) -> list[Snippet]:
    model, extra = config.model_config, config.additional_config
    tokenizer = cached_tokenizer_from_config(model)
    return calibration_sample(
        vocab_size=model.get_vocab_size(),
        max_positions=positions,
        encode=None if tokenizer is None else tokenizer.encode,
        own_tokens=extra.get(OWN_TOKENS) if isinstance(extra, dict) else None,
    )


def _request(name: str, snippet: Snippet, tables: tuple[list[int], ...]) -> NewRequestData:
    tokens = [0] * snippet.start + snippet.token_ids
    return NewRequestData(
        req_id=name,
        prompt_token_ids=tokens,
        prefill_token_ids=tokens,
        num_computed_tokens=snippet.start,
        block_ids=tables,
        sampling_params=SamplingParams(temperature=0, max_tokens=2),
        pooling_params=None,
        mm_features=[],
        lora_request=None,
    )
