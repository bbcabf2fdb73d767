"""The prompts that a model is asked, as text and as tokens."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thrud.tools.common.texts import Chat, read_documents
from thrud.tools.common.tokens import encode_prompt

BUILT_IN = Path(__file__).with_name("prompts.txt")


def read_prompts(path: Path | None) -> list[Chat]:
    """Each as a chat that awaits a reply, so a chat's own last replies are dropped."""
    chats = {}
    for document in read_documents(path or BUILT_IN, lines=True):
        chat = [{"role": "user", "content": document}] if isinstance(document, str) else document
        while chat and chat[-1]["role"] == "assistant":
            chat.pop()
        if chat:
            chats[repr(chat)] = chat  # A repeated prompt would be in both halves, and not held out.
        else:
            warnings.warn(f"{path}: chats that hold only replies are not read", stacklevel=2)
    if len(chats) < 2:
        raise ValueError(f"{path} needs two different prompts at least, since half are held out")
    return list(chats.values())


def encode(
    chats: Sequence[Chat], tokenizer: Any, *, positions: int | None, template: str | None = None
) -> list[list[int]]:
    return [
        encode_prompt(chat, tokenizer, positions=positions, name=f"prompt {n}", template=template)
        for n, chat in enumerate(chats, 1)
    ]
