"""Reading the prompt of `thrud generate`."""

import codecs
import subprocess
import sys

import pytest

from thrud.tools.common.prompt import MAX_PROMPT_BYTES, read_prompt

TEXT = '  "Größe" of $HOME; {x}\n\n`第二行` 🙂'


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, mark, encoding, line_end):
    file = tmp_path / "prompt.txt"
    file.write_bytes(mark + (TEXT + "\n").replace("\n", line_end).encode(encoding))
    assert read_prompt(file=file) == read_prompt(TEXT) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \r\n", "is empty"),
        ("Größe".encode("cp1252"), "is not UTF-8 text"),
        (b"text\0", "holds zero bytes"),
        (b"a" * (MAX_PROMPT_BYTES + 1), "is larger than the limit of 16 MiB"),
    ],
    ids=["empty", "cp1252", "zero", "large"],
)
def test_a_bad_file_is_named(tmp_path, data, message):
    file = tmp_path / "prompt.txt"
    file.write_bytes(data)
    with pytest.raises(ValueError, match=rf"prompt\.txt(:1)?: it {message}"):
        read_prompt(file=file)


def test_a_missing_file_or_two_prompts_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.txt: there is no such file"):
        read_prompt(file=tmp_path / "absent.txt")
    with pytest.raises(ValueError, match="not both"):
        read_prompt("text", tmp_path)


@pytest.mark.parametrize("arguments", [["--help"], ["generate", "--help"], ["--version"]], ids=str)
def test_help_is_shown_without_importing_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "thrud", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "thrud" in result.stdout
    assert "typer" in imported
    assert "torch" not in imported
