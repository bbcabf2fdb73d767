"""`thrud serve` up to the moment that vLLM starts. tests/vllm/test_thrud_serve.py goes on."""

import inspect
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from thrud import serve
from thrud._files import settings as files
from thrud._files.mjolnir import names
from thrud.cli import build_app
from thrud.integrations.vllm import settings
from thrud.tools.common import platforms
from thrud.tools.serve.variables import VARIABLES

CONFIG = """\
model: some/model
attention-backend: MJOLNIR
kv-cache-dtype: fp6_e2m3
max-model-len: 200K
max-num-seqs: 8
gpu-memory-utilization: 0.80
enforce-eager: false
mamba-cache-mode: align
chat-template: /configs/Vendor/chat.jinja
compilation-config:
  mode: 3
  custom_ops: [a, b]
speculative-config:
  method: dspark
  num_speculative_tokens: 7
  attention_backend: CUSTOM
"""
ENV = """\
# A comment.
MJOLNIR_LM_HEAD=fp8
MJOLNIR_DRAFT_VOCAB={configs}/draft_vocab.json
MJOLNIR_ATTN_KV_SCALES={configs}/kv_scales/e2m3.json
THOR_T5_PDL=1
OTHER=$HOME `date`
"""
OVERLAY = "max_num_seqs: 2\ncompilation-config: {custom_ops: [c]}\n"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(platforms, "first_gpu", lambda: None)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my réglages/Vendor/Model/NAME"
    contents = {
        "config.yaml": CONFIG,
        ".env": ENV,
        "platforms/thor.yaml": OVERLAY,
        "../../chat.jinja": "",
        "../draft_vocab.json": '{"format": "mjolnir.draft_vocab/1", "tokens": [5, 3]}',
        "../kv_scales/e2m3.json": "{}",
    }
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def plan(target, *flags, environment=None, **options):
    return serve.plan(str(target), flags, environment=environment or {}, **options)


def test_a_folder_is_read_whole(folder):
    found = plan(folder, "--port", "1", platform="thor")
    assert found.command == ["vllm", "serve", "--config", str(found.options_file), "--port", "1"]
    assert found.options == {
        "model": "some/model",
        "attention-backend": "THRUD",
        "kv-cache-dtype": "fp6_e2m3",
        "max-model-len": "200K",
        "max-num-seqs": 2,
        "gpu-memory-utilization": 0.8,
        "enforce-eager": False,
        "mm-encoder-attn-backend": "TORCH_SDPA",
        "chat-template": str(folder.parents[1] / "chat.jinja"),
        "compilation-config": {"mode": 3, "custom_ops": ["c"]},
        "speculative-config": {
            "method": "dspark",
            "num_speculative_tokens": 7,
            "attention_backend": "THRUD",
        },
    }
    assert found.environment == {
        "OTHER": "$HOME `date`",
        "THRUD_CONFIG": "NAME",
        "THRUD_DRAFT_VOCAB": str(folder.parent / "draft_vocab.json"),
        "THRUD_DRAFT_VOCAB_SIZE": "0",
        "THRUD_FALLBACK": "TRITON_ATTN",
        "THRUD_LM_HEAD": "fp8",
    }
    notes = "\n".join(found.notes)
    assert re.search(r"unused, as Thrud calibrates afresh: [^,]*e2m3.json$", notes, re.MULTILINE)
    assert "dropped mamba-cache-mode" in notes
    assert "THOR_T5_PDL (no meaning here)" in notes
    assert plan(folder / "config.yaml", "--port", "1", platform="thor") == found
    (link := folder.parents[3] / "link").symlink_to(folder)
    assert plan(link, "--port", "1", platform="thor") == found


@pytest.mark.parametrize(
    ("flag", "environment", "applied"),
    [
        (None, {}, False),
        (None, {"THRUD_ARCH": "sm_110"}, True),
        (None, {"MJOLNIR_ARCH": "11.0"}, True),
        (None, {"MJOLNIR_PLATFORM": "Thor"}, True),
        (None, {"MJOLNIR_PLATFORM": "thor", "THRUD_ARCH": "orin"}, False),
        ("spark", {"THRUD_ARCH": "thor"}, False),
    ],
)
def test_the_overlay_is_the_platforms(folder, flag, environment, applied):
    options = plan(folder, platform=flag, environment=environment).options
    assert options["max-num-seqs"] == (2 if applied else 8)


