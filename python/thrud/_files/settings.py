"""Reads YAML and `.env` files, and keeps each setting's line for later errors."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from dotenv.parser import parse_stream

from thrud._files.reading import LineError, read_text, reading

MAX_BYTES = 128 * 2**10
MAX_DEPTH = 32
MAX_VALUES = 20_000  # With aliases expanded.
MAX_CHARACTERS = 2 * MAX_BYTES  # The same.
MAX_WORD = 256  # A key, a number or a run of blanks: each costs time in the square of its length.

_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"


class Settings(NamedTuple):
    values: dict[str, Any]
    places: dict[str, str]  # Each key's "file:line".
    notes: list[str]  # Of settings that a later line replaces.


def read_yaml(path: Path) -> Settings:
    with reading(path):
        root, values, repeats = _parse_yaml(read_text(path, limit=MAX_BYTES))
        places = {}
        for key, _ in root.value:
            if key.value not in values or not re.fullmatch(r"-*[A-Za-z][\w.+-]*", key.value):
                raise LineError(_line(key), f"{key.value!r:.40} is not an option's name")
            places[key.value] = f"{path}:{_line(key)}"
    return Settings(values, places, [f"{path}:{repeat}" for repeat in repeats])


def read_env(path: Path) -> Settings:
    """Values stay text: `$NAME` and commands are not expanded."""
    values, lines = {}, []
    with reading(path):
        text = read_text(path, limit=MAX_BYTES)
        if blanks := re.search(rf"[^\S\n]{{{MAX_WORD + 1}}}", text):
            line = text.count("\n", 0, blanks.start()) + 1
            raise LineError(line, f"it has over the limit of {MAX_WORD} blanks in a row")
        for name, value, (source, first_line), failed in parse_stream(io.StringIO(text)):
            line = first_line + source[: len(source) - len(source.lstrip())].count("\n")
            if name is None and not failed:
                continue
            if name is None or value is None or not name.isidentifier() or "\0" in value:
                raise LineError(line, "expected NAME=VALUE, with any quotes closed")
            values[name] = value
            lines.append((name, line))
    places = {name: f"{path}:{line}" for name, line in lines}
    return Settings(values, places, [f"{path}:{repeat}" for repeat in _repeats(lines)])


def _repeats(keys: Iterable[tuple[str, int]]) -> Iterator[str]:
    seen: dict[str, int] = {}
    for key, line in keys:
        if key in seen:
            yield f"{seen[key]}: {key!r:.60} is set again on line {line}, which wins"
        seen[key] = line


def _parse_yaml(text: str) -> tuple[yaml.Node, dict[str, Any], list[str]]:
    try:
        loader = _Loader(text)
        root = loader.get_single_node() or yaml.MappingNode("tag:yaml.org,2002:map", [])
        if not isinstance(root, yaml.MappingNode):
            raise LineError(_line(root), "expected options, as `name: value` lines")
        _check_expansion(root)
        return root, loader.construct_document(root), loader.repeats
    except yaml.MarkedYAMLError as error:
        reason = str(error.problem)
        if error.context and error.context_mark:
            reason += f" ({error.context}, from line {error.context_mark.line + 1})"
        raise LineError(error.problem_mark.line + 1 if error.problem_mark else 1, reason) from None
    except yaml.reader.ReaderError as error:
        raise LineError(text.count("\n", 0, error.position) + 1, error.reason) from None


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.repeats: list[str] = []
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise LineError(self.line + 1, _TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for key in keys:
            _check_word(key)
        # vLLM takes either spelling of an option's name.
        names = (key.value.replace("_", "-") if self._depth == 1 else key.value for key in keys)
        self.repeats += _repeats(zip(names, map(_line, keys), strict=True))
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind == "timestamp":  # vLLM passes options on as JSON, which has no dates.
            return self.construct_scalar(node)
        if kind in ("binary", "set", "omap", "pairs"):
            raise LineError(_line(node), f"an option cannot be of the type !!{kind}")
        if kind in ("int", "float"):
            _check_word(node)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise LineError(_line(node), f"this is not a valid {kind}") from None


def _check_word(node: yaml.Node) -> None:
    if len(node.value) > MAX_WORD:
        raise LineError(_line(node), f"a key or number is over the limit of {MAX_WORD} characters")


def _check_expansion(root: yaml.Node) -> None:
    """A few aliases can stand for billions of values, for gigabytes of text, or for a cycle."""
    waiting, values, characters = [(root, 1)], 0, 0
    while waiting:
        node, depth = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            children, characters = [], characters + len(node.value)
        elif isinstance(node, yaml.MappingNode):
            children = [part for pair in node.value for part in pair]
        else:
            children = node.value
        values += len(children)
        if depth > MAX_DEPTH:
            raise LineError(_line(node), _TOO_DEEP)
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            raise LineError(_line(node), f"with its aliases, it is over the limit of {limits}")
        waiting += [(child, depth + 1) for child in children]


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
