"""`thrud bench attention`: its cases, its checks, its arithmetic and its files. Not its times."""

import json
import sys

import pytest
import torch

import thrud
from thrud.cli import main
from thrud.tools.bench.attention import SUITES, Batch, Heads, Options, Results, peers, report, run
from thrud.tools.bench.attention.cases import Case
from thrud.tools.bench.attention.results import PLAIN_READ, Measurement
from thrud.tools.bench.attention.suites import SHORT_CASE
from thrud.tools.common.clocks import HostClock

HEADS = Heads(4, 2, 64)
SMALL = ["--heads", "4/2/64", "--batch", "2x100", "--q", "2", "--device", "cpu"]


def small(device="cpu", **changes):
    options = {"heads": [HEADS], "batches": [Batch.parse("1x300:40+3x100")], "q_lens": [2]}
    return Options(**(options | {"device": device, "formats": ["fp6"], "peers": False} | changes))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `thrud bench ...`, and gives its exit status or message, and its output."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["thrud", "bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture
def made_up():
    """Two cases in which fp6 is 4 times and exactly as fast as the best fp8 peer."""
    results = Results({"device": "cuda", "hardware": "a GPU", "peers": ["fa3", "fi-fa2"]})
    for batch, mine in (("1x1K", 5.0), ("ragged", 20.0)):
        case = Case(HEADS, Batch.parse(batch), 1)
        results.measurements += [
            Measurement("grid", case, "fp6", "thrud", mine),
            Measurement("grid", case, "fp6", PLAIN_READ, 4.0),
            Measurement("grid", case, "fp8", "thrud", 10.0),
            Measurement("grid", case, "fp8", PLAIN_READ, 6.0),
            Measurement("grid", case, "fp8", "fa3", 30.0),
            Measurement("grid", case, "fp8", "fi-fa2", 20.0),
            Measurement("grid", case, "fp8", "xqa-mma", failure="broken"),
            Measurement("grid", case, "bf16", "fa3", 1.0),
        ]
    return results


def test_the_grid_has_48_cases():
    cases = set(SUITES["grid"].cases(Options(), True))
    assert len(cases) == 48
    assert Case(Heads(24, 4, 256), Batch.parse("Ragged"), 8) in cases
    assert Case(HEADS, Batch.parse("ragged"), 1).lengths == (131072, *[2048] * 31)


@pytest.mark.parametrize(("window", "tokens", "pairs"), [(None, 28, 69), (4, 17, 32), (1, 8, 8)])
def test_work_counts_what_the_mask_shows(window, tokens, pairs):
    case = Case(HEADS, Batch.parse("2x10+1x8:2"), 3, window=window)
    assert case.tokens_read == tokens
    assert case.flops == 4 * 4 * 64 * pairs


@pytest.mark.parametrize("window", [[], [50]])
def test_every_suite_is_checked_and_timed(device, window, monkeypatch):
    monkeypatch.setattr(HostClock, "_BURSTS", 1)
    suites = [suite for suite in SUITES if suite != "cliffs"]
    results = run(suites, small(device, formats=["fp6", "fp16"], windows=window))
    assert not report.failures(results)
    mine = [row for row in results.measurements if row.kernel != PLAIN_READ]
    assert len(mine) == 2 * sum(len(SUITES[suite].variants) for suite in suites)
    assert all(row.us > 0 and 0 < row.error < 0.005 for row in mine)
    assert {table.title.split(":")[0] for table in report.tables(results)} == set(suites)


