"""Gathers a model's replies, and writes the ranking of their tokens."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from thrud._files import draft_vocab_file
from thrud._files.outputs import check_output, write_output
from thrud.tools.draft_vocab.prompts import read_prompts
from thrud.tools.draft_vocab.ranking import held_out_coverage, rank
from thrud.tools.draft_vocab.replies import Sampling, from_transformers, from_vllm


@dataclass(frozen=True)
class Report:
    model: str
    prompts: int
    generated_tokens: int
    distinct_tokens: int
    coverage: dict[int, float]  # Held out, by size.


def build(
    model: str | None = None,
    *,
    out: Path,
    config: Path | None = None,
    prompts: Path | None = None,
    sampling: Sampling | None = None,
    device: str | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Report:
    """Runs `model` in transformers, or `config`, as `thrud serve` takes it, in vLLM."""
    check_output(out, draft_vocab_file.KIND, inputs=[config, prompts])
    documents, sampling = read_prompts(prompts), sampling or Sampling()
    if model is not None and config is None:
        replies = from_transformers(model, documents, sampling, device, progress)
    elif config is not None and model is None and device is None:
        replies = from_vllm(config, documents, sampling, progress)
    else:
        raise ValueError("give either a model (with --device if you like) or --config")

    tokenizer = replies.tokenizer
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    total: Counter[int] = Counter()
    for counts in replies.counts_by_prompt:
        total.update(counts)
    vocab_size = max(len(tokenizer), max(total) + 1)
    coverage = held_out_coverage(replies.counts_by_prompt, special, vocab_size)
    report = Report(replies.model, len(documents), total.total(), len(total), coverage)
    ranking = rank(total, special, vocab_size)
    content = draft_vocab_file.encode(ranking, model=report.model, notes=asdict(report))
    write_output(out, content, draft_vocab_file.KIND)
    return report
