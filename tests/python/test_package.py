"""Importing the package, its layers, and what it says about its build."""

import ast
import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import thrud
from thrud._core import device as device_module
from thrud._core import reinstall, support

PACKAGE = Path(thrud.__file__).parent
ROOT = Path(__file__).parents[2]


def run_python(code, **environment):
    command = [sys.executable, "-B", "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_import_loads_nothing_until_needed():
    result = run_python(
        """
import pathlib, sys, thrud
loaded = lambda: "libthrud" in pathlib.Path("/proc/self/maps").read_text()
assert not loaded()
assert thrud.page_bytes("fp6", 16, 1, 128) == 16 * 196
assert loaded() and "torch" not in sys.modules
"""
    )
    assert result.returncode == 0, result.stderr


def test_int4_alone_says_what_it_costs_and_only_once():
    result = run_python(
        """
import sys, thrud
for format in (*thrud.formats(), "int4"):
    print(f"[{format}]", end="", file=sys.stderr)
    thrud.PagedCache(1, 16, 1, 64, format=format)
"""
    )
    assert result.stderr.count("costs accuracy") == 1
    assert "[int4]Thrud: int4 costs accuracy" in result.stderr


def test_first_use_needs_no_compiler_and_writes_nothing(device, tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    result = run_python(
        f"""
import torch, thrud
cache = thrud.PagedCache(1, 16, 1, 64, device="{device}")
x = torch.ones(1, 1, 64, dtype=torch.bfloat16).to(cache.device)
table, length, slots = (torch.tensor(n).to(cache.device) for n in ([[0]], [1], [0]))
out = thrud.attention(x, cache, table.int(), length.int(), k=x, v=x, slots=slots)
assert abs(out.cpu() - 1).max() < 0.04
""",
        PATH="",
        CUDA_CACHE_DISABLE="1",  # The driver's own folder, which it makes for any program.
        **dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], str(home)),
    )
    assert result.returncode == 0, result.stderr
    assert not list(home.iterdir())


@pytest.mark.parametrize("library", ["/no/such/libthrud.so", __file__])
def test_a_bad_library_is_named(library):
    result = run_python("import thrud; thrud.formats()", THRUD_LIBRARY=library)
    assert re.match(f"ImportError: .*{re.escape(library)}", result.stderr.splitlines()[-1])


def test_public_names():
    assert all(callable(getattr(thrud, name)) for name in thrud.__all__)
    assert set(dir(thrud)) == {*thrud.__all__, "disable", "enable", "__version__"}
    assert f'THRUD_VERSION "{thrud.__version__}"' in (ROOT / "include/thrud/thrud.h").read_text()
    assert not hasattr(thrud, "no_such_name")


def test_questions_about_the_build(device):
    assert thrud.formats() == ("bf16", "fp16", "fp8", "fp6", "k6v4", "int4")
    assert [name for name in thrud.formats() if thrud.is_packed(name)] == ["fp6", "k6v4", "int4"]
    assert thrud.supports("fp6", 1056, 4, 256)
    assert not thrud.supports("fp6", 16, 4, 72)
    assert not thrud.supports("fp6", 16, 4, 64, v_head_dim=72)
    assert not thrud.supports("fp7", 16, 4, 64)
    assert thrud.head_dims("fp6") == tuple(d for d in range(600) if thrud.supports("fp6", 16, 1, d))
    thrud.check_layer("fp6", q_heads=24, kv_heads=4, head_dim=256)
    with pytest.raises(thrud.UnsupportedError, match="v_head_dim 72"):
        thrud.check_layer("fp6", kv_heads=4, head_dim=256, v_head_dim=72)
    assert thrud.check_device(device) == torch.empty(0, device=device).device
    name = thrud.kernel_name(format="fp6", q_heads=8, kv_heads=2, head_dim=64, device=device)
    assert "fp6" in name


# ---- Layers --------------------------------------------------------------------------------------

