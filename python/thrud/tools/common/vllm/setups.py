"""What `thrud bench serve` is asked to compare, and the variants that it derives."""

import dataclasses
import json
import os
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from thrud.tools.common import platforms
from thrud.tools.common.vllm import config
from thrud.tools.common.vllm.boards import board_defaults
from thrud.tools.common.vllm.masking import masked, masked_words
from thrud.tools.common.vllm.options import SHORT_FLAGS, parse_flags


@dataclass(frozen=True)
class RunningServer:
    name: str
    url: str


@dataclass(frozen=True)
class Launch:
    """A server to start. Keys are vLLM's option names, and flags win over the file's options."""

    name: str
    model: str | None
    file_options: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, list[str]] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)  # Added to this process's own.

    def has(self, key: str) -> bool:
        return key in self.flags or key in self.file_options

    def with_option(self, key: str, value: object) -> "Launch":
        """None removes the option."""
        file_options = {k: v for k, v in self.file_options.items() if k != key}
        flags = {k: v for k, v in self.flags.items() if k != key}
        if value is not None:
            flags[key] = [json.dumps(value) if isinstance(value, dict) else str(value)]
        return dataclasses.replace(self, file_options=file_options, flags=flags)

    def with_default(self, key: str, value: object) -> "Launch":
        return self if self.has(key) else self.with_option(key, value)

    def with_drafts(self, count: int) -> "Launch":
        """Keeps the set-up's own method of drafting, or else uses n-grams."""
        speculation = self._json_option("speculative-config") or {"method": "ngram"}
        speculation["num_speculative_tokens"] = count
        return self.with_option("speculative-config", speculation if count else None)

    def baseline(self) -> "Launch":
        """This set-up without Thrud, whose weight swaps need no backend and so no flag."""
        environment = self.environment | {"THRUD_DISABLE": "1"}
        return dataclasses.replace(self.on_stock_fp8(), environment=environment)

    def on_stock_fp8(self) -> "Launch":
        """This set-up on vLLM's own choice of backend, with an fp8 cache."""
        stock = dataclasses.replace(self, name="stock fp8").with_option("attention-backend", None)
        for key, names in (
            ("speculative-config", ("attention_backend", "kv_cache_dtype")),
            ("attention-config", ("backend", "backend_per_kind")),
        ):
            kept = {k: v for k, v in self._json_option(key).items() if k not in names}
            stock = stock.with_option(key, kept or None)
        return stock.with_option("kv-cache-dtype", "fp8")

    def fitted_to_board(self) -> "Launch":
        """This set-up with the defaults that a board needs, if this machine is one."""
        environment = os.environ | self.environment
        launch, found = self, platforms.detect(None, environment)
        given = {*self.file_options, *self.flags, *environment}
        for name, value, _ in board_defaults(found.platform.name, given) if found else ():
            if name.isupper():
                variables = launch.environment | {name: str(value)}
                launch = dataclasses.replace(launch, environment=variables)
            else:
                launch = launch.with_option(name, value)
        return launch

    def arguments(self, scratch: Path) -> list[str]:
        """The words after `vllm serve`. They name a copy of the user's file, made in `scratch`."""
        words = [self.model] if self.model else []
        if self.file_options:
            copy = scratch / "config.yaml"
            copy.write_text(yaml.safe_dump(self.file_options))
            words += ["--config", str(copy)]
        for key, values in self.flags.items():
            words += [key if key.startswith("-") else f"--{key}", *values]
        return words

    def _json_option(self, key: str) -> dict[str, Any]:
        if any(other.startswith(f"{key}.") for other in [*self.flags, *self.file_options]):
            raise ValueError(f"{self.name}: give --{key} as one JSON object, not in dotted parts")
        value = " ".join(self.flags[key]) if key in self.flags else self.file_options.get(key, {})
        try:
            return dict(json.loads(value) if isinstance(value, str) else value)
        except (TypeError, ValueError):
            raise ValueError(
                f"{self.name}: --{key} is not a JSON object: {masked(value)}"
            ) from None


def is_url(text: str) -> bool:
    return text.strip().lower().startswith(("http://", "https://"))


def parse(text: str, common_flags: Sequence[str] = ()) -> RunningServer | Launch:
    """`text` is a URL; or a model or a config of `thrud serve`, followed by any of vLLM's flags."""
    text = text.strip()
    if is_url(text):
        return RunningServer(masked(text), text.rstrip("/").removesuffix("/v1"))
    first, *words = _words(text)
    shown = [masked(first), *masked_words(words)]  # The name is printed and saved.
    name = text if shown == [first, *words] else shlex.join(shown)
    flags = _flags(words) | _flags(common_flags)
    if config.is_config(first):
        return dataclasses.replace(from_config(Path(first)), name=name, flags=flags)
    launch = Launch(name, first, flags=flags)
    if launch.has("attention-backend") or launch.has("attention-config"):
        return launch
    return launch.with_option("attention-backend", "THRUD").with_default(
        "kv-cache-dtype", "fp6_e2m3"
    )


def from_config(path: Path) -> Launch:
    loaded = config.load(path)
    if not loaded.options.get("model"):
        raise ValueError(f"{path} must be a config for `vllm serve`, with a `model` key")
    for note in loaded.notes:
        warnings.warn(note, stacklevel=2)
    return Launch(str(path), None, loaded.options, environment=loaded.environment)


def _words(text: str) -> list[str]:
    """A path with spaces needs no quotes when it stands alone."""
    try:
        words = [text] if " -" not in text and text else shlex.split(text)
    except ValueError as error:
        raise ValueError(
            f"cannot read the set-up that begins {text.split()[0]!r}: {error}"
        ) from None
    if not words or words[0].startswith("-"):
        raise ValueError("a set-up must begin with a model, a config or a URL")
    return words


def _flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Values by option name. A short flag of no known long name, such as -tp, stays as typed."""
    flags = {}
    for name, typed, values, _ in parse_flags(words):
        known = typed.startswith("--") or typed.partition(".")[0] in SHORT_FLAGS
        flags[name if known else typed] = values
    return flags
