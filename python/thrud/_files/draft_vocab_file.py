"""A draft vocabulary as a file: token ids, the most useful first.

It is a JSON object with `format`, `version`, `model` and `tokens`; readers ignore its other keys.
Mjolnir's file and a bare list of ids are read too.
"""

import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thrud._files.outputs import json_kind
from thrud._files.reading import checked, read_json, reading

FORMAT = "thrud.draft_vocab"
VERSION = 1
KIND = json_kind(FORMAT)
DEFAULT_SIZE = 32768
MAX_BYTES = 64 * 2**20

_MJOLNIRS = "mjolnir.draft_vocab"  # Its `tokens` and `model` mean what ours do.
_REMEDY = 'make a new one with "thrud draft-vocab", or unset THRUD_DRAFT_VOCAB'


@dataclass
class _Content:
    tokens: list[int]
    model: str | None = None


class DraftVocabFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, remedy=_REMEDY):
            content = _parse(read_json(path, limit=MAX_BYTES))
            if not content.tokens:
                raise ValueError("it has no tokens")
            if (largest := max(content.tokens, key=abs)).bit_length() > 32:
                raise ValueError(f"{largest} is too large to be a token id")
        self.ranking, self.model = list(dict.fromkeys(content.tokens)), content.model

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


def _parse(document: Any) -> _Content:
    if isinstance(document, list):
        return _Content(checked(list[int], document))
    tag = str(document.get("format")) if isinstance(document, dict) else ""
    if tag.partition("/")[0] == _MJOLNIRS:
        if tag != f"{_MJOLNIRS}/1":
            raise ValueError(f"it is {tag}, and this release reads {_MJOLNIRS}/1")
    elif tag != FORMAT:
        raise ValueError("it is neither a draft vocabulary nor a list of token ids")
    elif str(version := document.get("version")) != str(VERSION):
        raise ValueError(f"it has version {version!r}, and this release reads version {VERSION}")
    return checked(_Content, document)
