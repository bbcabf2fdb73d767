"""`thrud draft-vocab`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from thrud.cli import choices
from thrud.cli.progress import showing_progress


def draft_vocab(
    model: choices.Model = None,
    *,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file, config folder or preset, to run in vLLM.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("draft_vocab.json"),
    prompts: Annotated[
        Path | None, typer.Option(help="Your own prompts: one a line, or JSON Lines.")
    ] = None,
    replies: Annotated[int, typer.Option(min=1, max=1000, help="Replies to each prompt.")] = 2,
    max_new_tokens: choices.MaxNewTokens = 512,
    temperature: choices.Temperature = 0.8,
    seed: choices.Seed = 0,
    device: choices.Device = None,
    as_json: choices.AsJson = False,
) -> None:
    """Rank the tokens of a model's own replies, for THRUD_DRAFT_VOCAB.

    Example: thrud draft-vocab HuggingFaceTB/SmolLM2-135M-Instruct --out vocab.json
    """
    from thrud.tools.draft_vocab import Sampling, build

    with showing_progress(animated=config is None) as progress:  # vLLM forks.
        report = build(
            model,
            config=config,
            out=out,
            prompts=prompts,
            sampling=Sampling(replies, max_new_tokens, temperature, seed),
            device=device,
            progress=lambda done, total: progress("replies", done / total),
        )
    if as_json:
        print(json.dumps(dataclasses.asdict(report)))
        return
    print(
        f"{report.generated_tokens:,} tokens, {report.distinct_tokens:,} of them distinct, in "
        f"replies to {report.prompts:,} prompts\n\n    size  held-out coverage"
    )
    for size, share in report.coverage.items():
        print(f"{size:>8,}  {share:>17.2%}")
    print(
        f"\nWrote {out}. Name it in THRUD_DRAFT_VOCAB; vLLM then keeps its first 32,768 tokens, "
        "or THRUD_DRAFT_VOCAB_SIZE."
    )
