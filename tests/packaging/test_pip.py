"""Each way to install with pip, into a new environment, used from outside the checkout."""

import importlib.util
import json
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from commands import run

# The wheel is built as users get it. The other routes only need to reach the compiler.
UNOPTIMISED = "--config-settings=cmake.build-type=None"

ATTEND = """
import torch, thrud
cache = thrud.PagedCache(1, 16, 1, 64, format="fp6")
ones = torch.ones(1, 1, 64)
table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
out = thrud.attention(ones, cache, table, lengths, k=ones, v=7.5 * ones, slots=torch.tensor([0]))
print("mean", round(out.mean().item(), 2))
"""


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.python = folder / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))

    def install(self, *arguments):
        return run(sys.executable, "-m", "pip", "--python", self.python, "install", *arguments)

    def borrow_dependencies(self):
        folders = {
            Path(importlib.util.find_spec(name).origin).parents[1] for name in ("torch", "typer")
        }
        (self.packages / "borrowed.pth").write_text("".join(f"{folder}\n" for folder in folders))

    def pretend_to_have(self, name, version):
        record = self.packages / f"{name}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )

    def assert_thrud_works(self):
        code = (
            "import thrud; print(thrud.page_bytes('fp6', 16, 1, 128), thrud.cuda_architectures())"
        )
        assert run(self.python, "-c", code, cwd=self.folder, env={}) == "3136 ()\n"


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, source)
    return next(folder.glob("thrud-*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "-w", folder, sdist)
    return next(folder.glob("thrud-*.whl"))


def test_folder(environment, source):
    environment.install("--no-deps", UNOPTIMISED, source)
    environment.assert_thrud_works()


def test_git_url(environment, source, tmp_path):
    repository = tmp_path / "thrud.git"
    git = [
        "git",
        "--git-dir",
        repository,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    run("git", "init", "--bare", repository)
    run(*git, "--work-tree", source, "add", "--all")
    run(*git, "--work-tree", source, "commit", "--no-gpg-sign", "--message", "Everything")
    environment.install("--no-deps", UNOPTIMISED, f"git+{repository.as_uri()}")
    environment.assert_thrud_works()


def test_sdist_makes_one_wheel_for_every_python(wheel):
    assert "-py3-none-linux_" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert [name for name in names if ".so" in name] == ["thrud/lib/libthrud.so"]
    assert {name.split("/")[0].split("-")[0] for name in names} == {"thrud"}
    assert "thrud/py.typed" in names


def test_a_c_program_builds_against_the_wheel(environment, wheel, source, tmp_path):
    environment.install("--no-deps", wheel)
    code = "import thrud; print(thrud.get_include())"
    include = Path(run(environment.python, "-c", code, cwd=tmp_path, env={}).strip())
    library, program = include.parent / "lib", tmp_path / "decode"
    flags = f"-I{include}", f"-L{library}", f"-Wl,-rpath,{library}", "-lthrud", "-lm"
    run("cc", source / "examples/c/decode.c", *flags, "-o", program)
    run(program)


def test_wheel_works_at_once_without_tools_and_writes_nothing(environment, wheel, tmp_path):
    environment.install("--no-deps", wheel)
    environment.assert_thrud_works()
    environment.borrow_dependencies()

    home = tmp_path / "home"
    home.mkdir()
    bare = {"cwd": home, "env": {"HOME": str(home), "TMPDIR": str(home), "PATH": str(home)}}
    assert "mean 7.5" in run(environment.python, "-c", ATTEND, **bare)
    assert "generate" in run(environment.folder / "bin" / "thrud", "--help", **bare)
    assert not list(home.iterdir())


def test_installed_torch_and_vllm_are_never_replaced(environment, wheel, tmp_path):
    for name in ("torch", "vllm", "typer", "rich", "pyyaml", "msgspec", "safetensors"):
        environment.pretend_to_have(name, "0.0.1")
    environment.pretend_to_have("python_dotenv", "1.0")
    report = tmp_path / "report.json"
    environment.install("--dry-run", "--no-index", "--report", report, f"{wheel}[vllm]")
    installed = json.loads(report.read_text())["install"]
    assert [item["metadata"]["name"] for item in installed] == ["thrud"]
