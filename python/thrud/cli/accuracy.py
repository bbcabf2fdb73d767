"""`thrud accuracy`."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from thrud.cli import choices
from thrud.cli.progress import showing_progress
from thrud.cli.quiet import without_advice_on_int4
from thrud.tools.accuracy.plot import draw
from thrud.tools.accuracy.report import KIND, Report, Request
from thrud.tools.common.figures import check_drawable
from thrud.tools.common.locate import check_model_exists
from thrud.tools.common.results import check_destination, save
from thrud.tools.common.texts import read_documents
from thrud.tools.common.vllm.config import is_config


def accuracy(
    model: Annotated[
        str,
        typer.Argument(help="A Hugging Face model's name or a folder; for vLLM, also a config."),
    ],
    vllm_flags: Annotated[
        list[str] | None, typer.Argument(help="After --, flags for vLLM.", show_default=False)
    ] = None,
    *,
    text: choices.Text = None,
    kv: Annotated[
        list[str] | None,
        typer.Option(help=f"Any of {choices.FORMATS}, with commas. By default the packed ones."),
    ] = None,
    lm_head: Annotated[
        str | None, typer.Option(help="int8 or fp8: adds rows with that head.")
    ] = None,
    tokens: Annotated[int, typer.Option(help="How many tokens each passage scores.")] = 512,
    context: Annotated[
        str | None,
        typer.Option(help="The long passage's length; 0 for none. Default: 8K, or 2K on the CPU."),
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A calibration file for the packed formats.")
    ] = None,
    engine: Annotated[str, typer.Option(help="transformers or vllm.")] = "transformers",
    device: choices.Device = None,
    json_file: choices.JsonFile = None,
    plot: Annotated[Path | None, typer.Option(help="Draw them, as .svg, .png or .pdf.")] = None,
) -> None:
    """Show what each cache format costs a model's predictions.

    Example: thrud accuracy HuggingFaceTB/SmolLM2-135M-Instruct --plot accuracy.svg
    """
    engine = engine.lower()
    _check_engine(engine, model, vllm_flags, device)
    check_destination(json_file, KIND, inputs=[model, text, calibration, plot])
    if plot is not None:
        check_drawable(plot)
    request = Request(
        formats=" ".join(kv or ()).lower().replace(",", " ").split(),
        documents=() if text is None else read_documents(text),
        tokens=tokens,
        context=None if context is None else _length(context),
        lm_head=lm_head and lm_head.lower(),
        calibration=calibration,
    )
    if engine == "vllm":
        report = _with_vllm(model, vllm_flags or [], request)
    else:
        check_model_exists(model)
        from thrud.tools.accuracy import with_transformers

        with without_advice_on_int4(), showing_progress() as progress:
            report = with_transformers.measure(model, request, device=device, progress=progress)
    _print(report)
    if json_file is not None:
        save(json_file, KIND, vars(report) | {"verdicts": report.verdicts()})
    if plot is not None:
        draw(report, plot)


def _check_engine(engine: str, model: str, flags: list[str] | None, device: str | None) -> None:
    if engine not in ("transformers", "vllm"):
        raise ValueError(f"--engine is {engine!r}, but must be transformers or vllm")
    if flags and not flags[0].startswith("-"):
        raise ValueError(f"unexpected {flags[0]!r}; give one model, and formats as --kv fp6,int4")
    if engine == "transformers" and flags:
        raise ValueError("flags after -- need --engine vllm")
    if engine == "transformers" and is_config(model):
        raise ValueError(f"{model} has no model's config.json; a vLLM config needs --engine vllm")
    if engine == "vllm" and device is not None:
        raise ValueError("vLLM chooses its own device; drop --device")


def _length(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,9})(k?)", text.strip().lower())):
        raise ValueError(f"--context takes a number of tokens, such as 3000 or 8K, not {text!r}")
    return int(match[1]) * (1024 if match[2] else 1)


def _with_vllm(model: str, flags: list[str], request: Request) -> Report:
    from thrud.tools.accuracy import with_vllm
    from thrud.tools.common.vllm.setups import Launch, parse

    launch = parse(model, flags)
    if not isinstance(launch, Launch):
        raise ValueError("each format needs its own engine, so give a model or a file, not a URL")
    # vLLM forks, which a thread that redraws the bar would make unsafe.
    with showing_progress(animated=False) as progress:
        return with_vllm.measure(launch, request, progress=progress)


def _print(report: Report) -> None:
    console = Console(highlight=False)
    console.print(Text(f"{report.model} ({report.engine})", "bold"), soft_wrap=True)
    for passage in report.passages:
        table = Table(box=None, padding=(0, 0, 0, 2), pad_edge=False)
        table.add_column("cache", overflow="fold")
        for heading in "bytes\na token", "mean KL", "over\nfp8", "p99 KL", "top-1", "perplexity":
            table.add_column(heading, justify="right", overflow="fold")
        for row in report.rows:
            score = row.scores[passage.name]
            ratio = report.over_fp8(row, passage)
            distances = [
                f"{score.mean_kl:.5f}",
                "-" if math.isnan(ratio) else f"{ratio:.2f}",
                f"{score.p99_kl:.4f}",
                f"{score.top1_agreement:.1%}",
            ]
            if row is report.rows[0]:
                distances = ["-"] * len(distances)
            table.add_row(
                row.name, f"{row.bytes_per_token:,}", *distances, f"{score.perplexity:.3f}"
            )
        console.print(Text(f"\n{passage}", "bold"), table)
    console.print(
        "\nKL (nats a token) and top-1 agreement are with the unquantised cache.",
        *report.notes,
        sep="\n",
    )
    heading = "Verdict, over all passages. An interval holds for text like this, not for any task."
    verdicts = list(map(str, report.verdicts())) or ["None: no smaller format has a KL to compare."]
    console.print(Text(f"\n{heading}", "bold"), *verdicts, sep="\n", soft_wrap=True)
