"""`thrud bench plot` on results of `thrud bench engine`."""

import pytest
from mutations import assert_survives_damage
from test_bench_runs import MACHINE, bench, save_attention

from thrud.tools.bench.engine import chart
from thrud.tools.bench.engine.plan import Case, Plan
from thrud.tools.bench.engine.results import Results, Start, Timing


@pytest.fixture
def saved(tmp_path):
    """The stock engine did not finish its second case."""
    tokens = {"stock-bf16": 1000, "thrud": 2610}
    plan = Plan("qwen3-8b", tuple(tokens), (Case(1, 1024), Case(8, 1024)))
    starts = [Start(engine, 1.0, count, {}, MACHINE) for engine, count in tokens.items()]
    timings = [Timing("stock-bf16", "1x1K", 6.0, 0.9), Timing("thrud", "1x1K", 4.0, 1.0)]
    Results(plan, starts, [*timings, Timing("thrud", "8x1K", 5.0, 8.0)]).as_run().save(
        tmp_path / "run.json"
    )
    return tmp_path / "run.json"


def test_each_figure_is_a_gain_over_the_first_engine(saved):
    gains = chart.load(saved)
    assert gains.tokens == {"stock-bf16": {"": 1}, "thrud": {"": 2.61}}
    assert gains.decode["thrud"] == pytest.approx({"1x1K": 1.5})
    assert gains.prompt["thrud"] == pytest.approx({"1x1K": 0.9})


@pytest.mark.parametrize("count", [1, 2])
def test_each_run_gets_a_row(saved, tmp_path, count):
    bench("plot", *[saved] * count, "-o", tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    for label in "qwen3-8b on A $5 $chip", "2.61", "1.50", "0.90":
        assert drawn.replace(r"\$", "$").count(f"<!-- {label} -->") == count


def test_a_case_that_a_later_engine_lacks_is_marked(tmp_path):
    figures = {"stock-bf16": {"1x1K": 1.0}, "thrud": {}}
    chart.draw([chart.Gains("", figures, figures, figures)], tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text().count("<!-- not run -->") == 3


def test_only_engines_share_a_chart(saved, tmp_path):
    other = save_attention(tmp_path / "other.json", fp6=1.0)
    with pytest.raises(ValueError, match=r"other\.json: .* thrud bench engine"):
        bench("plot", saved, other, "-o", tmp_path / "chart.svg")


def test_a_damaged_file_is_read_or_named(saved):
    assert_survives_damage(chart.load, saved)
