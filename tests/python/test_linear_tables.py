"""The choice of kernel: tables, `thrud tune` and `thrud bench linear`. Not their times."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from linear_harness import assert_product, make_weight
from mutations import assert_survives_damage

import thrud
from thrud._core import linear as linear_module
from thrud._core import linear_table
from thrud._core.linear_table import LinearPlan
from thrud._core.native import WEIGHT_FORMATS
from thrud.cli import main
from thrud.tools.bench.linear import report
from thrud.tools.bench.linear.behind import BehindClock
from thrud.tools.bench.linear.session import Measurement
from thrud.tools.common.linear_shapes import FORMATS, Shape, parse_shapes
from thrud.tools.common.linear_workload import Bench, check_product
from thrud.tools.tuning.search import search

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_tables(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(linear_table.VARIABLE, raising=False)
    linear_table.forget()
    yield
    linear_table.forget()


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `thrud ...`, and gives its exit status or message, and its output."""

    def call(line):
        monkeypatch.setattr(sys, "argv", ["thrud", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return call


def entry(rows, kernel, **more):
    return {"format": "bf16", "n": 24, "k": 16, "rows": rows, "kernel": kernel} | more


def table(*entries, **changes):
    head = {"kind": "thrud tune", "version": 1, "device": linear_table.device_name(CPU)}
    return json.dumps(head | {"entries": entries} | changes, indent=1)


def install(text):
    path = linear_table.users_path(CPU)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def plan(rows, n=24, **options):
    return thrud.linear_plan(n, 16, rows=rows, device="cpu", **options)


@pytest.mark.usefixtures("many_rows_in_torch")
def test_an_entry_serves_the_rows_above_the_one_before():
    install(table(entry(2, "torch"), entry(8, "tiles", blocks=3), entry(40, "tiles")))
    assert [plan(m).wins for m in (1, 2, 3, 8, 40, 41)] == [False, False, True, True, True, False]
    assert plan(3).settings == (3, 0, 0, 0)
    assert [plan(40).measured, plan(41).measured, plan(1, n=25).measured] == [True, False, False]


def test_a_residual_has_its_own_entry_or_else_the_bare_one():
    install(table(entry(1, "torch"), entry(1, "tiles", residual=True), entry(4, "torch")))
    assert plan(1, residual=True).wins
    assert not plan(1).wins
    assert not plan(4, residual=True).wins


def test_an_entry_may_need_a_constant_weight():
    install(table(entry(4, "tiles", needs_constant=True)))
    assert plan(4, constant=True).wins
    assert not plan(4).wins


@pytest.mark.filterwarnings("ignore:.*unknown kernel or format")
def test_the_heuristic_covers_an_unknown_kernel():
    install(table(entry(4, "from-a-later-release", blocks=3)))
    assert plan(4) == plan(4, n=25) == LinearPlan("tiles")


@pytest.mark.usefixtures("many_rows_in_torch")
def test_the_heuristic_leaves_over_16_rows_to_torch():
    assert [plan(16).wins, plan(17).wins] == [True, False]


def test_the_heuristic_keeps_all_16_bit_rows_with_avx2(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    dtypes = torch.bfloat16, torch.float16, torch.float32
    assert [plan(1000, dtype=dtype).wins for dtype in dtypes] == [True, True, False]


def test_a_call_follows_the_table_unless_it_is_row_invariant(monkeypatch):
    install(table(entry(2, "torch")))
    weight, values = make_weight("plain", 24, 16, torch.bfloat16, "cpu")
    in_torch, run = [], linear_module.run_in_torch
    monkeypatch.setattr(
        linear_module, "run_in_torch", lambda x, *rest: (in_torch.append(len(x)), run(x, *rest))
    )
    for m, invariant in (1, True), (2, False), (3, False):
        x = torch.randn(m, 16).bfloat16()
        assert_product(thrud.linear(x, weight, row_invariant=invariant), x, values)
    assert set(in_torch) == {2}


def test_a_table_saved_on_windows():
    install("\ufeff" + table(entry(2, "Torch", format="BF16")).replace("\n", "\r\n"))
    assert plan(2) == LinearPlan("torch", measured=True)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (table(device="NVIDIA B200"), "measured on 'NVIDIA B200'"),
        (table(version=2), "version 2"),
        (table(kind="other"), "not saved by"),
        (table(entries={}), "not a list"),
        (table(7), "not an object"),
        (table({"n": 1}), "'k' is missing"),
        (table(entry(1, "tiles", blocks=-1)), "blocks is -1"),
        (table(entry("1", "tiles")), "rows is '1'"),
        (table()[:-9], "line"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_table_is_refused_by_name_and_kept(text, reason, command):
    path = install(text)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{reason}"):
        plan(1)
    assert str(path) in command("tune --shapes 24x16 --device cpu")[0]
    assert path.read_text() == text


def test_an_unknown_kernel_or_format_is_named():
    for each in entry(1, "tiles."), entry(1, "tiles") | {"format": "fp7"}:
        with pytest.warns(UserWarning, match=r"unknown kernel or format '(tiles\.|fp7)'"):
            linear_table.read(install(table(each)), torch.device("cpu"))


@pytest.mark.filterwarnings("ignore:.*unknown kernel or format")
def test_a_damaged_table_is_one_line_of_error():
    path = install(table(entry(1, "tiles", blocks=3), entry(8, "torch")))
    assert_survives_damage(lambda path: linear_table.read(path, torch.device("cpu")), path)


def test_a_named_table_must_exist(device, tmp_path, monkeypatch):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the variable is for the GPU")
    monkeypatch.setenv(linear_table.VARIABLE, str(tmp_path / "absent.json"))
    with pytest.raises(ValueError, match=r"absent\.json"):
        thrud.linear_plan(24, 16, rows=1, device=device)


def test_the_h100s_table_covers_the_benchmark(monkeypatch):
    monkeypatch.setattr(linear_table, "device_name", lambda device: "NVIDIA H100 80GB HBM3")
    for shape in parse_shapes(["kimi-k3", "qwen3-8b"]):
        for rows in range(1, 17):
            assert thrud.linear_plan(shape.n, shape.k, rows=rows, device="cpu").measured


def test_tuning_adds_to_a_table_that_later_calls_find(device, command):
    for shapes in "24x16", "32x16,32x16:fp8":
        status, output = command(f"tune --shapes {shapes} --rows 1,4 --device {device}")
        assert status == 0
    saved = json.loads(Path(output.split("Saved ")[1].strip()).read_text())
    cases = {(each["format"], each["n"], each["rows"]) for each in saved["entries"]}
    weights = ("bf16", 24), ("bf16", 32), ("fp8", 32)
    assert cases == {(*weight, rows) for weight in weights for rows in (1, 4)}
    assert thrud.linear_plan(24, 16, rows=3, device=device).measured


def test_tuning_reports_in_json(command):
    report = json.loads(command("tune --shapes 24x16 --rows 4 --device cpu --json")[1])
    found = report["measurements"][0]
    assert Path(report["table"]).is_file()
    assert (found["n"], found["k"], found["rows"]) == (24, 16, 4)
    assert found["thrud_wins"] == plan(4).wins


def test_tuning_keeps_whichever_is_faster():
    class ScriptedClock:
        times = iter([1, 2, 2, 1, 2, 3, 2, 1, 2, 1])  # Thrud's and then PyTorch's.

        def time(self, call, rough=False):
            return next(self.times)

    bench = Bench("cpu", "bf16")
    bench.clock = ScriptedClock()
    found = search(bench, Shape(24, 16), [1, 2, 4])
    assert [(key.rows, key.residual, plan.kernel) for key, plan, *_ in found] == [
        (1, False, "tiles"),
        (2, False, "torch"),
        (2, True, "tiles"),
        (4, False, "torch"),
    ]


@pytest.mark.usefixtures("many_rows_in_torch")
def test_the_benchmark_saves_what_it_prints(device, command, tmp_path):
    path = tmp_path / "results.json"
    status, output = command(
        f"bench linear --shapes 40x64,40x64:fp8 --rows 1,17 --device {device} --json {path}"
    )
    assert status == 0
    measurements = json.loads(path.read_text())["measurements"]
    assert [each["kernel"] for each in measurements] == ["thrud", "torch", "thrud", "thrud"]
    assert all(report.line(Measurement(**each)) in output for each in measurements)


def test_behind_a_small_kernel_in_every_format(device, command):
    shapes = ",".join(f"130x144:{format}" for format in FORMATS)
    status, output = command(f"bench linear --shapes {shapes} --rows 2 --behind --device {device}")
    assert status == 0
    assert re.findall(r"^(\w+): of a read", output, re.MULTILINE) == list(FORMATS)
    assert {"plain", *FORMATS} == set(WEIGHT_FORMATS)


def test_the_small_kernels_time_is_taken_off():
    readings, called = iter([2.0, 12.0]), []
    clock = SimpleNamespace(time=lambda call, rough=False: (call(3), next(readings))[1])
    assert BehindClock(clock, "cpu").time(called.append) == 10
    assert called == [3]


def test_the_summary_is_of_plain_weights():
    measurements = [
        Measurement("8x8", 1, 128, "thrud", 1, 2, 4, 0.1),
        Measurement("4096x4096", 2, 32 << 20, "thrud", 10, 20, 10, 9),
        Measurement("8x8:fp8", 1, 64, "thrud", 1, 1, 100, 1),
    ]
    assert next(report.summary(measurements)) == (
        "thrud: speed-up 2.00 (geometric mean of 2), least 1.00 (4096x4096, M = 2); "
        "from 32 MiB up, at least 90.0% (4096x4096, M = 2) of a read"
    )


def test_a_wrong_result_is_never_timed():
    x, weight = torch.randn(2, 16), torch.randn(8, 16)
    with pytest.raises(RuntimeError, match="wrong for 2 rows"):
        check_product("it", 1.05 * x @ weight.T, x, weight)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("tune", "give a model"),
        ("tune --shapes 8x12", "multiple of 8"),
        ("tune --shapes 8x8 --tp 2", "needs a model"),
        ("tune --shapes 8x8 --rows 5000", "1 to 4096"),
        ("bench linear --shapes large", "not like 4096x4096"),
        ("bench linear --dtype fp32", "not bf16 or fp16"),
        ("bench linear --device gpu0", "not cpu, cuda"),
    ],
)
def test_bad_options_are_named(line, reason, command):
    assert reason in command(line)[0]
