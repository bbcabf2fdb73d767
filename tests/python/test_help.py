"""Every command explains itself, with an example that it accepts."""

import re
import shlex
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import thrud
from thrud.cli import build_app

APP = build_app()
ROOT = typer.main.get_command(APP)
COMMANDS = [[name] for name in ROOT.commands if name != "bench"]
COMMANDS += [["bench", name] for name in ROOT.commands["bench"].commands]


def parse(line):
    """Raises unless the command's own parser takes the line. Nothing is run."""
    program, *words = shlex.split(line, comments=True)
    command = ROOT
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context(program, words)


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_help_has_an_example(words):
    text = CliRunner().invoke(APP, [*words, "--help"], terminal_width=200).stdout
    (example,) = re.findall(r"Example: (.*)", text)
    assert example.split()[1 : len(words) + 1] == words
    parse(example)


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_help_lists_each_options_values(words):
    values = {"--kv": thrud.formats(), "--device": ["cpu", "cuda:N"], "--dtype": ["bf16", "fp16"]}
    values |= {"--platform": ["orin", "thor", "spark"], "--lm-head": ["fp8", "int8"]}
    command = ROOT.commands[words[0]]
    for option in command.commands[words[1]].params if words[1:] else command.params:
        assert option.help
        assert not [word for word in values.get(option.opts[0], ()) if word not in option.help]


def test_help_imports_no_command():
    command = [sys.executable, "-X", "importtime", "-m", "thrud", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(words[0] in done.stdout for words in COMMANDS)
    assert not re.findall(
        r"\| +(torch|yaml|rich|thrud\.cli\.(?!errors)\w+)$", done.stderr, re.MULTILINE
    )


@pytest.mark.parametrize(
    "line",
    ["serve ~nobody_here/x.yaml", "serve", "platform --arch 9", "bench plot absent -o a.svg"],
)
def test_a_mistake_is_one_line(line):
    command = [sys.executable, "-m", "thrud", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"thrud: .*\n", done.stderr)
