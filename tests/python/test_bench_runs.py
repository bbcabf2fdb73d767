"""`thrud bench compare`, `plot` and `boards`."""

import json
import shutil
from pathlib import Path

import pytest
from mutations import assert_survives_damage
from typer.testing import CliRunner

from thrud._core.support import gpu_platforms
from thrud.cli import bench_runs, build_app
from thrud.cli.bench import report
from thrud.tools.bench import runs
from thrud.tools.bench.attention.results import PLAIN_READ, Measurement, Results
from thrud.tools.bench.attention.suites import SHORT_CASE
from thrud.tools.bench.boards import scaling
from thrud.tools.bench.linear import session
from thrud.tools.common.results import Run

MACHINE = {"device": "cpu", "hardware": "A $5 $chip", "versions": {"thrud": "0.1.0"}}


def save_attention(path, **times):
    rows = [Measurement("grid", SHORT_CASE, name, "thrud", us) for name, us in times.items()]
    Results(MACHINE, [*rows, Measurement("grid", SHORT_CASE, "fp6", PLAIN_READ, 1.0)]).save(path)
    return path


def bench(*arguments):
    return (
        CliRunner()
        .invoke(build_app(), ["bench", *map(str, arguments)], catch_exceptions=False)
        .stdout
    )


def test_two_runs_are_compared_on_the_cases_that_both_have(tmp_path):
    before = save_attention(tmp_path / "a", fp6=80.0, fp8=10.0, bf16=5.0)
    after = save_attention(tmp_path / "b", fp6=10.0, fp8=20.0, bf16=None)
    found = json.loads(bench("compare", before, after, "--json", "--chart", tmp_path / "c.svg"))
    assert list(found["speedups"].values()) == [8, 0.5]
    assert (found["geometric_mean"], found["unmatched"]) == (pytest.approx(2), 1)
    assert "A $5 $chip, thrud 0.1.0" in (tmp_path / "c.svg").read_text()
    assert "least 0.50x (grid: fp8 32/8 d128 q1 1x1K)" in bench("compare", before, after)


def test_other_benchmarks_are_read_too(tmp_path):
    row = session.Measurement("8x8", 2, 128, "thrud", 3.0, 4.0, 5.0, 1.0)
    Run("thrud bench linear", MACHINE, [row]).save(tmp_path / "a")
    served = {"setup": "m", "concurrency": 2, "context": 64, "drafts": 3, "tokens_per_second": 50}
    document = {"kind": "thrud bench serve", "version": 1, "results": [served]}
    (tmp_path / "b").write_text(json.dumps(document), encoding="utf-8-sig")
    linear, serve = runs.load(tmp_path / "a"), runs.load(tmp_path / "b")
    assert (linear.times, serve.times) == ({"8x8, M = 2": 3}, {"m: 2 x 64, 3 drafts": 20})
    with pytest.raises(ValueError, match="is from thrud bench linear, but"):
        runs.compare(linear, serve)
    bench("plot", tmp_path / "a", "-o", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"kind":\n', "line 2"),
        ("[" * 10**5, "recursion"),
        ('{"kind": "thrud bench serve", "version": 1, "machine": {"versions": null}}', "versions"),
        ('{"kind": "other"}', "not saved by"),
        ('{"kind": "thrud bench linear", "version": 2}', "has version 2"),
        ('{"kind": "thrud bench linear", "version": 1}', "'measurements' is missing"),
        ('{"kind": "thrud bench serve", "version": 1, "results": []}', "no times"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(tmp_path, text, reason):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=rf"run\.json: .*{reason}"):
        runs.load(tmp_path / "run.json")


@pytest.mark.parametrize("name", ["attention", "linear", "serve"])
def test_a_damaged_file_is_printed_or_named(tmp_path, name):
    stored = Path(__file__).parents[1] / f"released/stored/bench_{name}.json"

    def print_all(path):
        bench_runs.compare(path, path)
        if name == "attention":
            report(path)

    assert_survives_damage(print_all, Path(shutil.copy(stored, tmp_path)))


def test_an_estimate_scales_by_sms_and_clock():
    board = scaling.Board("b", "orin", "sm_80", 10, 2e9, 100e9, scaling.H100_TENSOR_RATE)
    sample = scaling.Sample(sm_clocks=1000, flops=10**6)
    assert scaling.bus_estimate(board, "q1", sample, 15_000).over_bus == pytest.approx(3)
    assert scaling.prompt_estimate(board, "", sample, 10**15).seconds == pytest.approx(50)


def test_slower_tensor_cores_add_their_time():
    board = scaling.Board("b", "orin", "sm_80", 1, 1, 1, tensor_rate=1000)
    only_products = scaling.Sample(sm_clocks=1000, flops=1000 * scaling.H100_TENSOR_RATE)
    assert only_products.seconds_on(board) == pytest.approx(only_products.flops / 1000)
    assert scaling.Sample(sm_clocks=1000, flops=0).seconds_on(board) == 1000


def test_each_board_has_a_platform_no_older_than_its_code():
    for board in scaling.BOARDS:
        assert gpu_platforms()[board.platform] >= int(board.code.removeprefix("sm_"))


def test_a_board_is_estimated_only_from_its_own_code():
    def names(kernel):
        return [board.name for board in scaling.boards_that_run(f"cuda {kernel}, fp6 d256")]

    assert names("sm_80 mma.sync") == ["orin", "a100", "rtx4090"]
    assert names("sm_120 mma.sync") == ["spark", "rtx5090"]
    assert names("sm_90 mma.sync") == ["thor", "b200"]
    with pytest.raises(ValueError, match="90@90 for Thor"):
        names("sm_90 wgmma")
