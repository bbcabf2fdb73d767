"""Reads YAML and `.env` files, and keeps each setting's line for later errors."""

import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from dotenv.parser import parse_stream

MAX_BYTES = 128 * 2**10
MAX_DEPTH = 32
MAX_VALUES = 20_000  # With aliases expanded.


class Settings(NamedTuple):
    values: dict[str, Any]
    places: dict[str, str]  # Each key's "file:line".


def read_yaml(path: Path) -> Settings:
    text = _text(path)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return Settings({}, {})
        if not isinstance(root, yaml.MappingNode):
            raise _refusal("expected options, as `name: value` lines", root.start_mark)
        _check_expansion(root)
        values = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise ValueError(_explain(path, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{path}:{line}: {error.reason}") from None
    places = {str(key.value): f"{path}:{key.start_mark.line + 1}" for key, _ in root.value}
    for key, _ in root.value:
        if key.value not in values or not re.fullmatch(r"-*[A-Za-z][\w.+-]*", key.value):
            raise ValueError(f"{places[key.value]}: {key.value!r:.40} is not an option's name")
    return Settings(values, places)


def read_env(path: Path) -> Settings:
    """Values stay text: `$NAME` and commands are not expanded."""
    settings = Settings({}, {})
    for name, value, (source, first_line), failed in parse_stream(io.StringIO(_text(path))):
        line = first_line + source[: len(source) - len(source.lstrip())].count("\n")
        if name is None and not failed:
            continue
        if name is None or value is None or not name.isidentifier() or "\0" in value:
            raise ValueError(f"{path}:{line}: expected NAME=VALUE, with any quotes closed")
        settings.values[name], settings.places[name] = value, f"{path}:{line}"
    return settings


def _text(path: Path) -> str:
    if not path.is_file():
        raise ValueError(f"{path}: {'it is not a' if path.exists() else 'there is no such'} file")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path}: it is larger than the limit of {MAX_BYTES // 2**10} KiB")
    content = path.read_bytes()
    try:
        return re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content)))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}: it is not UTF-8 text; save it as UTF-8") from None


class _Loader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _refusal(_TOO_DEEP, self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind == "timestamp":  # vLLM passes options on as JSON, which has no dates.
            return node.value
        if kind in ("binary", "set", "omap", "pairs"):
            raise _refusal(f"an option cannot be of the type !!{kind}", node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise _refusal(f"this is not a valid {kind}", node.start_mark) from None


_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"


def _check_expansion(root: yaml.Node) -> None:
    """A few aliases can stand for billions of values, or for a cycle."""
    waiting, count = [(root, 1)], 0
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise _refusal(_TOO_DEEP, node.start_mark)
        children = node.value if isinstance(node, yaml.CollectionNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [part for pair in children for part in pair]
        if (count := count + len(children)) > MAX_VALUES:
            raise _refusal(f"it holds over the limit of {MAX_VALUES:,} values", node.start_mark)
        waiting += [(child, depth + 1) for child in children]


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _explain(path: Path, error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    text = f"{path}:{line}: {error.problem}"
    if error.context and error.context_mark:
        text += f" ({error.context}, from line {error.context_mark.line + 1})"
    return text
