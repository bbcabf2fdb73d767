"""Draws a report: accuracy against bytes, and error by layer."""

from pathlib import Path
from typing import Any

from thrud.tools.accuracy.report import Report, Row
from thrud.tools.common.figures import drawing, literal

# Colour-blind readers can tell these apart.
_COLOURS = "#999999", "#e69f00", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#000000"
_MARKERS = {"early": "o", "late": "s", "long": "^"}


def draw(report: Report, path: Path) -> None:
    rows = report.rows[1:]  # The first is the reference.
    colours = {row.name: _COLOURS[index % len(_COLOURS)] for index, row in enumerate(rows)}
    last = report.passages[-1].name
    by_layer = bool(rows[0].scores[last].layer_errors)
    with drawing(path, width=11 if by_layer else 7, height=4.6) as figure:
        from matplotlib.lines import Line2D

        panels = figure.subplots(1, 1 + by_layer, squeeze=False)[0]
        _against_bytes(panels[0], rows, colours)
        markers = [
            Line2D([], [], color="black", marker=_MARKERS[p.name], fillstyle="none", linestyle="")
            for p in report.passages
        ]
        panels[0].legend(markers, [p.name for p in report.passages], frameon=False)
        if by_layer:
            _by_layer(panels[1], rows, colours, last)
        lines = [Line2D([], [], color=colour, linewidth=4) for colour in colours.values()]
        columns = min(len(rows), 6 if by_layer else 4)
        figure.legend(lines, colours, loc="outside lower center", ncols=columns, frameon=False)
        figure.suptitle(literal(f"{report.model} ({report.engine})"))


def _against_bytes(panel: Any, rows: list[Row], colours: dict[str, str]) -> None:
    for row in rows:
        for passage, score in row.scores.items():
            style = {"marker": _MARKERS[passage], "color": colours[row.name], "fillstyle": "none"}
            panel.plot(row.bytes_per_token / 1024, score.mean_kl, ms=8, mew=1.8, **style)
    panel.set(title="Accuracy against bytes", xlabel="cache KiB a token", ylabel="mean KL, nats")
    panel.set_yscale("log", nonpositive="mask")
    panel.grid(alpha=0.25)


def _by_layer(panel: Any, rows: list[Row], colours: dict[str, str], passage: str) -> None:
    drawn = []
    for row in rows:
        errors = row.scores[passage].layer_errors
        if errors not in drawn:  # A quantised head changes no layer.
            drawn.append(errors)
            panel.plot(list(errors), list(errors.values()), marker=".", color=colours[row.name])
    panel.set(
        title=f"Error by layer ({passage})", xlabel="layer", ylabel="attention output, relative L2"
    )
    panel.set_yscale("log", nonpositive="mask")
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.grid(alpha=0.25)
