"""The prompts that a model is asked, as text and as tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thrud.tools.common.locate import first_line
from thrud.tools.common.texts import Chat, read_documents

BUILT_IN = Path(__file__).with_name("prompts.txt")


def read_prompts(path: Path | None) -> list[Chat]:
    """Each as a chat that awaits a reply, so a chat's own last replies are dropped."""
    chats = {}
    for document in read_documents(path or BUILT_IN, lines=True):
        chat = [{"role": "user", "content": document}] if isinstance(document, str) else document
        while chat and chat[-1]["role"] == "assistant":
            chat = chat[:-1]
        if chat:
            chats[repr(chat)] = chat  # A repeated prompt would be in both halves, and not held out.
    if len(chats) < 2:
        raise ValueError(f"{path} needs two different prompts at least, since half are held out")
    return list(chats.values())


def encode(
    chats: Sequence[Chat], tokenizer: Any, *, positions: int | None, template: str | None = None
) -> list[list[int]]:
    """`template` takes the place of the tokenizer's chat template."""
    encoded = []
    for number, chat in enumerate(chats, 1):
        try:
            token_ids = _encode(chat, tokenizer, template)
        except Exception as error:  # A template raises what its author chose.
            reason = f"the model's chat template refuses prompt {number}: {first_line(error)}"
            raise ValueError(reason) from error
        if not token_ids:
            raise ValueError(f"the model's tokenizer makes no tokens of prompt {number}")
        if positions is not None and len(token_ids) >= positions:
            raise ValueError(
                f"prompt {number} has {len(token_ids):,} tokens, but the model has only "
                f"{positions:,} positions for prompt and reply"
            )
        encoded.append(token_ids)
    return encoded


def _encode(chat: Chat, tokenizer: Any, template: str | None) -> list[int]:
    if not template and not getattr(tokenizer, "chat_template", None):
        return list(tokenizer.encode("\n\n".join(turn["content"] for turn in chat), verbose=False))
    text = tokenizer.apply_chat_template(
        chat, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
