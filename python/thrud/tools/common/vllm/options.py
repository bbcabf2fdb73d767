"""vLLM's options, from a file or from flags, in one spelling and with Thrud's backend name."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from thrud._files.mjolnir.names import BACKEND_NAMES
from thrud.integrations.vllm.settings import BACKEND_NAME

SHORT_FLAGS = {"-sc": "speculative-config", "-ac": "attention-config"}
_OBJECTS = "speculative-config", "attention-config"
_BACKEND = re.compile(
    r"attention-backend|attention-config\.backend(_per_kind\.\w+)?"
    r"|speculative-config\.attention_backend"
)
_TEXT = re.compile(r"(model|name|revision|tokenizer|token|key|template|dir|path|role|[-_]id)$")
_FREE_FORM = re.compile("additional|extra|overrides")  # Only their owner knows the types in these.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,18})(\.\d{1,18})?")


def option_name(key: str) -> str:
    name, dot, rest = SHORT_FLAGS.get(key, key).partition(".")
    return SHORT_FLAGS.get(name, name).lstrip("-").replace("_", "-") + dot + rest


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


class Flag(NamedTuple):
    """One of vLLM's flags, in a command line."""

    name: str  # As `option_name` gives it.
    typed: str  # As the user spelt it.
    values: list[str]
    joined: bool  # Its first value follows a `=`.

    @property
    def words(self) -> list[str]:
        if self.joined:
            return [f"{self.typed}={self.values[0]}", *self.values[1:]]
        return [self.typed, *self.values]


def parse_flags(words: Sequence[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if word.startswith("-") and not word[1:2].isdigit():
            typed, equals, value = word.partition("=")
            flags.append(Flag(option_name(typed), typed, [value] if equals else [], bool(equals)))
        elif flags:
            flags[-1].values.append(word)
        else:
            raise ValueError(f"unexpected {word!r}: give one model or config, then -- and flags")
    return flags


class Flags:
    """The words after `--`. They pass to vLLM as typed, unless they name Mjolnir's backend."""

    def __init__(self, words: Sequence[str]) -> None:
        self._flags = parse_flags(words)
        self.options: dict[str, Any] = {}  # Each flag's first value.
        for name, _, values, _ in (flag for flag in self._flags if flag.values):
            self.options[name] = value = tidy(name, values[0])
            if _BACKEND.fullmatch(name) or name.endswith("kv-cache-dtype"):
                values[0] = str(value)
            elif name in _OBJECTS and value != json.loads(values[0]):
                values[0] = json.dumps(value)

    @property
    def words(self) -> list[str]:
        return [word for flag in self._flags for word in flag.words]

    def take(self, wanted: str) -> str | None:
        """Removes a flag, and gives its value."""
        for flag in self._flags:
            if flag.name == wanted and flag.values:
                if flag.values[1:]:
                    raise ValueError(f"{flag.typed} takes one value, not {len(flag.values)}")
                self._flags.remove(flag)
                del self.options[wanted]
                return flag.values[0]
        return None
