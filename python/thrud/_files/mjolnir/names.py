"""Mjolnir's backend and environment variables, in Thrud's names."""

from collections.abc import Mapping
from typing import NamedTuple

BACKEND_NAME = "MJOLNIR"
# In a config, CUSTOM is what Mjolnir was called before vLLM let a plugin name its backend.
BACKEND_NAMES = BACKEND_NAME, "CUSTOM"
PLATFORM_VARIABLES = "MJOLNIR_PLATFORM", "MJOLNIR_ARCH"
SCALES_VARIABLES = "MJOLNIR_ATTN_KV_SCALES", "THOR_T5_KV_SCALES"

_PREFIX, _OLD_PREFIX = "MJOLNIR_ATTN_", "THOR_T5_"
_MEANINGS = {
    "MJOLNIR_ATTN_DISABLE": "THRUD_DISABLE",
    "MJOLNIR_ATTN_KV_SCALES": "THRUD_CALIBRATION",
    "MJOLNIR_ATTN_FALLBACK": "THRUD_FALLBACK",
    "MJOLNIR_ATTN_BANNER": "THRUD_BANNER",
    "MJOLNIR_ATTN_FUSED_DRAFT": "THRUD_FUSED_DRAFT",
    "MJOLNIR_CONFIG": "THRUD_CONFIG",
    "MJOLNIR_LM_HEAD": "THRUD_LM_HEAD",
    "MJOLNIR_DRAFT_VOCAB": "THRUD_DRAFT_VOCAB",
    "MJOLNIR_DRAFT_VOCAB_SIZE": "THRUD_DRAFT_VOCAB_SIZE",
    **dict.fromkeys(PLATFORM_VARIABLES, "THRUD_ARCH"),
}


class Translation(NamedTuple):
    values: dict[str, str]  # Thrud's variables that Mjolnir's set.
    origins: dict[str, str]  # The Mjolnir variable that set each of them.
    ignored: list[str]

    @property
    def note(self) -> str | None:
        return f"ignored Mjolnir's {', '.join(self.ignored)}" if self.ignored else None


def is_variable(name: str) -> bool:
    """Whether Mjolnir's plugin reads it. Its launcher has others, which are left alone."""
    return name in _MEANINGS or name.startswith((_PREFIX, _OLD_PREFIX, "MJOLNIR_DRAFT_VOCAB"))


def translate(environment: Mapping[str, str]) -> Translation:
    """A THRUD_ variable wins over Mjolnir's, and Mjolnir's wins over its older spelling."""
    theirs = {k: v.strip() for k, v in environment.items() if is_variable(k) and v.strip()}
    values, origins = {}, {}
    for name, ours in _MEANINGS.items():
        for spelling in name, name.replace(_PREFIX, _OLD_PREFIX):
            if spelling in theirs and ours not in values and ours not in environment:
                values[ours], origins[ours] = theirs[spelling], spelling
    # Without a size Mjolnir keeps the whole file, and Thrud its default number of tokens.
    if "THRUD_DRAFT_VOCAB" in values and "THRUD_DRAFT_VOCAB_SIZE" not in environment:
        values.setdefault("THRUD_DRAFT_VOCAB_SIZE", "0")
    ignored = [
        f"{name} ({_why_ignored(name, origins)})"
        for name in sorted(theirs.keys() - origins.values())
    ]
    return Translation(values, origins, ignored)


def _why_ignored(name: str, origins: Mapping[str, str]) -> str:
    ours = _MEANINGS.get(name.replace(_OLD_PREFIX, _PREFIX))
    return f"{origins.get(ours, ours)} is set" if ours else "no meaning here"
