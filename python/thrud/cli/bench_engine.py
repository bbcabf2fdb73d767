"""`thrud bench engine`."""

import importlib.util
import json
from typing import Annotated

import typer

from thrud.cli import choices
from thrud.cli.lists import items, list_option
from thrud.cli.tables import print_table
from thrud.tools.bench.engine import session
from thrud.tools.bench.engine.plan import ENGINES, MODELS, Case, Plan
from thrud.tools.bench.engine.results import KIND, Results
from thrud.tools.common.results import check_destination

_CASES = "1x1K,1x32K,8x32K,64x2K"
_KERNELS_SHOWN = 16
_NAME_WIDTH = 72


def engine(
    model: Annotated[str, typer.Argument(help=f"{' or '.join(MODELS)}.")],
    *,
    engines: Annotated[
        list[str] | None,
        list_option("--engines", "thrud,...", f"By default all of {', '.join(ENGINES)}."),
    ] = None,
    cases: Annotated[
        list[str] | None,
        list_option("--cases", "8x32K,...", f"Requests x tokens of context. By default {_CASES}."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, max=96, help="Decode steps to time.")] = 64,
    drafts: Annotated[int, typer.Option(min=0, max=8, help="Tokens that MTP drafts.")] = 0,
    layers: Annotated[int | None, typer.Option(min=1, help="Shorten the model to this.")] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="List the kernels of a step of the first case.")
    ] = False,
    options: Annotated[str, typer.Option(help="More arguments of vllm.LLM, as JSON.")] = "{}",
    json_file: choices.GrowingJsonFile = None,
) -> None:
    """Time decode steps and prefill of whole vLLM engines, on a model's shape with random weights.

    Example: thrud bench engine qwen3-8b --engines stock-fp8,thrud-swaps --cases 1x1K,8x32K
    """
    names = tuple(dict.fromkeys(items(engines) or ENGINES))
    wanted = tuple(dict.fromkeys(map(Case.parse, items(cases or [_CASES]))))
    plan = Plan(model.lower(), names, wanted, steps, drafts, layers, profile, _object(options))
    check_destination(json_file, KIND)
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError(name="vllm")
    for results in session.run(plan):
        if json_file:
            results.as_run().save(json_file)
    _print(results)
    if results.failures:
        failures = (f"{name} failed: {reason}" for name, reason in results.failures.items())
        raise ChildProcessError("; ".join(failures))


def _object(text: str) -> dict[str, object]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ValueError(f"--options is {text!r}, which is not a JSON object")
    return options


def _print(results: Results) -> None:
    if not results.starts:
        return
    print(f"{results.plan.model} on {results.starts[0].machine['hardware']}\n")
    order = [str(case) for case in results.plan.cases]
    rows = []
    for timing in sorted(results.timings, key=lambda x: order.index(x.case)):
        ratio = results.speed_up(timing)
        step = f"{timing.step_ms:.2f}", f"{ratio:.2f}" if ratio else "-"
        rows.append([timing.case, timing.engine, *step, f"{timing.prefill_seconds:.3f}"])
    print_table(["case", "engine", "step, ms", "speed-up", "prefill, s"], rows, text_columns=2)
    for start in results.starts:
        print(
            f"\n{start.engine}: {start.cache_tokens:,} cache tokens, {start.seconds:.0f} s to start"
        )
        for label, line in start.swaps.items():
            print(f"  {label}: {line}")
        if kernels := [x for x in results.kernels if x.engine == start.engine][:_KERNELS_SHOWN]:
            rows = [[x.name[:_NAME_WIDTH], f"{x.calls:g}", f"{x.us:.0f}"] for x in kernels]
            print_table(["kernel", "calls", "us"], rows)