def test_the_shapes_suite_holds_each_head_against_a_plain_read(device, tmp_path):
    assert list(map(str, SUITES["shapes"].cases(Options(), True))) == [
        f"32/4 d{dims} q1 8x32K" for dims in ("96", "192/128", "512")
    ]
    results = run(["shapes"], small(device, heads=[], batches=[Batch.parse("2x100")]))
    assert not report.failures(results)
    sizes = [row.bytes for row in results.measurements if row.kernel == PLAIN_READ]
    assert sizes == [200 * 4 * (channels * 6 // 8 + 4) for channels in (192, 320, 1024)]
    results.save(tmp_path / "run")
    assert Results.load(tmp_path / "run").measurements == results.measurements


@pytest.mark.parametrize(("option", "kernel"), [("spans", "spans"), ("alibi_slopes", "ALiBi")])
def test_a_dropped_mask_is_not_timed(monkeypatch, option, kernel):
    right = thrud.attention
    monkeypatch.setattr(thrud, "attention", lambda *a, **more: right(*a, **more | {option: None}))
    (failure,) = run(["masks"], small()).failures
    assert failure.kernel == f"thrud, with {kernel}"


def test_cliffs_measure_their_bound(device):
    results = run(["cliffs"], small(device, page_sizes=[48], windows=[64]))
    times = report.Times(results, "cliffs")
    assert len(times.cases) == 2
    assert all(times.excess(case, "fp6") > 0 for case in times.cases)


@pytest.mark.parametrize("batch", ["2x100", "1x64:64", "1x300:40+3x100"])
def test_every_setting_of_sdpa_gives_the_right_result(batch):
    results = run(["grid"], small(peers=True, batches=[Batch.parse(batch)]))
    (sdpa,) = (row for row in results.measurements if row.kernel == "sdpa")
    assert [type(time) for time in sdpa.tried.values()] == [float] * 4


def test_on_the_cpu_thrud_and_its_peer_take_turns(monkeypatch):
    order = []

    def noting(name, function):
        return lambda *arguments, **options: (order.append(name), function(*arguments, **options))[
            1
        ]

    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", noting("peer", sdpa))
    monkeypatch.setattr(thrud, "attention", noting("thrud", thrud.attention))
    results = run(["grid"], small(peers=True, batches=[Batch.parse("2x100")]))
    assert order[-6:] == ["thrud", "peer"] * 3
    (own,) = (row for row in results.measurements if row.kernel == "thrud")
    assert report.Times(results, "grid").speedup(own.case, "fp6") == own.peer_us / own.us


@pytest.mark.parametrize("fault", [{"causal": False}, {"k": None, "v": None, "slots": None}])
def test_a_wrong_result_is_not_timed(monkeypatch, fault):
    right = thrud.attention
    monkeypatch.setattr(thrud, "attention", lambda *a, **options: right(*a, **(options | fault)))
    results = run(["grid"], small(append=True, batches=[Batch.parse("1x16K")]))
    (failure,) = results.failures
    assert failure.us is None
    assert "wrong result" in failure.failure


def test_failures_cost_only_their_own_measurements(monkeypatch):
    sdpa = peers.PEERS["sdpa"]

    def settings(caches, case):
        if case.q_len == 1:
            raise RuntimeError("no kernel")
        zeros = [torch.zeros_like(caches.problem.q(case))]
        return {"fast but wrong": lambda: lambda index: zeros} | sdpa.settings(caches, case)

    monkeypatch.setitem(peers.PEERS, "sdpa", sdpa._replace(settings=settings))
    batches = [Batch.parse("60000x1M"), Batch.parse("2x100")]
    results = run(["grid"], small(peers=True, q_lens=[1, 2], batches=batches))
    too_large, peer = report.failures(results)
    assert "60000x1M and 1 more: MemoryError" in too_large
    assert peer == "sdpa bf16 failed at 4/2 d64 q1 2x100: RuntimeError: no kernel"
    timed = {(row.kernel, row.case.q_len): row for row in results.measurements if row.us}
    assert {("thrud", 1), ("thrud", 2), ("sdpa", 2)} < timed.keys()
    assert "wrong result" in timed["sdpa", 2].tried["fast but wrong"]
    assert timed["sdpa", 2].error < 0.01


def test_the_summary_holds_thrud_against_the_best_peer_of_its_kind(made_up):
    rows = {row[0]: row[1:] for row in list(report.tables(made_up))[-1].rows}
    assert rows["fp6 over the best fp8 peer"] == ["2.00x", "1.00x", "4/2 d64 q1 ragged", "2 of 2"]
    assert rows["fp8 over the best fp8 peer"][:2] == ["2.00x", "2.00x"]
    assert rows["fp6 of read"][:2] == ["40%", "20%"]


def test_the_bound_is_the_greater_work_plus_the_fixed_cost():
    few_rows, many_rows = (Case(HEADS, Batch.parse("1x1M"), rows) for rows in (1, 16))
    rates = {"read_bytes_per_us": 100, "matmul_flops_per_us": many_rows.flops / 40}
    results = Results({"device": "cuda"}, **rates)
    for case, us, size in ((SHORT_CASE, 5, 200), (few_rows, 26, 1000), (many_rows, 43, 1000)):
        results.measurements.append(Measurement("cliffs", case, "fp6", "thrud", us, bytes=size))
    times = report.Times(results, "cliffs")
    assert times.fixed_cost("fp6") == 3
    assert [times.excess(case, "fp6") for case in (few_rows, many_rows)] == pytest.approx([2, 1])


def test_saved_results_print_the_same(command, tmp_path):
    file = tmp_path / "results.json"
    status, printed = command("attention", *SMALL, "--kv", "FP6,fp8", "--json", file)
    assert status == 0
    assert "fp8 over the best bf16 peer" in printed
    assert json.loads(file.read_text())["machine"]["versions"]["torch"] == torch.__version__
    assert list(tmp_path.iterdir()) == [file]
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        copy = tmp_path / encoding
        copy.write_text(file.read_text(), encoding, newline="\r\n")
        assert command("report", copy) == (0, printed)


def test_a_model_gives_its_own_shapes(command, tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "gemma2", "num_hidden_layers": 4, "sliding_window": 32}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = "--model", tmp_path, "--batch", "1x64", "--q", "1", "--kv", "fp6", "--no-peers"
    status, _ = command("attention", *options, "--tp", "2", "--json", tmp_path / "run")
    cases = {str(row.case) for row in Results.load(tmp_path / "run").measurements}
    assert (status, cases) == (0, {"4/1 d64 q1 1x64", "4/1 d64 q1 1x64 window 32"})

    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 1000}))
    assert "no layer to time: Thrud cannot serve head" in command("attention", *options)[0]
    assert "drop --heads" in command("attention", *options, "--heads", "8/2/64")[0]


