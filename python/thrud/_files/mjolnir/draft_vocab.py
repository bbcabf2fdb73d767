"""Mjolnir's `draft_vocab.json`."""

from collections.abc import Mapping
from typing import Any

_FAMILY = "mjolnir.draft_vocab"
_VERSION = "1"


def is_draft_vocab(document: Mapping[str, Any]) -> bool:
    """Whether the document is Mjolnir's. Its `tokens` and `model` then mean what ours do."""
    family, _, version = str(document.get("format")).partition("/")
    if family == _FAMILY and version != _VERSION:
        raise ValueError(f"it is {document['format']}, and this release reads {_FAMILY}/{_VERSION}")
    return family == _FAMILY
