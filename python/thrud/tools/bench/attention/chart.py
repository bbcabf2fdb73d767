"""Draws Thrud's speed over the fastest peer, for each case of a saved grid."""

import math
from pathlib import Path
from typing import Any

from thrud.tools.bench.attention.cases import Heads
from thrud.tools.bench.attention.report import Times
from thrud.tools.bench.attention.results import Results
from thrud.tools.common.figures import drawing, literal

_COLOURS = "#0072b2", "#e69f00", "#999999", "#009e73"  # Colour-blind readers can tell these apart.


def draw(results: Results, path: Path) -> None:
    """Writes a panel for each head shape and count of query tokens, with a bar for each format."""
    times = Times(results, "grid")
    if not any(times.speedup(case, format) for case in times.cases for format in times.formats):
        raise ValueError("a chart needs results of the grid suite, with peers")

    shapes = list(dict.fromkeys(case.heads for case in times.cases))
    q_lens = sorted({case.q_len for case in times.cases})
    with drawing(path, width=max(4 * len(q_lens), 8), height=2.6 * len(shapes) + 1) as figure:
        panels = figure.subplots(len(shapes), len(q_lens), sharey=True, squeeze=False)
        for heads, row in zip(shapes, panels, strict=True):
            row[0].set_ylabel("speed over the fastest peer")
            for q_len, panel in zip(q_lens, row, strict=True):
                _draw_panel(panel, times, heads, q_len)
        hardware, peers = results.machine["hardware"], ", ".join(results.machine.get("peers", ()))
        figure.suptitle(literal(f"{hardware}. Peers, at their best settings: {peers}"))
        legend = panels[0, 0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=len(times.formats), frameon=False)


def _draw_panel(panel: Any, times: Times, heads: Heads, q_len: int) -> None:
    cases = [case for case in times.cases if (case.heads, case.q_len) == (heads, q_len)]
    width = 0.8 / len(times.formats)
    for index, format in enumerate(times.formats):
        panel.bar(
            [place - 0.4 + (index + 0.5) * width for place in range(len(cases))],
            [times.speedup(case, format) or math.nan for case in cases],
            width,
            color=_COLOURS[index % len(_COLOURS)],
            label=literal(f"Thrud {format} over {times.peer_format(format)} peers"),
        )
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set_xticks(range(len(cases)), [case.batch_label for case in cases], rotation=40)
    panel.set_title(f"{heads}, {q_len} query token{'s' * (q_len > 1)}", fontsize=10)
    panel.yaxis.set_major_formatter("{x:g}x")