def test_an_empty_value_unsets_the_option(folder):
    (folder / "platforms/thor.yaml").write_text("speculative-config:\nseed:\n")
    assert not {"speculative-config", "seed"} & plan(folder, platform="thor").options.keys()


def quoted(text):
    return re.sub(r"(?m)^( *[\w-]+: )([^\[\n]+)$", r'\1"\2"', text)


@pytest.mark.parametrize(
    ("encoding", "newline", "config", "env"),
    [
        ("utf-8-sig", "\r\n", CONFIG, ENV),
        ("utf-16", "\r\n", CONFIG.rstrip(), ENV.rstrip()),
        ("utf-8", "\n", quoted(CONFIG), re.sub(r"=(.*)", r'="\1"', ENV)),
        ("utf-8", "\n", f"---\n{CONFIG}\n\n", re.sub(r"(\w+)=(.*)", r"export \1='\2' # Why.", ENV)),
        (
            "utf-8",
            "\r",
            CONFIG.replace("MJOLNIR", "mjolnir").replace("max-num-seqs", "max_num_seqs"),
            re.sub(r"(\w+)=(.*)", r"  \1 = \2  \n", ENV),
        ),
    ],
    ids=["BOM and CRLF", "UTF-16", "quotes", "export", "spaces and spelling"],
)
def test_files_as_people_save_them(folder, encoding, newline, config, env):
    clean = plan(folder, platform="thor")
    vocab = folder.parent / "draft_vocab.json"
    texts = {"config.yaml": config, ".env": env, "platforms/thor.yaml": OVERLAY}
    for name, text in (texts | {vocab: vocab.read_text()}).items():
        (folder / name).write_text(text, encoding=encoding, newline=newline)
    assert plan(folder, platform="thor") == clean


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12))
LONG_ALIASES = f"model: m\na: &a {'x' * 60_000}\nb: [{'*a,' * 19_000}]"


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("config.yaml", "model: m\n\tport: 1\n", r"config.yaml:2: "),
        ("config.yaml", 'model: m\nport: "1\n', r"config.yaml:3: .*from line 2"),
        ("config.yaml", "- model\n", r"config.yaml:1: expected options"),
        ("config.yaml", "model: m\n7: 1\n", r"config.yaml:2: '7' is not an option"),
        ("config.yaml", "model: m\nx: \0\n", r"config.yaml:2: special characters"),
        ("config.yaml", b"model: m\nx: \xe9\n", r"config.yaml:2: it is not UTF-8"),
        ("config.yaml", "model: m\nx: !!python/name:os.getcwd\n", r"config.yaml:2: could not"),
        ("config.yaml", "model: m\nx: !!int many\n", r"config.yaml:2: this is not a valid int"),
        ("config.yaml", "model: m\nx: " + "[" * 5000, r"config.yaml:2: .*limit of 32 levels"),
        ("config.yaml", "model: m\nx: &x [*x]\n", r"config.yaml:2: .*limit of 32 levels"),
        ("config.yaml", BOMB, r"config.yaml:\d+: .*limit of 20,000 values"),
        ("config.yaml", LONG_ALIASES, r"config.yaml:\d+: .* 262,144 characters"),
        ("config.yaml", "x: " + "1:" * 60_000 + "1", r"config.yaml:1: .*limit of 256 characters"),
        ("config.yaml", "model: m\nconfig: b.yaml", r"config.yaml:2: vLLM reads no config"),
        ("config.yaml", "model: m\nkv-cache-dtype: fp6", r"config.yaml:2: .*fp6 is fp6_e2m3"),
        ("config.yaml", "model: m\nadditional-config: {thrud_linear: 2}", r"yaml:2: THRUD_LINEAR"),
        (".env", "A=1\nTHRUD_LM_HEAD=fp9", r"\.env:2: THRUD_LM_HEAD is 'fp9', but must be int8"),
        (".env", "MJOLNIR_LM_HEAD=fp9", r"\.env:1: THRUD_LM_HEAD is 'fp9'"),
        (".env", "THRUD_DRAFT_VOCAB_SIZE=many", r"\.env:1: .*must be a number of tokens"),
        (".env", "THRUD_LINEAR_TABLE=~nobody_here/t", r"\.env:1: there is no file ~nobody_here/t"),
        (".env", "A=b" + " " * 100_000 + "c", r"\.env:1: .*limit of 256 blanks"),
        ("config.yaml", "#" * 2**18, r"config.yaml: .*limit of 128 KiB"),
        ("config.yaml", "", r"NAME names no model"),
        ("config.yaml", None, r"NAME has no config.yaml"),
        ("config.yaml", "model: m\nspeculative-config: [3]\n", r"config.yaml:2: .*must be a map"),
        ("config.yaml", CONFIG.replace("MJOLNIR", "FLASHINFER"), r"config.yaml:3: only Thrud"),
        ("platforms/thor.yaml", "a: 1\nb: }\n", r"thor.yaml:2: "),
        (".env", "A=1\n\n\njust words\n", r"\.env:4: expected NAME=VALUE"),
        (".env", "A=1\nB\n", r"\.env:2: expected NAME=VALUE"),
        (".env", 'A="1\n', r"\.env:1: expected NAME=VALUE"),
        (".env", "\nMJOLNIR_ATTN_DISABLE=Yes\n", r"\.env:2 switches Thrud off"),
        ("../../chat.jinja", None, r"config.yaml:9: there is no file .*chat.jinja"),
        ("../draft_vocab.json", None, r"\.env:3: there is no file .*draft_vocab.json"),
        ("../draft_vocab.json", "[1,\n2,", r"draft_vocab.json: .*line 2"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_named_with_its_line(folder, name, content, reason):
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=reason):
        plan(folder, platform="thor")


