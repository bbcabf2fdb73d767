"""The manual against the product. Pages with Python or C examples have tests that run those."""

import functools
import json
import re
import shlex
from pathlib import Path

import pytest
from test_help import APP, COMMANDS, parse
from test_help import ROOT as PROGRAM
from typer.testing import CliRunner

from thrud import serve
from thrud._files.mjolnir import names
from thrud.tools.common import platforms

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for kind, code in FENCE.findall(PAGES[page].read_text()) if kind == language]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [
        found[1] for line in lines if (found := re.match(r"(?:\w+=\S+ +)*(thrud [^|<>]*)", line))
    ]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", PAGES[page].read_text())):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    readme = PAGES["README.md"].read_text()
    assert [page for page in PAGES if f"(docs/{page})" not in readme] == ["README.md"]


def test_the_paths_that_pages_name_exist():
    text = "".join(path.read_text() for path in PAGES.values())
    paths = re.findall(r"`((?:src|include|python|tests|cmake|examples)/[\w./-]+)`", text)
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_every_command_is_accepted():
    lines = [line for page in PAGES for line in commands(page)]
    assert len(lines) > 20
    for line in lines:
        print(line)
        parse(line)


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_every_command_is_listed_and_its_page_has_every_option(words):
    link = rf"\[`thrud {' '.join(words)}`\]\(([\w.]*)"
    (page,) = re.findall(link, PAGES["commands.md"].read_text())
    described = set(re.findall(r"--[\w-]+", PAGES[page or "commands.md"].read_text()))
    command = functools.reduce(lambda group, word: group.commands[word], words, PROGRAM)
    options = [{*x.opts, *x.secondary_opts} for x in command.params if x.opts[0].startswith("-")]
    assert not [names for names in options if not names & described]


def test_the_examples_on_saved_results_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    for line in commands("commands.md"):
        result = CliRunner().invoke(APP, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0
    assert {x.name for x in tmp_path.glob("*.svg")} == {x.name for x in ROOT.glob("docs/*.svg")}


def test_the_engines_table_has_the_saved_results():
    page = PAGES["vllm.md"].read_text()
    files = set(re.findall(r"\]\((results/.*?)\)", page))
    assert files
    for file in files:
        for timing in json.loads((ROOT / "docs" / file).read_text())["measurements"]:
            assert re.search(rf"`{timing['engine']}` .*\| {timing['step_ms']:.2f} ", page)


def test_the_serving_examples_run_dry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "configs/Qwen/Qwen3.8-27B/NVFP4_MJOLNIR_E2M3"
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(*blocks("serving.md", "yaml"))
    lines = [line for page in ("README.md", "serving.md", "mjolnir.md") for line in commands(page)]
    examples = [shlex.split(line, comments=True)[2:] for line in lines if "thrud serve" in line]
    assert examples
    for words in examples:
        result = CliRunner().invoke(APP, ["serve", "--dry-run", *words], catch_exceptions=False)
        assert re.search(r"attention-backend:? THRUD", result.stdout)


def test_the_tables_are_complete():
    rows = [f"| `{p.name}` | {p.products} | sm_{p.capability} |" for p in platforms.known()]
    assert all(row in PAGES["platforms.md"].read_text() for row in rows)
    presets = {name.replace("fp8head", "int8head") for name in serve.presets()}
    assert all(f"| `{name}` |" in PAGES["serving.md"].read_text() for name in presets)
    table = PAGES["mjolnir.md"].read_text()
    pairs = re.findall(r"^\| (`MJOLNIR_.*?) \| `(THRUD_\w+)`", table, re.MULTILINE)
    listed = {name: ours for theirs, ours in pairs for name in re.findall(r"\w+", theirs)}
    assert listed == names._MEANINGS