def test_the_chart(command, made_up, tmp_path):
    pytest.importorskip("matplotlib")
    made_up.save(tmp_path / "results.json")
    assert command("report", tmp_path / "results.json", "--chart", tmp_path / "a.svg")[0] == 0
    assert "Thrud fp6 over fp8 peers" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--heads", "7/2/64"], "multiple of the KV heads"),
        (["--heads", "8/2/72"], "head_dim 72"),
        (["--heads", "8/2/64/72"], "v_head_dim 72"),
        (["--heads", "d128"], "such as 32/8/128"),
        (["--batch", "0x1K"], "such as 8x32K"),
        (["--q", "200"], "200 query tokens do not fit"),
        (["--q", "one"], "--q takes whole numbers"),
        (["--window", "0"], "window must be at least 1"),
        (["--page-size", "20"], "page_size 20"),
        (["--kv", "fp7"], "'fp7' is not supported"),
        (["--suite", "all"], "suite 'all' is not known"),
        (["--threads", "0"], "threads must be"),
        (["--device", "gpu"], "not cpu, cuda"),
        (["--platform", "sse"], "portable, avx2, avx512 or avx512vbmi"),
        (["--json", "/no/such/folder/a.json"], "not a writable folder"),
    ],
)
def test_bad_options_are_refused_before_measuring(command, arguments, message):
    status, printed = command("attention", *SMALL, *arguments)
    assert message in status
    assert not printed


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"kind"', '"sort"', "not saved by"),
        ('"hardware"', '"gear"', "'hardware' is missing"),
        ('"us": 5.0', '"us": 0', "a time is 0"),
        ('"suite": "grid"', '"suite": "other"', "'other' is not known"),
        ("[", "(", "Expecting value"),
    ],
)
def test_bad_files_are_refused(command, made_up, tmp_path, old, new, message):
    file = tmp_path / "results.json"
    made_up.save(file)
    file.write_text(file.read_text().replace(old, new))
    status, _ = command("report", file)
    assert str(file) in status
    assert message in status
