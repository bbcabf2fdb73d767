"""vLLM's options, from a file or from flags, in one spelling and with Thrud's backend name."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from thrud._files.mjolnir.names import BACKEND_NAMES
from thrud.integrations.vllm.settings import BACKEND_NAME

_SHORT_FLAGS = {"-sc": "speculative-config", "-ac": "attention-config"}
_OBJECTS = "speculative-config", "attention-config"
_BACKEND = re.compile(
    r"attention-backend|attention-config\.backend(_per_kind\.\w+)?"
    r"|speculative-config\.attention_backend"
)
_TEXT = re.compile(r"(model|name|revision|tokenizer|token|key|template|dir|path|role|[-_]id)$")
_FREE_FORM = re.compile("additional|extra|overrides")  # Only their owner knows the types in these.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,18})(\.\d{1,18})?")


def option_name(key: str) -> str:
    name, dot, rest = _SHORT_FLAGS.get(key, key).partition(".")
    return _SHORT_FLAGS.get(name, name).lstrip("-").replace("_", "-") + dot + rest


def tidy(name: str, value: Any) -> Any:
    """Undoes needless quotes, and renames Mjolnir's backend."""
    if name in _OBJECTS and isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{name} is not valid JSON") from None
    if name in _OBJECTS and not isinstance(value, dict | None):
        raise ValueError(f"{name} must be a map of settings")
    if isinstance(value, dict) and not _FREE_FORM.search(name):
        return {key: tidy(f"{name}.{key}", item) for key, item in value.items()}
    if not isinstance(value, str) or _TEXT.search(name):
        return value
    word = value.strip()
    if _BACKEND.fullmatch(name):
        return BACKEND_NAME if word.upper() in (*BACKEND_NAMES, BACKEND_NAME) else word
    if re.search("kv.cache.dtype$", name):
        return word.lower()
    if _NUMBER.fullmatch(word) or word.lower() in ("true", "false"):
        return json.loads(word.lower())
    return value


def merged(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """Maps merge. Lists and scalars replace."""
    result = dict(base)
    for key, value in overlay.items():
        both_maps = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_maps else value
    return result


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def lookup(options: Mapping[str, Any], name: str, key: str) -> Any:
    """A key of one of the options that are maps, given whole or in dotted parts."""
    return options.get(f"{name}.{key}", (options.get(name) or {}).get(key))


class Flags:
    """The words after `--`. They pass to vLLM as typed, unless they name Mjolnir's backend."""

    def __init__(self, words: Sequence[str]) -> None:
        if words and not words[0].startswith("-"):
            raise ValueError(
                f"unexpected {words[0]!r}: give one model or config, then -- and flags"
            )
        self.words = list(words)
        self.options: dict[str, Any] = {}
        for index, name, prefix, text in list(self._values()):
            self.options[name] = value = tidy(name, text)
            if _BACKEND.fullmatch(name) or name.endswith("kv-cache-dtype"):
                self.words[index] = f"{prefix}{value}"
            elif name in _OBJECTS and value != json.loads(text):
                self.words[index] = prefix + json.dumps(value)

    def take(self, wanted: str) -> str | None:
        """Removes a flag, and gives its value."""
        for index, name, prefix, text in self._values():
            if name == wanted:
                del self.words[index if prefix else index - 1 : index + 1], self.options[name]
                return text
        return None

    def _values(self) -> Iterator[tuple[int, str, str, str]]:
        """Each flag's first value: its word's index, the flag, what precedes it there, and it."""
        for index, word in enumerate(self.words):
            flag, equals, text = word.partition("=")
            following = "".join(self.words[index + 1 : index + 2] or "-")
            if word.startswith("-") and equals:
                yield index, option_name(flag), flag + equals, text
            elif word.startswith("-") and not following.startswith("-"):
                yield index + 1, option_name(flag), "", following
