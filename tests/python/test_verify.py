"""`thrud verify` passes on this machine, and fails on each kind of wrong result."""

import json
import math
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import thrud
from thrud.cli import build_app
from thrud.tools import verify
from thrud.tools.common.linear_shapes import FORMATS


def command(*arguments):
    return CliRunner().invoke(build_app(), ["verify", *arguments], catch_exceptions=False)


@pytest.fixture
def one_head_dim(monkeypatch):
    monkeypatch.setattr(thrud, "head_dims", lambda format: (64,))


@pytest.mark.usefixtures("one_head_dim")
def test_every_format_passes(device):
    result = command("--device", device, "--no-speed", "--json")
    report = json.loads(result.stdout)
    assert not [check for check in report["checks"] if check["failure"]]
    assert result.exit_code == 0
    assert {check["format"] for check in report["checks"]} == {*thrud.formats(), *FORMATS}
    assert report["machine"]["versions"]["thrud"] == thrud.__version__


@pytest.mark.usefixtures("one_head_dim")
def test_it_prints_speed_and_the_machine(device):
    result = command("--device", device, "--kv", "FP6")
    assert result.exit_code == 0
    for part in "of a plain read", "fp6 24/4 d256 q1", ":fp8", "hardware", "Passed all":
        assert part in result.stdout


@pytest.mark.usefixtures("one_head_dim")
def test_an_ignored_option_fails_its_own_check(monkeypatch):
    attention = thrud.attention

    def forgetful(*arguments, **options):
        kept = {"q", "cache", "page_table", "seq_lens", "q_starts", "return_lse"}
        return attention(*arguments, **{k: v for k, v in options.items() if k in kept})

    monkeypatch.setattr(thrud, "attention", forgetful)
    checks = verify.run("cpu", ["fp6"]).checks
    wrong = {check.feature for check in checks if check.failure} - {"batch invariance"}
    masks = {"non-causal", "window", "window ahead", "attention chunk", "spans", "tree mask"}
    assert wrong == {*masks, "ALiBi", "soft cap", "sinks", "append in the call"}


def test_narrow_wide_and_unequal_heads_pass(device, monkeypatch):
    monkeypatch.setattr(thrud, "head_dims", lambda format: (32, 80, 512))
    report = verify.run(device, ["fp8", "k6v4"])
    assert not report.failures
    assert {check.case for check in report.checks} == {"d32", "d80", "d512", "d512/80", "weights"}


@pytest.mark.usefixtures("one_head_dim")
def test_a_lost_value_gain_fails_its_own_check(monkeypatch):
    fit = thrud.Calibration.fit
    monkeypatch.setattr(thrud.Calibration, "fit", lambda q, k, v: fit(q, k))
    checks = verify.run("cpu", ["fp6"]).checks
    assert [check.feature for check in checks if check.failure] == ["value gain"]


@pytest.mark.usefixtures("one_head_dim")
@pytest.mark.parametrize("factor", [1.03, math.nan])
def test_a_wrong_result_is_shown_and_exits_with_1(monkeypatch, factor):
    attention, linear = thrud.attention, thrud.linear

    def spoiled(*arguments, **options):
        result = attention(*arguments, **options)
        (result[0] if isinstance(result, tuple) else result)[-1] *= factor
        return result

    monkeypatch.setattr(thrud, "attention", spoiled)
    monkeypatch.setattr(thrud, "linear", lambda *a, **k: linear(*a, **k) * factor)
    result = command("--device", "cpu", "--kv", "fp8")
    assert result.exit_code == 1
    rows = result.stdout.partition("For a bug")[0].splitlines()[1:]
    right = [row.split("  ")[0] for row in rows if "%" in row]
    assert right == ["overlapped"]
    assert "FAILED" in result.stdout


def test_a_pass_shows_no_warning_and_no_large_error():
    code = "import thrud; from thrud import cli; thrud.head_dims = lambda format: (64,); cli.main()"
    words = ["verify", "--kv", "int4", "--no-speed"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.returncode == 0
    assert "int4" not in done.stderr
    assert max(map(float, re.findall(r"([\d.]+)%", done.stdout))) <= 1


def test_a_gpu_that_torch_cannot_use_does_not_pass(monkeypatch):
    gpu = verify.platforms.Detection(None, "device", "Orin")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(verify.platforms, "first_gpu", lambda: gpu)
    with pytest.raises(ValueError, match="cannot use the Orin"):
        verify.run()
