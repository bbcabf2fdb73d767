"""Hides secrets in what is printed or saved, since that gets pasted into bug reports."""

import json
import re
from collections.abc import Sequence
from typing import Any

MASK = "***"

# Matched against a name in lower case without punctuation, so that apiKey is API_KEY.
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|authoriz|cookie|signature|bearer|accesskey|apikey"
    r"|privatekey|connectionstring|(token|keys?|headers?|auth|pwd|dsn)$"
)
_SHORT_SECRET_NAME = re.compile(r"(^|[_.-])(pass|pat|sas|sig|auth)([_.-]|$)", re.IGNORECASE)
_URL_USER = re.compile(r"(?<=://)[^/\s]*(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?:]*(?::\d[^\s?:]*)?\?)\S+")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s?[=:]""")


def masked(value: Any, name: str = "") -> Any:
    """A setting, or a map of settings, at any depth and also inside JSON that is given as text."""
    if _is_secret(name) and not isinstance(value, bool | None):
        return MASK
    if isinstance(value, dict):
        return {key: masked(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return _masked_text(value) if isinstance(value, str) else value


def masked_words(words: Sequence[str]) -> list[str]:
    """A command line. A flag's values follow it, or its `=`."""
    result, flag = [], ""
    for word in words:
        if word.startswith("--") or (word.startswith("-") and not _is_secret(flag)):
            flag, equals, value = word.partition("=")
            result.append(f"{flag}={masked(value, flag)}" if equals else word)
        else:
            result.append(masked(word, flag))
    return result


def _is_secret(name: str) -> bool:
    letters = re.sub(r"[^a-z]", "", name.lower())
    if letters.endswith("pertoken") or "passconfig" in letters:  # vLLM's, and no secrets.
        return False
    return bool(_SECRET_NAME.search(letters) or _SHORT_SECRET_NAME.search(name))


def _masked_text(text: str) -> str:
    try:
        if isinstance(parsed := json.loads(text), dict | list):
            return text if (hidden := masked(parsed)) == parsed else json.dumps(hidden)
    except (ValueError, RecursionError):
        pass
    text = _URL_QUERY.sub(rf"\1{MASK}", _URL_USER.sub(MASK, text))
    # Where the value of a `name=value` ends is up to its reader, so the rest is hidden.
    secret = next((found for found in _ASSIGNMENT.finditer(text) if _is_secret(found[1])), None)
    return text[: secret.end()] + MASK if secret else text