# From the bottom up. `serve` and `bench` only give tools their public import paths.
LAYERS = ["_core", "_files", "integrations", "tools", "serve", "bench", "cli", "__main__"]


def broken_rule(source, target):
    """Why one module may not import another. Each is the parts of its name after `thrud`."""
    exported = target[0] in dir(thrud)
    layer = {"disable": "integrations", "enable": "integrations"}.get(target[0], "_core")
    layer = layer if exported else target[0]
    if source[0] not in LAYERS or layer not in LAYERS:
        return "the layer is unknown"
    if LAYERS.index(layer) > LAYERS.index(source[0]):
        return "it points up"
    if target[:2] == ["_core", "native"] and source[0] != "_core":
        return "only _core uses the binding"
    if target[0] == "_core" and source[0] == "integrations":
        return "integrations use the names that `thrud` exports"
    siblings = source[0] == target[0] in ("tools", "integrations")
    if siblings and target[1] not in (source[1], "common"):
        return "what they share belongs in common"
    return None


def imported_names(path):
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = [*base, *filter(None, (node.module or "").split("."))]
            yield from ([*module, alias.name] for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "thrud":
            yield ["thrud", node.attr]


def test_imports_point_one_way():
    faults = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        source = list(path.relative_to(PACKAGE).with_suffix("").parts)
        assert source[0] in LAYERS, f"{path} is in no layer"
        for top, *target in imported_names(path):
            inside = top == "thrud" and target and target != ["__path__"]
            if inside and (rule := broken_rule(source, target)):
                faults.append(f"{'.'.join(source)} imports {'.'.join(target)}: {rule}")
    assert not faults


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("_core.cache", "_files.atomic"),
        ("_files.identity", "enable"),
        ("tools.verify.scene", "tools.bench.summary"),
        ("tools.common.texts", "tools.generate.reply"),
        ("tools.verify.scene", "serve"),
        ("tools.verify.scene", "_core.native"),
        ("integrations.vllm.layer", "integrations.transformers.cache"),
        ("integrations.vllm.layer", "_core.pages"),
        ("cli.serve", "utilities.paths"),
    ],
)
def test_a_wrong_import_is_refused(source, target):
    assert broken_rule(source.split("."), target.split("."))


# ---- A build without the GPU ---------------------------------------------------------------------


@pytest.fixture
def cpu_build_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(support, "cuda_architectures", tuple)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    device_module._warn_of_unused_gpu.cache_clear()


@pytest.mark.usefixtures("cpu_build_beside_a_gpu")
def test_a_cpu_only_build_says_how_to_reinstall():
    command = r"(?s)CPU-only.*pip install --force-reinstall --no-deps"
    with pytest.raises(thrud.UnsupportedError, match=command) as refusal:
        thrud.PagedCache(1, 16, 1, 64, device="cuda")
    assert "THRUD_CUDA_ARCHS=90a " in str(refusal.value)
    with pytest.warns(RuntimeWarning, match=command):
        thrud.PagedCache(1, 16, 1, 64)


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///my%20code/thrud", "dir_info": {}}, " '/my code/thrud'"),
        ({"url": "file:///thrud", "dir_info": {"editable": True}}, " --editable /thrud"),
        ({"url": "file:///thrud-0.1.0.tar.gz", "archive_info": {}}, " /thrud-0.1.0.tar.gz"),
        ({"url": "file:///thrud-0.1.0-py3-none-any.whl"}, " PATH/TO/THRUD/SOURCE"),
        (
            {"url": "https://example.com/thrud", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            " git+https://example.com/thrud@abc",
        ),
        ({}, " PATH/TO/THRUD/SOURCE"),
    ],
)
def test_reinstalling_uses_the_source_that_pip_had(monkeypatch, origin, source):
    distribution = SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda name: distribution)
    assert reinstall.reinstall_command(None).endswith(source)
