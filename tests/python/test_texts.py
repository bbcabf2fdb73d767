"""The files that --text names."""

import json

import pytest

from thrud.tools.common.texts import read_documents

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ""}]
LINES = """{"prompt": "café"}

"two\u2028lines"
{"id": 3, "Text": "a\\r\\nb"}
{"messages": [{"role": "User", "content": "Hi"}, {"role": "assistant", "content": null}]}
[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant"}]
"""
DOCUMENTS = ["café", "two\u2028lines", "a\nb", CHAT, CHAT]


def read(tmp_path, name, text, encoding="utf-8", **options):
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    return read_documents(tmp_path / name, **options)


@pytest.mark.parametrize("name", ["t.jsonl", "T.JSONL", "t.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_in_every_form(tmp_path, name, encoding):
    assert read(tmp_path, name, LINES, encoding) == DOCUMENTS


def test_one_array_of_records(tmp_path):
    assert read(tmp_path, "t.json", '[\n {"prompt": "a"},\n "b"\n]') == ["a", "b"]


def test_plain_text_stays_text(tmp_path):
    text = '{"order": 1}\n\n "quoted" $(id) {{x}}'
    assert read(tmp_path, "t.txt", text) == [text]
    assert read(tmp_path, "t.txt", text, lines=True) == ['{"order": 1}', '"quoted" $(id) {{x}}']


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"prompt": "cut sho', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"question": "a"}', "expected a string"),
        ('{"prompt": 7}', "expected a string"),
        ('{"messages": [{"content": "a"}]}', "expected a string"),
        ('{"messages": [{"role": "user", "value": "a"}]}', "expected a string"),
        ('[{"role": "user", "content": [{"type": "text", "value": "a"}]}]', "expected a string"),
        ('{"messages": {"role": "user", "content": "a"}}', "expected a string"),
        ('"\\ud83d"', "half of a surrogate pair"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(tmp_path, line, reason):
    with pytest.raises(ValueError, match=f"t.jsonl:3: {reason}"):
        read(tmp_path, "t.jsonl", f'"fine"\n\n{line}\n')


def test_no_text_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no text"):
        read(tmp_path, "t.jsonl", '{"prompt": ""}')


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "parts": [{"text": "H"}, "i"]},
        {"role": "user", "text": "Hi"},
        {"role": "human", "content": "", "parts": "Hi", "name": "a label"},
        {"role": "user", "content": [{"type": "text", "content": "Hi"}]},
    ],
)
def test_a_messages_text_is_found_under_its_other_names(tmp_path, message):
    assert read(tmp_path, "t.jsonl", json.dumps({"messages": [message]})) == [CHAT[:1]]


def test_what_is_not_read_is_named(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    records = [{"prompt": "a", "completion": "b"}, [CHAT[0], call], {"prompt": "", "text": "c"}]
    with pytest.warns(UserWarning, match=r"'completion' \(line 1\), 'tool_calls' \(line 2\) is"):
        assert read(tmp_path, "t.jsonl", "\n".join(map(json.dumps, records))) == ["a", CHAT, "c"]