@given(st.lists(st.sampled_from([*"ab1:-[]{},\"'&*!#=?| \t\n", ": ", "<<", "é"])).map("".join))
def test_any_text_is_read_or_refused_by_line(tmp_path, text):
    (path := tmp_path / "file").write_text(text)
    for read in files.read_yaml, files.read_env:
        try:
            places = read(path).places.values()
        except ValueError as error:
            places = [str(error)]
        assert all(re.match(rf"{re.escape(str(path))}:\d+", place) for place in places)


def test_the_vocabulary_is_found_in_its_other_home(folder):
    moved = (folder.parent / "draft_vocab.json").rename(
        folder.parent / "kv_scales/draft_vocab.json"
    )
    assert plan(folder).environment["THRUD_DRAFT_VOCAB"] == str(moved)
    (folder / ".env").write_text("MJOLNIR_DRAFT_VOCAB_SIZE=2")
    assert plan(folder).environment["THRUD_DRAFT_VOCAB"] == str(moved)
    (folder / ".env").unlink()
    assert "THRUD_DRAFT_VOCAB" not in plan(folder).environment


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "--attention-backend THRUD --kv-cache-dtype fp6_e2m3"),
        ("--kv_cache_dtype=fp8 -tp 2", "--attention-backend THRUD --kv_cache_dtype=fp8 -tp 2"),
        ("--attention-backend mjolnir", "--kv-cache-dtype fp6_e2m3 --attention-backend THRUD"),
        ("-ac.backend=CUSTOM", "--kv-cache-dtype fp6_e2m3 -ac.backend=THRUD"),
        ('-ac {"backend":"MJOLNIR"}', '--kv-cache-dtype fp6_e2m3 -ac {"backend": "THRUD"}'),
        ("--attention-backend FLASHINFER", "--attention-backend FLASHINFER"),
    ],
)
def test_a_model_runs_on_fp6_unless_flags_say_otherwise(flags, expected):
    assert (
        " ".join(plan("some/model", *flags.split()).command) == f"vllm serve some/model {expected}"
    )


def test_a_model_and_a_preset_swap_linear_layers_unless_told_otherwise(folder):
    for target in "some/model", "qwen3.8-27b-dspark7":
        assert plan(target).environment["THRUD_LINEAR"] == "1"
        assert "THRUD_LINEAR" not in plan(target, environment={"THRUD_LINEAR": "0"}).environment
    assert "THRUD_LINEAR" not in plan("m", "--attention-backend", "FLASHINFER").environment
    assert "THRUD_LINEAR" not in plan(folder).environment


