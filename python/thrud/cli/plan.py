"""`thrud plan`."""

import itertools
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from thrud.cli import choices
from thrud.cli.tables import print_table
from thrud.tools.common.results import to_json
from thrud.tools.plan import gpus

if TYPE_CHECKING:
    from thrud.tools.plan import Layers, Report

_RUNS_SHOWN = 3


def plan(
    target: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_CONFIG",
            help="A model's name, folder or config.json, or a config of `thrud serve`.",
        ),
    ],
    *,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"One of {', '.join(gpus.MEMORY)}. By default this machine's, or else H100.",
        ),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Each GPU's memory, such as 80G.")
    ] = None,
    cache_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The cache's memory on each GPU. By default it is estimated."
        ),
    ] = None,
    context: Annotated[
        str | None,
        typer.Option(
            metavar="TOKENS", help="The longest request, such as 128K. By default the model's."
        ),
    ] = None,
    tp: Annotated[
        int | None, typer.Option(metavar="N", help="The number of GPUs, with tensor parallelism.")
    ] = None,
    as_json: choices.AsJson = False,
) -> None:
    """Say whether Thrud serves a model and what it would gain, from its config alone.

    Example: thrud plan HuggingFaceTB/SmolLM2-135M-Instruct --gpu RTX4090 --context 8K
    """
    from thrud.tools import plan as tool

    if tp is not None and tp < 1:
        raise ValueError(f"--tp is {tp}, but must be at least 1")
    sizes = {"--memory": memory, "--cache-memory": cache_memory}
    total, cache = (None if x is None else gpus.parse_bytes(flag, x) for flag, x in sizes.items())
    report = tool.plan(
        target,
        gpu=gpu,
        memory=total,
        cache_memory=cache,
        context=None if context is None else gpus.parse_tokens("--context", context),
        tensor_parallel=tp,
    )
    if as_json:
        print(to_json("thrud plan", vars(report)))
        return
    _print_layers(report)
    if report.served:
        _print_capacity(report)
        _print_estimate(report)
    if report.notes:
        print("", *report.notes, sep="\n")
    if report.command:
        print(f"\nTo run it:\n  {shlex.join(report.command)}")
    elif not report.served:
        print("\nRun it without Thrud.")


def _print_layers(report: "Report") -> None:
    total = sum(len(row.indices) for row in report.layers)
    served = sum(len(row.indices) for row in report.layers if not row.obstacle)
    states = f", and leaves its {report.state_layers} recurrent ones alone" * bool(
        report.state_layers
    )
    print(f"{report.model} ({report.model_type})")
    if not total:
        print("It has no attention layers, so Thrud has nothing to serve.")
        return
    print(f"Thrud serves {served} of its {total} attention layers{states}.\n")
    heads = "query/KV heads" + " on a GPU" * (report.tensor_parallel > 1)
    rows = [
        (
            *(_runs(row.indices), _kind(row), _heads(row)),
            f"no: {row.obstacle}" if row.obstacle else "yes",
        )
        for row in report.layers
    ]
    print_table(("layers", "attention", heads, "served"), rows, text_columns=4)


def _heads(row: "Layers") -> str:
    values = f" (V {row.v_head_dim})" * (row.v_head_dim != row.head_dim)
    return f"{row.q_heads}/{row.kv_heads} of {row.head_dim}{values}"


def _kind(row: "Layers") -> str:
    span = f"window of {row.window:,}" if row.window else row.chunk and f"chunks of {row.chunk:,}"
    return f"{span or 'full'}{', shared cache' * row.shares_cache}"


def _runs(indices: list[int]) -> str:
    """Such as "0-4, 6-10, 12-16, ... (40)"."""
    groups = itertools.groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in groups]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_RUNS_SHOWN]]
    return ", ".join(words) + f", ... ({len(indices)})" * (len(runs) > _RUNS_SHOWN)


def _print_capacity(report: "Report") -> None:
    total, weights, cache = (
        f"{(size or 0) / gpus.GIB:,.1f} GiB"
        for size in (report.gpu_memory, report.weight_bytes, report.cache_memory)
    )
    gpu = f"{'Each' if report.tensor_parallel > 1 else 'The'} {report.gpu or 'GPU'} ({total})"
    print(f"\n{gpu} holds about {weights} of weights and {cache} of cache.")
    print(f"Tokens are counted as vLLM counts them, for requests of {report.context:,}.\n")
    plain = report.tokens["bf16"]
    rows = [
        (
            *(format, f"{report.bytes_per_token[format]:,}", f"{report.tokens[format]:,}"),
            f"{report.tokens[format] / plain:.2f}x" if plain else "-",
        )
        for format in _formats(report)
    ]
    print_table(("format", "bytes a token", "tokens that fit", "against bf16"), rows)


def _print_estimate(report: "Report") -> None:
    print("\nAn estimate, from the bytes read, of a decode step's speed against a bf16 cache:\n")
    formats = _formats(report)[1:]
    rows = [
        (
            f"{step.requests} x {step.context:,}{'' if step.fits_in_bf16 else ' *'}",
            *(f"{step.speedup[format]:.2f}x" for format in formats),
        )
        for step in report.decode_estimate
    ]
    print_table(("requests x tokens", *formats), rows)
    if not all(step.fits_in_bf16 for step in report.decode_estimate):
        print("* does not fit in bf16")


def _formats(report: "Report") -> list[str]:
    return [format for format in report.tokens if format != "fp16"]  # It has bf16's figures.
