"""A draft vocabulary as a file: token ids, the most useful first.

It is a JSON object with `format`, `version`, `model` and `tokens`; readers ignore its other keys.
Mjolnir's file and a bare list of ids are read too.
"""

import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from thrud._files.mjolnir.draft_vocab import is_draft_vocab as is_mjolnirs
from thrud._files.outputs import json_kind

FORMAT = "thrud.draft_vocab"
VERSION = 1
KIND = json_kind(FORMAT)
DEFAULT_SIZE = 32768
MAX_BYTES = 64 * 2**20

_REMEDY = 'make a new one with "thrud draft-vocab", or unset THRUD_DRAFT_VOCAB'


class DraftVocabFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            document = _parse(path)
            self.ranking = _ranking(document)
        except ValueError as error:
            raise ValueError(f"{path}: {error}; {_REMEDY}") from None
        self.model = document.get("model")

    def expect_model(self, *names: str) -> None:
        """Only warns, since one model goes by many names and paths."""
        if self.model is not None and self.model not in names:
            warnings.warn(f"{self.path} was made for {self.model}, not {names[0]}", stacklevel=2)

    def keep(self, size: int, *, vocab_size: int) -> list[int]:
        """The first `size` ids that the model has, or all of them for a size of 0."""
        known = [token for token in self.ranking if 0 <= token < vocab_size]
        if not known:
            raise ValueError(f"{self.path}: none of its ids is below {vocab_size:,}; {_REMEDY}")
        if unknown := len(self.ranking) - len(known):
            message = f"{self.path}: {unknown:,} ids lie outside the model's {vocab_size:,} tokens"
            warnings.warn(f"{message}, and are ignored", stacklevel=2)
        size = min(size or len(known), vocab_size)
        if size > len(known):
            message = (
                f"{self.path} has {len(known):,} ids, so the lowest others fill it to {size:,}"
            )
            warnings.warn(f"{message}; THRUD_DRAFT_VOCAB_SIZE=0 keeps just its own", stacklevel=2)
        return list(dict.fromkeys(itertools.chain(known, range(size))))[:size]


def encode(ranking: Sequence[int], *, model: str, notes: Mapping[str, object]) -> bytes:
    document = {"format": FORMAT, "version": VERSION, "model": model, **notes, "tokens": ranking}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _parse(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError("there is no such file")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        document = json.loads(path.read_bytes())  # Given bytes, it knows BOMs and UTF-16.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is cut short, or not JSON ({error})") from None
    if isinstance(document, list):
        return {"tokens": document}
    if not isinstance(document, dict) or not (
        document.get("format") == FORMAT or is_mjolnirs(document)
    ):
        raise ValueError("it is neither a draft vocabulary nor a list of token ids")
    if document["format"] == FORMAT and str(version := document.get("version")) != str(VERSION):
        raise ValueError(f"it has version {version!r}, and this release reads version {VERSION}")
    return document


def _ranking(document: Mapping[str, Any]) -> list[int]:
    tokens = document.get("tokens")
    if not isinstance(tokens, list) or not tokens:
        raise ValueError("it has no list of tokens")
    for place, token in enumerate(tokens, 1):
        if type(token) is not int:
            raise ValueError(f"entry {place} of its tokens is {token!r:.40}, not a token id")
    return list(dict.fromkeys(tokens))