def test_the_format_can_be_chosen(folder):
    assert plan(folder, kv="BF16").command[-2:] == ["--kv-cache-dtype", "bfloat16"]
    assert plan("m", kv="k6v4").command[-1] == "thrud_k6v4"
    with pytest.raises(ValueError, match="--kv is 'fp7'"):
        plan("m", kv="fp7")


def test_a_model_may_come_with_vllms_own_config_flag(folder):
    found = plan("other/model", "--config", str(folder / "config.yaml"), "--seed", "1")
    assert found.command[2:] == ["other/model", "--config", str(found.options_file), "--seed", "1"]
    assert found.options["attention-backend"] == "THRUD"


def test_the_environment_wins_over_the_folder_and_thruds_name_over_mjolnirs(folder):
    found = plan(folder, environment={"OTHER": "1", "THRUD_LM_HEAD": "0", "THOR_T5_BANNER": "0"})
    assert not {"OTHER", "THRUD_LM_HEAD"} & found.environment.keys()
    assert found.environment["THRUD_BANNER"] == "0"
    assert found.unset == ["THOR_T5_BANNER"]
    assert "MJOLNIR_LM_HEAD (THRUD_LM_HEAD is set)" in "".join(found.notes)


def test_the_newer_of_mjolnirs_spellings_wins():
    found = names.translate(
        {"THOR_T5_FALLBACK": "a", "MJOLNIR_ATTN_FALLBACK": "b", "MJOLNIR_PORT": "1"}
    )
    assert found.values == {"THRUD_FALLBACK": "b"}
    assert found.ignored == ["THOR_T5_FALLBACK (MJOLNIR_ATTN_FALLBACK is set)"]


def test_presets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = []
    for name in serve.presets():
        each = plan(name, dry_run=True)
        drafter = each.options["speculative-config"]
        swaps = map(each.environment.get, ("THRUD_LM_HEAD", "THRUD_DRAFT_VOCAB_SIZE"))
        found.append((drafter["method"], drafter["num_speculative_tokens"], *swaps))
        assert "has not been run" in each.notes[0]
    assert found == [
        ("mtp", 3, None, None),
        ("mtp", 3, "int8", None),
        ("mtp", 3, None, "32768"),
        ("mtp", 3, "int8", "32768"),
        ("mtp", 5, "int8", "65536"),
        ("dspark", 7, None, None),
        ("mtp", 3, "fp8", None),
        ("mtp", 3, "fp8", "32768"),
        ("mtp", 5, "fp8", "65536"),
    ]
    with pytest.raises(ValueError, match="thrud draft-vocab --config"):
        plan("qwen3.8-27b-mtp3-vocab32k")
    with pytest.raises(ValueError, match=r"is it qwen3\.8-27b-mtp3\?"):
        plan("qwen3.8-27b-mtp")


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("config.yaml", "model: m\nkv-cache-dtype: nvfp4", "yaml:2: Thrud reads .* not 'nvfp4'"),
        ("config.yaml", "model: m\nspeculative-config: {kv_cache_dtype: x}", "yaml:2: .* not 'x'"),
        ("config.yaml", "model: m\nmax_num_seqs: 1\nmax-num-seqs: 2", "yaml:2: .*again on line 3"),
        ("config.yaml", "model: m\na:\n b: 1\n b: 2", "yaml:3: 'b' is set again on line 4"),
        ("config.yaml", "model: m\nseed:", "yaml:2: seed has no value"),
        ("config.yaml", "model: m", "THRUD_DRAFT_VOCAB has no effect"),
        ("config.yaml", "model: m\nkv-cache-dtype: fp8", "scales went unused, as the cache is not"),
        ("config.yaml", "model: m\nadditional-config: {thrud_head: fp8}", "no setting THRUD_HEAD"),
        (".env", "A=1\nA=2", "env:1: 'A' is set again on line 2"),
        (".env", "THRUD_LMHEAD=fp8", "no setting THRUD_LMHEAD; is it THRUD_LM_HEAD"),
        (".env", "THRUD_BANNER=never", "THRUD_BANNER is 'never', where 1 or 0"),
        (".env", "THRUD_FALLBACK=TRITON", "THRUD_FALLBACK is 'TRITON'"),
        (".env", "A=1", "draft_vocab.json is not used"),
        ("platforms/Thor.yml", "seed: 1", "ignored platforms/Thor.yml in"),
        ("env.txt", "A=1", "ignored env.txt in"),
    ],
)
def test_nothing_is_passed_over_in_silence(folder, name, content, note):
    assert not re.search(note, "\n".join(plan(folder).notes))
    (folder / name).write_text(content)
    assert re.search(note, "\n".join(plan(folder).notes))


