"""Reads a user's text file: plain, or JSON Lines of prompts or chats."""

import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thrud._files.reading import LineError, reading
from thrud.tools.common.prompt import read_prompt

Chat = list[dict[str, str]]  # Each message has a role and a content.
Document = str | Chat

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_RECORD_KEYS = ("messages", "prompt", "text")
_MESSAGE_KEYS = ("content", "parts", "text")
_STARTS_LIKE_A_RECORD = re.compile(
    rf'[\s\[]*\{{[^\n]*?"({"|".join(_RECORD_KEYS)}|role)"\s*:', re.IGNORECASE
)
_FORMS = 'a string, {"prompt": ...}, {"text": ...} or {"messages": [{"role": ..., "content": ...}]}'
_VISIBLE = re.compile(r"[^\s\ufeff]")  # Files joined end to end keep their byte order marks.

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # As data sets spell them.
# Keys that describe a record or a message, and hold none of its text.
_LABELS = re.compile(r"(.*_)?id|role|type|name|source|category|lang(uage)?|url|meta(data)?")
_NOT_TEXT = re.compile("tool_calls|function_call|image|audio|video|file|inline_?data")
_MOST_KEYS_NAMED = 5


def read_documents(path: Path, *, lines: bool = False) -> list[Document]:
    """Plain text is one document, or with `lines` one for each line that is not blank."""
    text = read_prompt(file=path)
    if path.suffix.lower() not in _JSON_SUFFIXES and not _STARTS_LIKE_A_RECORD.match(text):
        return [line.strip() for line in text.split("\n") if line.strip()] if lines else [text]
    documents = []
    unread: dict[str, int] = {}  # Each key that was passed over, and the first line that has it.
    with reading(path):
        for line, record in _records(text):
            keys: list[str] = []
            try:
                documents.append(_document(record, keys))
            except UnicodeError:
                raise LineError(line, "half of a surrogate pair is no text") from None
            except (AttributeError, KeyError, TypeError):
                raise LineError(line, f"expected {_FORMS}") from None
            for key in keys:
                unread.setdefault(key, line)
        if not (documents := list(filter(length, documents))):
            raise ValueError("it holds no text")
    if unread:
        named = [f"{key!r:.40} (line {line})" for key, line in unread.items()][:_MOST_KEYS_NAMED]
        warnings.warn(f"{path}: what is under {', '.join(named)} is not read", stacklevel=2)
    return documents


def length(document: Document) -> int:
    """In characters."""
    if isinstance(document, str):
        return len(document)
    return sum(len(message["content"]) for message in document)


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """Each with its line. A record may span lines, and an array may hold them all."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while start := _VISIBLE.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise LineError(line, f"not valid JSON ({getattr(error, 'msg', error)})") from None
        many = isinstance(value, list) and not any("role" in _fields(item) for item in value)
        yield from ((line, record) for record in (value if many else [value]))


def _document(record: Any, unread: list[str]) -> Document:
    if not (fields := _fields(record)).keys().isdisjoint(_RECORD_KEYS):
        record = _take(fields, _RECORD_KEYS, unread)
    if isinstance(record, str):
        return _text(record, unread)
    if not isinstance(record, list):
        raise TypeError
    return [_message(_fields(message), unread) for message in record]


def _message(fields: dict[str, Any], unread: list[str]) -> dict[str, str]:
    role = fields["role"].strip().lower()
    content = _text(_take(fields, _MESSAGE_KEYS, unread), unread)
    return {"role": _ROLES.get(role, role), "content": content}


def _take(fields: dict[str, Any], wanted: tuple[str, ...], unread: list[str]) -> Any:
    """The first of `wanted` that is not empty. Other keys that may hold text are added to `unread`.

    Raises KeyError if those are all that there is.
    """
    chosen = next((key for key in wanted if fields.get(key) not in (None, "", [])), None)
    others = [
        key
        for key, value in fields.items()
        if key != chosen and value and isinstance(value, str | list | dict)
        if not _LABELS.fullmatch(key)
    ]
    if chosen is None and any(not _NOT_TEXT.match(key) for key in others):
        raise KeyError(wanted)
    unread += others
    return "" if chosen is None else fields[chosen]


def _fields(record: Any) -> dict[str, Any]:
    return {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}


def _text(content: Any, unread: list[str]) -> str:
    """A content is a string, or a list of parts, each a string or an object."""
    if isinstance(content, list):
        content = "".join(
            part if isinstance(part, str) else _part(part, unread) for part in content
        )
    text: str = content.encode().decode()
    return text.replace("\r\n", "\n")


def _part(part: dict[str, Any], unread: list[str]) -> Any:
    if not (fields := _fields(part)):
        raise TypeError
    if _NOT_TEXT.search(kind := fields.get("type", "")):
        unread.append(kind)
        return ""
    return _take(fields, ("text", "content"), unread)
