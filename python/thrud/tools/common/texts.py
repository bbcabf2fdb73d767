"""Reads a user's text file: plain, or JSON Lines of prompts or chats."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from thrud.tools.common.locate import first_line
from thrud.tools.common.prompt import MAX_PROMPT_BYTES, decode_text

Chat = list[dict[str, str]]  # Each message has a role and a content.
Document = str | Chat

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = ("messages", "prompt", "text")
_STARTS_LIKE_A_RECORD = re.compile(rf'\s*\[?\s*\{{[^\n]*?"({"|".join(_KEYS)}|role)"\s*:', re.I)
_FORMS = 'a string, {"prompt": ...}, {"text": ...} or {"messages": [{"role": ..., "content": ...}]}'
_VISIBLE = re.compile(r"[^\s\ufeff]")  # Files joined end to end keep their byte order marks.


def read_documents(path: Path, *, lines: bool = False) -> list[Document]:
    """Plain text is one document, or with `lines` one for each line that is not blank."""
    try:
        with path.open("rb") as stream:
            text = decode_text(stream.read(MAX_PROMPT_BYTES + 1), str(path))
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from error
    if path.suffix.lower() not in _JSON_SUFFIXES and not _STARTS_LIKE_A_RECORD.match(text):
        return [line.strip() for line in text.split("\n") if line.strip()] if lines else [text]
    documents = []
    for line, record in _records(text, path):
        try:
            documents.append(_document(record))
        except UnicodeError:
            raise ValueError(f"{path}, line {line}: half of a surrogate pair is no text") from None
        except (AttributeError, KeyError, TypeError):
            raise ValueError(f"{path}, line {line}: expected {_FORMS}") from None
    if not any(documents):
        raise ValueError(f"{path} holds no text")
    return list(filter(None, documents))


def encode(
    documents: Iterable[Document], tokenizer: Any, *, enough: int | None = None
) -> list[int]:
    """The documents end to end, each as the model would get it. Stops once it has `enough`."""
    token_ids: list[int] = []
    for document in documents:
        if enough is not None and len(token_ids) >= enough:
            break
        text = document if isinstance(document, str) else _render(document, tokenizer)
        templated = not isinstance(document, str) and bool(tokenizer.chat_template)
        token_ids += tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
    return token_ids


def _render(chat: Chat, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        return "\n\n".join(message["content"] for message in chat)
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False))
    except Exception as error:  # A template raises what its author chose.
        raise ValueError(
            f"the model's chat template refuses the chat that begins "
            f"{chat[0]['content'][:40]!r}: {first_line(error)}"
        ) from error


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each with its line. A record may span lines, and an array may hold them all."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while start := _VISIBLE.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise ValueError(f"{path}, line {line}: not valid JSON ({reason})") from None
        many = isinstance(value, list) and not any("role" in _fields(item) for item in value)
        yield from ((line, record) for record in (value if many else [value]))


def _document(record: Any) -> Document:
    if isinstance(record, dict):
        fields = _fields(record)
        record = next((fields[key] for key in _KEYS if fields.get(key) is not None), None)
    if isinstance(record, str):
        return _text(record)
    return [
        {"role": message["role"].strip().lower(), "content": _text(message.get("content"))}
        for message in map(_fields, record)
    ]


def _fields(record: Any) -> dict[str, Any]:
    return {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}


def _text(content: Any) -> str:
    """A message that only calls a tool has no content, and one with images has parts."""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    text: str = "" if content is None else content.encode().decode()
    return text.replace("\r\n", "\n")
