"""Turns documents into tokens. A tokenizer takes about 200 bytes of memory a character, so it is
only ever given as much text as the job needs.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from thrud._files.reading import first_line
from thrud.tools.common.texts import Chat, Document, length

_USUAL_CHARACTERS_A_TOKEN = 4
_MARGIN_TOKENS = 256  # The tokens just before a cut may differ from those of the whole text.
_EXCERPTS = 1024
_EXCERPT_CHARACTERS = 256
_USUAL_ROLES = "system", "user", "assistant", "tool"
_MOST_ROLES_CHECKED = 8


def encode_start(documents: Iterable[Document], tokenizer: Any, count: int) -> list[int]:
    """The first `count` tokens of the documents end to end, each as the model would get it."""
    token_ids: list[int] = []
    for document in documents:
        if len(token_ids) >= count:
            break
        token_ids += _encode(document, tokenizer, count - len(token_ids))
    return token_ids


def encode_excerpts(documents: Sequence[Document], tokenizer: Any) -> list[int]:
    """All of a short text, or else excerpts from all over it."""
    starts = [0, *itertools.accumulate(map(length, documents))]
    if starts[-1] <= _EXCERPTS * _EXCERPT_CHARACTERS:
        return [token for document in documents for token in _encode(document, tokenizer, None)]
    rendered = functools.lru_cache(maxsize=1)(lambda index: _render(documents[index], tokenizer))
    token_ids: list[int] = []
    for number in range(_EXCERPTS):
        place = number * starts[-1] // _EXCERPTS
        index = bisect.bisect_right(starts, place) - 1
        share = (place - starts[index]) / (starts[index + 1] - starts[index])
        first = int(share * max(len(rendered(index)) - _EXCERPT_CHARACTERS, 0))
        excerpt = rendered(index)[first : first + _EXCERPT_CHARACTERS]
        token_ids += tokenizer.encode(excerpt, add_special_tokens=False)
    return token_ids


def encode_prompt(
    prompt: Document,
    tokenizer: Any,
    *,
    positions: int | None,
    name: str = "the prompt",
    template: str | None = None,
) -> list[int]:
    """A prompt that leaves room for a reply. `template` takes the place of the tokenizer's."""
    token_ids = _encode(prompt, tokenizer, positions, template, add_generation_prompt=True)
    if not token_ids:
        raise ValueError(f"the model's tokenizer makes no tokens of {name}")
    if len(token_ids) == positions:
        raise ValueError(
            f"{name} is too long: the model has only {positions:,} positions for prompt and reply"
        )
    return token_ids


def _encode(
    document: Document,
    tokenizer: Any,
    most: int | None,
    template: str | None = None,
    **options: bool,
) -> list[int]:
    """Reads twice as much of the text each time, until that gives `most` tokens or is all of it."""
    text = _render(document, tokenizer, template, **options)
    plain = not _is_templated(document, tokenizer, template)
    size = len(text) if most is None else (most + _MARGIN_TOKENS) * _USUAL_CHARACTERS_A_TOKEN
    while True:
        token_ids = list(tokenizer.encode(text[:size], add_special_tokens=plain, verbose=False))
        if most is None or size >= len(text) or len(token_ids) >= most + _MARGIN_TOKENS:
            return token_ids[:most]
        size *= 2


def _is_templated(document: Document, tokenizer: Any, template: str | None) -> bool:
    return isinstance(document, list) and bool(template or getattr(tokenizer, "chat_template", 0))


def _render(
    document: Document, tokenizer: Any, template: str | None = None, **options: bool
) -> str:
    if isinstance(document, str):
        return document
    if not _is_templated(document, tokenizer, template):
        return "\n\n".join(message["content"] for message in document)
    chat = f"the chat that begins {document[0]['content'][:40]!r}"
    try:
        text = tokenizer.apply_chat_template(
            document, chat_template=template, tokenize=False, **options
        )
    except Exception as error:  # A template raises what its author chose.
        reason = first_line(error)
        raise ValueError(f"the model's chat template refuses {chat}: {reason}") from error
    if role := _dropped_role(document, text):
        raise ValueError(f"the model's chat template leaves the role {role!r:.40} out of {chat}")
    return str(text)


def _dropped_role(chat: Chat, rendered: str) -> str | None:
    """Many templates pass over a role that they do not know, without an error."""
    unusual = {m["role"]: m["content"].strip() for m in chat if m["role"] not in _USUAL_ROLES}
    checked = itertools.islice(unusual.items(), _MOST_ROLES_CHECKED)
    return next((role for role, content in checked if content not in rendered), None)
