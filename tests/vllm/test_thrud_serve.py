"""`thrud serve` and Mjolnir's names, on real vLLM."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import engines
import huggingface_hub
import mjolnir_names
import on_a_board
import pytest
import yaml
from child import Stopped

from thrud import serve
from thrud.tools.serve.planning import to_yaml

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@pytest.fixture
def beside_mjolnir(vllm_environment, tmp_path):
    record = tmp_path / "site/mjolnir_kernel-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: mjolnir-kernel\nVersion: 0\n")
    entry = "[vllm.general_plugins]\nmjolnir = mjolnir_names:register\n"
    (record / "entry_points.txt").write_text(entry)
    return {"PYTHONPATH": f"{record.parent}{os.pathsep}{vllm_environment['PYTHONPATH']}"}


@pytest.fixture
def folder(tmp_path):
    model = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    config = engines.SMALL_ENGINE | {
        "model": model,
        "served-model-name": "base",
        "attention-backend": "MJOLNIR",
        "kv-cache-dtype": "fp6_e2m3",
        "kv-cache-dtype-skip-layers": "sliding_window",
        "mamba-cache-mode": "align",
        "chat-template": "/configs/Hub/chat.jinja",
    }
    env = "export MJOLNIR_LM_HEAD='fp8'\r\nMJOLNIR_ATTN_KV_SCALES={configs}/kv_scales/e2m3.json\r\n"
    scales = {
        "format": "mjolnir.kv_scales/1",
        "amax": {"model.layers.0.self_attn.attn": {"k": [9]}},
    }
    folder = tmp_path / "mes réglages/Hub/SmolLM2/E2M3"
    for name, text in {
        "config.yaml": yaml.safe_dump(config),
        ".env": env + "MJOLNIR_PLATFORM=thor\r\nVLLM_KV_CACHE_LAYOUT=HND\r\n",
        "platforms/thor.yaml": "served-model-name: overlaid",
        "../kv_scales/e2m3.json": json.dumps(scales),
        "../../chat.jinja": TEMPLATE,
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def ask_when_ready(process, port, body):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    opener, deadline = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
        time.time() + 600,
    )
    while True:
        assert process.poll() is None
        assert time.time() < deadline
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return json.load(opener.open(request, timeout=300))
        time.sleep(0.5)


def test_mjolnirs_folder_serves_a_chat(folder, vllm_environment, beside_mjolnir, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as reservation:
        port = reservation.getsockname()[1]
    command = [sys.executable, "-m", "thrud", "serve", folder]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = vllm_environment | beside_mjolnir | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"model": "overlaid", "messages": [question], "temperature": 0, "max_tokens": 10}
    with (tmp_path / "log").open("w") as sink:
        output = {"stdout": sink, "stderr": sink}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **output)
    try:
        answer = ask_when_ready(process, port, body)
        process.terminate()
        assert process.wait(120) in (0, -signal.SIGTERM)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log := (tmp_path / "log").read_text())
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert answer["usage"]["prompt_tokens"] < 20, "the model's own template adds a system prompt"
    for part in "scales went unused", "keeps it from loading", "fp6 in 30 layers", "  E2M3\n":
        assert part in log
    assert any("head" in line and "fp8" in line for line in log.splitlines())


def test_vllms_parser_accepts_every_preset(in_vllm, tmp_path):
    environment = {"XDG_CACHE_HOME": str(tmp_path)}
    plans = [serve.plan(name, environment=environment, dry_run=True) for name in serve.presets()]
    for plan in plans:
        plan.options_file.parent.mkdir(parents=True, exist_ok=True)
        plan.options_file.write_text(to_yaml(plan.options))
    parsed = in_vllm(mjolnir_names.parse_commands, [plan.command for plan in plans])
    assert parsed == [("fp6_e2m3", 204800, plan.options["speculative-config"]) for plan in plans]


@pytest.mark.parametrize(
    ("board", "capability", "prefill"),
    [("thor", (11, 0), "cutedsl"), ("spark", (12, 1), "flashinfer")],
)
def test_vllm_takes_a_boards_defaults(in_vllm, tmp_path, board, capability, prefill):
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    plan = serve.plan("qwen3.8-27b-mtp3", platform=board, environment=cache)
    plan.options_file.parent.mkdir(parents=True)
    plan.options_file.write_text(to_yaml(plan.options))
    fallback = plan.environment["THRUD_FALLBACK"]
    assert in_vllm(on_a_board.choices, plan.command, fallback, capability) == (0.8, prefill, True)


def test_mjolnirs_names_work_under_plain_vllm(in_vllm, qwen3):
    env = {"THOR_T5_FALLBACK": "TRITON_ATTN", "MJOLNIR_ATTN_FUSED_DRAFT": "0"}
    env |= {"MJOLNIR_ATTN_BANNER": "0", "THRUD_BANNER": "1", "MJOLNIR_ATTN_CTAS": "40"}
    backends, variables, fused = in_vllm(mjolnir_names.configure, qwen3, env=env)
    assert backends == ["THRUD"] * 3
    assert (variables["THRUD_FALLBACK"], variables["THRUD_BANNER"]) == ("TRITON_ATTN", "1")
    assert all(name.startswith("THRUD") for name in variables)
    assert not fused
    (line,) = [line for line in in_vllm.log.splitlines() if "MJOLNIR_ATTN" in line]
    assert "MJOLNIR_ATTN_BANNER (THRUD_BANNER is set), MJOLNIR_ATTN_CTAS (no meaning" in line


def test_plain_vllm_does_not_mix_the_two_plugins(in_vllm, beside_mjolnir):
    with pytest.raises(Stopped, match=r"both installed.*VLLM_PLUGINS=") as stopped:
        in_vllm(mjolnir_names.load_plugins, env=beside_mjolnir)
    remedy = {"VLLM_PLUGINS": str(stopped.value).split("VLLM_PLUGINS=")[1].split()[0]}
    assert "Thrud" in in_vllm(mjolnir_names.load_plugins, env=beside_mjolnir | remedy)
    theirs = in_vllm(mjolnir_names.load_plugins, env=beside_mjolnir | {"THRUD_DISABLE": "1"})
    assert theirs == "other.Backend"
