"""How `thrud bench serve` reads set-ups. Measuring is tested beside the servers."""

import json
import subprocess
import sys

import pytest
import yaml

from thrud.tools.common.vllm.setups import RunningServer, parse

CONFIG = """\
model: some/model
attention_backend: THRUD
kv-cache-dtype: fp6_e2m3
speculative-config: {method: dspark, num_speculative_tokens: 7, attention_backend: THRUD}
"""


@pytest.fixture(params=[("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")], ids=str)
def config(request, tmp_path):
    encoding, newline = request.param
    path = tmp_path / "my config.YAML"
    path.write_text(CONFIG, encoding=encoding, newline=newline)
    return parse(str(path))


def test_a_model_runs_on_fp6_and_its_baseline_on_stock_fp8(tmp_path):
    launch = parse("some/model -tp 2 --seed=-1", ["--enforce_eager"])
    common = ["some/model", "-tp", "2", "--seed", "-1", "--enforce-eager"]
    thrud = ["--attention-backend", "THRUD", "--kv-cache-dtype", "fp6_e2m3"]
    assert launch.arguments(tmp_path) == common + thrud
    assert launch.baseline().arguments(tmp_path) == [*common, "--kv-cache-dtype", "fp8"]


def test_a_named_backend_is_left_alone(tmp_path):
    words = ["some/model", "--attention-backend", "TRITON_ATTN"]
    assert parse(" ".join(words)).arguments(tmp_path) == words


def test_a_configs_baseline_keeps_its_drafter_but_not_thrud(config, tmp_path):
    words = config.baseline().with_drafts(3).arguments(tmp_path)
    options = dict(zip(words[::2], words[1::2], strict=True))
    assert yaml.safe_load((tmp_path / "config.yaml").read_text()) == {"model": "some/model"}
    assert options["--kv-cache-dtype"] == "fp8"
    speculation = json.loads(options["--speculative-config"])
    assert speculation == {"method": "dspark", "num_speculative_tokens": 3}


def test_a_folders_variables_reach_its_server_and_thrud_is_off_in_its_baseline(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / ".env").write_text("THRUD_LM_HEAD=fp8\n")
    launch = parse(f"{tmp_path} --seed 3")
    assert launch.arguments(tmp_path)[-2:] == ["--seed", "3"]
    assert launch.environment == {"THRUD_LM_HEAD": "fp8"}
    assert launch.baseline().environment["THRUD_DISABLE"] == "1"


def rate_of(*starts):
    """Each reply has its first token after a second, and 100 more in the next two."""
    from thrud.tools.bench.serve.client import RequestFuncOutput, decode_rate

    timing = {"ttft": 1, "latency": 3, "output_tokens": 101}
    return decode_rate([RequestFuncOutput(start_time=start, **timing) for start in starts])


@pytest.mark.parametrize(("starts", "rate"), [((5, 5), 100), ((5, 7), 50)])
def test_requests_that_take_turns_are_no_faster_than_one(in_vllm, starts, rate):
    assert in_vllm(rate_of, *starts) == rate


def test_zero_drafts_removes_the_drafter_and_some_default_to_ngram(config):
    plain = config.with_drafts(0)
    assert not plain.has("speculative-config")
    assert "ngram" in plain.with_drafts(2).flags["speculative-config"][0]


def test_a_set_ups_name_hides_its_secrets(tmp_path):
    launch = parse("some/model --hf-token hush")
    assert "hush" not in launch.name
    assert "hush" in launch.arguments(tmp_path)
    assert "hush" not in parse("http://me:hush@localhost:1").name


def test_a_url_may_end_in_v1():
    assert parse("http://localhost:1/v1/") == RunningServer(
        "http://localhost:1/v1/", "http://localhost:1"
    )


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["m", "--context", "1K,lots"], "--context takes whole numbers"),
        (["m", "--concurrency", "0"], "--concurrency takes whole numbers from 1"),
        (["absent.yaml"], "absent.yaml"),
        (["m --seed '1"], "No closing quotation"),
        (["m -sc [3]"], "not a JSON object"),
        (["m -sc.method=mtp"], "one JSON object"),
        (["http://localhost:1", "--drafts", "3"], "cannot change a running server"),
        (["m", "--json", "absent/out.json"], "cannot write"),
    ],
)
def test_bad_input_is_one_line_before_any_server_starts(arguments, reason):
    command = [sys.executable, "-m", "thrud", "bench", "serve", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert reason in done.stderr
    assert done.stderr.strip().count("\n") == 0
