"""`thrud bench serve`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from thrud.cli import choices
from thrud.cli.lists import numbers
from thrud.cli.tables import print_table
from thrud.tools.bench.serve import Result, compare
from thrud.tools.common.prompt import read_prompt
from thrud.tools.common.results import Run, check_destination
from thrud.tools.common.vllm.setups import is_url

_KIND = "thrud bench serve"


def serve(
    setups: Annotated[
        list[str],
        typer.Argument(
            help="Each a model, a config of `thrud serve` or a running server's URL. Quote a model "
            "or config together with its own vLLM flags. Flags after -- go to every server."
        ),
    ],
    *,
    context: Annotated[str, typer.Option(help="Prompt lengths. K is 1,024.")] = "1K,8K",
    concurrency: Annotated[str, typer.Option(help="Numbers of requests at once.")] = "1,8",
    drafts: Annotated[
        str | None, typer.Option(help="Numbers of drafts, such as 0,3. Each restarts the server.")
    ] = None,
    output_tokens: Annotated[int, typer.Option(min=2, help="The length of each reply.")] = 128,
    text: Annotated[Path | None, typer.Option(help="Cut the prompts from this file.")] = None,
    baseline: Annotated[
        bool | None,
        typer.Option(help="Add vLLM's own backend with fp8. The default for a single set-up."),
    ] = None,
    json_file: choices.JsonFile = None,
) -> None:
    """Compare vLLM set-ups: tokens/s, time to first token, acceptance and cache tokens.

    Example: thrud bench serve HuggingFaceTB/SmolLM2-135M-Instruct --context 1K --concurrency 1,4
    """
    flags_start = next((i for i, word in enumerate(setups) if word.startswith("-")), len(setups))
    if flags_start == 0:
        raise ValueError("give a model, a config or a URL before vLLM's flags")
    check_destination(json_file, _KIND, inputs=[text, *setups[:flags_start]])
    measuring = compare(
        setups[:flags_start],
        contexts=numbers("--context", [context], least=1),
        concurrencies=numbers("--concurrency", [concurrency], least=1),
        drafts=() if drafts is None else numbers("--drafts", [drafts], least=0),
        output_tokens=output_tokens,
        text=None if text is None else read_prompt(file=text),
        baseline=baseline,
        flags=setups[flags_start:],
    )
    results: list[Result] = []
    try:
        with Console(stderr=True).status("Starting") as status:
            for result in measuring:
                results.append(result)
                status.update(Text(f"{len(results)} measured, the last on {result.setup}"))
    finally:  # A late failure must not cost the earlier results.
        if results:
            _print(results)
        if results and json_file is not None:
            _save(results, json_file, local=not any(map(is_url, setups[:flags_start])))


def _print(results: Sequence[Result]) -> None:
    """A ratio is to the first set-up that ran the same case."""
    letters = {name: chr(ord("A") + i) for i, name in enumerate({r.setup: 0 for r in results})}
    for name, letter in letters.items():
        print(f"{letter}  {name}")
    firsts: dict[tuple[int, int, int], Result] = {}
    rows = []
    for result in sorted(results, key=_case):
        first = firsts.setdefault(_case(result), result)
        cells = (
            *(f"{number:,}" for number in _case(result)),
            letters[result.setup],
            f"{result.tokens_per_second:,.1f}",
            f"{result.tokens_per_second / first.tokens_per_second:.2f}",
            f"{result.seconds_to_first_token:.3f}",
            "-" if result.acceptance is None else f"{result.acceptance:.0%}",
            "-" if result.cache_tokens is None else f"{result.cache_tokens:,}",
        )
        rows.append(cells)
    header = "context", "requests", "drafts", "set-up", "tokens/s", "ratio", "first token, s"
    print_table((*header, "accepted", "cache tokens"), rows, text_columns=0)


def _case(result: Result) -> tuple[int, int, int]:
    return result.context, result.concurrency, result.drafts


def _save(results: list[Result], path: Path, *, local: bool) -> None:
    machine = {}
    if local:  # A running server may be anywhere.
        import torch

        from thrud.tools.common.machine import describe_machine

        machine = describe_machine(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    Run(_KIND, machine, results).save(path)
