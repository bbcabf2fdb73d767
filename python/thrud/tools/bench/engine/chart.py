"""Draws what each engine gains over the first: tokens that fit, decode speed and prompt speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thrud._files.reading import checked, reading
from thrud.tools.bench.engine.results import KIND, Start, Timing
from thrud.tools.common.figures import drawing, literal
from thrud.tools.common.results import Run

_MOST_RUNS = 8
# Colour-blind readers can tell these apart.
_LEGENDS = {
    "stock-bf16": ("vLLM, 16-bit cache", "#bbbbbb"),
    "stock-fp8": ("vLLM, fp8 cache", "#777777"),
    "thrud": ("Thrud, 6-bit cache", "#56b4e9"),
    "thrud-swaps": ("Thrud, with its linear layers and int8 head too", "#0072b2"),
}

Figures = dict[str, dict[str, float]]  # By engine, and then by case.


@dataclass(frozen=True)
class Gains:
    """Each figure is a multiple of the first engine's, and more is better."""

    title: str
    tokens: Figures
    decode: Figures
    prompt: Figures


def load(path: Path) -> Gains:
    with reading(path):
        run = Run.load(path, [KIND])
        starts = checked(list[Start], run.facts["starts"])
        timings = checked(list[Timing], run.measurements)
        engines = {x.engine for x in starts} | {x.engine for x in timings}
        if unknown := engines - _LEGENDS.keys():
            raise ValueError(f"engine {min(unknown)!r} is not known")
        plan = run.facts["plan"]
        drafts = f", {plan['drafts']} drafts" if plan["drafts"] else ""
        layers = f", {plan['layers']} layers" if plan["layers"] else ""
        return Gains(
            f"{plan['model']}{layers}{drafts} on {run.machine['hardware']}",
            _over_the_first([(x.engine, "", x.cache_tokens) for x in starts]),
            _over_the_first([(x.engine, x.case, 1 / x.step_ms) for x in timings]),
            _over_the_first([(x.engine, x.case, 1 / x.prefill_seconds) for x in timings]),
        )


def _over_the_first(rows: Sequence[tuple[str, str, float]]) -> Figures:
    """Leaves out a case that the first engine did not finish."""
    if not rows or not all(1e-15 < value < 1e15 for *_, value in rows):
        raise ValueError("it has no figures, or one that is not a positive number")
    first = {case: value for engine, case, value in rows if engine == rows[0][0]}
    ratios: Figures = {engine: {} for engine, *_ in rows}
    for engine, case, value in rows:
        if case in first:
            ratios[engine][case] = value / first[case]
    return ratios


def draw(runs: Sequence[Gains], path: Path) -> None:
    """A row of three panels for each run."""
    if len(runs) > _MOST_RUNS:
        raise ValueError(f"a chart holds {_MOST_RUNS} runs, and these are {len(runs)}")
    with drawing(path, width=11, height=0.4 + 2.5 * len(runs)) as figure:
        bars: dict[str, Any] = {}
        for run, row in zip(runs, figure.subfigures(len(runs), squeeze=False).flat, strict=True):
            row.suptitle(literal(run.title), x=0.005, ha="left", fontweight="bold")
            tokens, decode, prompt = row.subplots(1, 3, sharey=True, width_ratios=(1, 3.4, 3.4))
            bars |= _draw_panel(tokens, "Tokens that fit", run.tokens)
            _draw_panel(decode, "Decode speed", run.decode)
            _draw_panel(prompt, "Prompt speed", run.prompt)
        labels = [_LEGENDS[engine][0] for engine in bars]
        figure.legend(bars.values(), labels, loc="outside lower center", ncols=4, frameon=False)


def _draw_panel(panel: Any, title: str, figures: Figures) -> dict[str, Any]:
    """Returns each engine's bars."""
    cases, width, bars = list(next(iter(figures.values()))), 0.9 / len(figures), {}
    for index, (engine, by_case) in enumerate(figures.items()):
        places = [place - 0.45 + (index + 0.5) * width for place in range(len(cases))]
        heights = [by_case.get(case, math.nan) for case in cases]
        bars[engine] = panel.bar(places, heights, width, color=_LEGENDS[engine][1])
        if index:
            panel.bar_label(bars[engine], fmt="{:.2f}", fontsize=9, padding=3, rotation=90)
        for place, case in zip(places, cases, strict=True):
            if case not in by_case:
                panel.text(place, 0.1, "not run", ha="center", rotation=90, fontsize=8)
    panel.axhline(1, color="black", linewidth=0.6)
    panel.set_xticks(range(len(cases)), [_in_words(case) for case in cases], fontsize=9)
    panel.set_title(title, fontsize=11)
    panel.tick_params(bottom=False)
    panel.margins(y=0.27)
    panel.yaxis.set_major_formatter("{x:g}x")
    return bars


def _in_words(case: str) -> str:
    requests, _, context = literal(case).partition("x")
    return f"{requests} request{'s' * (requests != '1')}\nof {context} tokens" if case else ""