def test_every_variable_that_thrud_reads_is_checked():
    source = "".join(path.read_text() for path in Path(serve.__file__).parent.rglob("*.py"))
    read = set(re.findall(r'"(THRUD_[A-Z_]*[A-Z])"', source))
    read |= {key.upper() for key in re.findall(r'= "(thrud_\w+)"', inspect.getsource(settings))}
    assert read - {"THRUD_GOOGLETEST"} <= VARIABLES.keys()


@pytest.mark.parametrize("target", ["some/model", "qwen3.8-27b-mtp3"])
@pytest.mark.parametrize("platform", ["orin", "thor", "sm_101", "spark", "hopper", "b200"])
def test_a_board_gets_defaults_that_can_run(target, platform):
    found = plan(target, platform=platform)
    flags = dict(zip(found.command[3::2], found.command[4::2], strict=False))
    options = {name.lstrip("-"): str(value) for name, value in (flags | found.options).items()}
    thor, preset = platform in ("thor", "sm_101"), "/" not in target
    shares_memory = platform not in ("hopper", "b200")
    assert options.get("gpu-memory-utilization") == ("0.8" if shares_memory or preset else None)
    assert options.get("gdn-prefill-backend") == ("cutedsl" if thor and preset else None)
    fallback = "TRITON_ATTN" if thor or platform == "spark" else None
    assert found.environment.get("THRUD_FALLBACK") == fallback


@pytest.mark.parametrize("flag", ["--gpu_memory_utilization=0.5", "--kv-cache-memory-bytes=8G"])
def test_a_boards_defaults_yield_to_the_user(flag):
    environment = {"THRUD_ARCH": "thor", "THRUD_FALLBACK": "FLASHINFER"}
    found = plan("some/model", flag, environment=environment)
    assert "0.8" not in found.command
    assert "TORCH_SDPA" in found.command
    assert "THRUD_FALLBACK" not in found.environment


def dry_run(*words):
    result = CliRunner().invoke(build_app(), ["serve", "--dry-run", *map(str, words)])
    assert result.exit_code == 0, result.exception
    return result.stdout


def test_vllms_flags_need_no_separator():
    flags = ["--port", "8001", "-sc.method=ngram", "-tp", "2", "--seed", "-1", "--enforce-eager"]
    mixed = dry_run("--kv=fp8", "a/b", *flags[:2], "--json", *flags[2:], "--platform", "ada")
    assert json.loads(mixed)["command"][-10:] == [*flags, "--kv-cache-dtype", "fp8"]
    assert mixed == dry_run("a/b", "--kv", "fp8", "--json", "--platform", "ada", "--", *flags)


SECRETS = """\
model: m
api-key: [hidden, hidden]
model-loader-extra-config: {aws_secret_access_key: hidden, AWS_ACCESS_KEY_ID: hidden, threads: 7}
kv-transfer-config: '{"extra": {"servers": [{"apiKey": "hidden", "url": "redis://:hidden@h"}]}}'
kv-events-config.password: hidden
download-dir: https://example.com:8443/models?sig=hidden
compilation-config: {pass_config: {fuse: shown}}
speculative-config: {num_speculative_tokens: 77}
"""


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_secrets_are_masked_wherever_they_are(folder, form):
    (folder / "config.yaml").write_text(SECRETS)
    (folder / ".env").write_text(
        "OTEL_HEADERS=a=hidden\nDB='host=h password=hidden'\nPGPASSWORD=hidden"
    )
    flags = [
        "--api-key",
        "hidden",
        "-hidden",
        "--hf-token=hidden",
        "--x",
        '{"a": {"token": "hidden"}}',
    ]
    printed = dry_run(folder, *form, *flags, "--x.secret", "hidden", "--port", "8001")
    assert "hidden" not in printed
    assert all(part in printed for part in ("threads", "shown", "77", "8001", "redis://"))
    assert plan(folder, *flags).options["api-key"] == ["hidden"] * 2


def test_a_dry_run_prints_everything_but_secrets_and_writes_nothing(folder, tmp_path):
    (folder / ".env").write_text(ENV + "HF_TOKEN=hidden\n")
    before, env = sorted(tmp_path.rglob("*")), {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    text, report = (
        CliRunner().invoke(build_app(), ["serve", str(folder), "--dry-run", *more], env=env).stdout
        for more in ([], ["--json"])
    )
    assert "\nTHRUD_LM_HEAD=fp8\n" in text
    assert "hidden" not in text + report
    assert yaml.safe_load(text.partition("# Merged YAML")[2]) == json.loads(report)["config"]
    assert sorted(tmp_path.rglob("*")) == before


# ---- Starting ------------------------------------------------------------------------------------

STAND_IN = """\
import json, os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
print(json.dumps([sys.argv[1:], dict(os.environ)]), flush=True)
signal.pause()
"""
LAUNCHER = """\
import sys, sysconfig
from thrud import cli
from thrud.tools.common import platforms
sysconfig.get_path = lambda name: sys.argv[0]
platforms.first_gpu = lambda: None
del sys.argv[0]
cli.main()
"""


def install_plugins(site, name, entries):
    record = site / f"{name}-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
    (record / "entry_points.txt").write_text(entries)


def test_only_mjolnirs_plugin_is_kept_from_loading(tmp_path, monkeypatch):
    entries = "[vllm.general_plugins]\nmjolnir = m:r\nmine = a:r\nlora_hf_hub_resolver = b:r\n"
    entries += "[vllm.platform_plugins]\nboard = c:r\n[vllm.endpoint_plugins]\nroutes = d:r\n"
    install_plugins(tmp_path, "others", entries)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert plan("m").environment["VLLM_PLUGINS"] == "board,mine,thrud"
    for listed in "routes,mjolnir", "routes":
        found = plan("m", environment={"VLLM_PLUGINS": listed})
        assert found.environment["VLLM_PLUGINS"] == "routes,thrud"


def test_it_becomes_vllm_and_leaves_the_folder_alone(folder, tmp_path):
    site = tmp_path / "site"
    install_plugins(site, "stand_in", "[vllm.general_plugins]\nthrud = thrud:register\n")
    (site / "vllm").write_text(f"#!{sys.executable}\n{STAND_IN}")
    (site / "vllm").chmod(0o755)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "MJOLNIR_ATTN_CTAS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])

    def state():
        return {path: path.stat().st_mtime_ns for path in folder.parents[2].rglob("*")}

    before, command = (
        state(),
        [sys.executable, "-c", LAUNCHER, site, "serve", folder, "--", "-tp=2"],
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        line = process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        notes = process.stderr.read()
    assert process.returncode == 42, notes
    (*words, file, flag), seen = json.loads(line)
    assert (words, flag) == (["serve", "--config"], "-tp=2")
    with open(file) as written:  # noqa: PTH123
        assert yaml.safe_load(written) == plan(folder).options
        assert os.fstat(written.fileno()).st_mode & 0o077 == 0
    assert seen["THRUD_LM_HEAD"] == "fp8"
    assert not [name for name in seen if names.is_variable(name)]
    assert "scales went unused" in notes
    assert state() == before


def test_what_would_fail_late_is_refused_before_starting(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("it started"))
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    install_plugins(tmp_path, "stand_in", "[vllm.general_plugins]\nthrud = thrud:register\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(ValueError, match="vLLM is not installed"):
        serve.start(plan("m"))
    with pytest.raises(ValueError, match="no model or config at"):
        plan(tmp_path / "absent")
    (tmp_path / "a.yaml").write_text("model: ./absent")
    with pytest.raises(ValueError, match="no model or config at"):
        serve.start(plan(tmp_path / "a.yaml"))

    monkeypatch.setattr("shutil.which", lambda *_, **__: "vllm")
    gpu = platforms.Detection(
        platforms.Platform("thor", 110, "", "", None, False), "device", "Thor"
    )
    monkeypatch.setattr(platforms, "first_gpu", lambda: gpu)
    with pytest.raises(ValueError, match="THRUD_CUDA_ARCHS=110"):
        serve.start(plan("m"))
