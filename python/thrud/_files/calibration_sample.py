"""The tokens and positions that an integration runs through a model to calibrate its cache."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

SNIPPETS = 32
SNIPPET_TOKENS = 16

# One id repeated, as from a tokenizer that knows none of the words, calibrates badly.
_FEWEST_DISTINCT_IDS = 4

# One passage a snippet, in many styles, so that no single kind of text sets the statistics.
_PASSAGES = (
    "The ferry left at dawn, and by noon the island was only a grey line behind the gulls.",
    "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n",
    "Could you explain why bread rises, and what happens if I leave out the salt entirely?",
    "If 3x + 7 = 22, then 3x = 15 and x = 5. Substituting back confirms the solution.",
    '{"order": 48213, "items": ["lamp", "cable"], "paid": true, "total": 61.90}',
    "Le marché ouvre à sept heures, mais les meilleurs fromages partent avant midi.",
    "Mitochondria convert the energy in nutrients into ATP, which powers most work in a cell.",
    '"Don\'t open it," she whispered. He had already lifted the lid, and the box was empty.',
    "SELECT name, COUNT(*) FROM visits WHERE year >= 2019 GROUP BY name ORDER BY 2 DESC;",
    "The tenant shall give thirty days' written notice before ending this agreement for any cause.",
    "今天早上下了一场大雨，我们只好把运动会推迟到下个星期五举行。",  # noqa: RUF001
    "Whisk two eggs with 150 g of sugar, fold in the flour, and bake for 25 minutes.",
    "for (int i = 0; i < count; ++i) {\n  total += weights[i] * inputs[i];\n}\n",
    "Shares fell 4.2% on Tuesday after the company cut its forecast for the third quarter.",
    "Sure! Here are three ways to sleep better:\n\n1. Keep regular hours.\n2. Dim the lights.",
    "Der Zug nach Hamburg fährt heute wegen Bauarbeiten zwanzig Minuten später ab.",
    "In the fourteenth century, plague followed the trade routes from port to port across Europe.",
    "ERROR 2021-03-09 14:02:11 worker[7]: connection timed out after 30000 ms, retrying",
    "honestly no idea lol, i thought u were bringing the tickets?? call me when ur outside",
    "## Installation\n\n- Download the archive\n- Run `make install`\n- Restart your shell\n",
    "A function is continuous at a point when small changes of input give small changes of output.",
    "Mi abuela cultivaba tomates en el patio y nunca dejó que nadie más los regara.",
    "Dear Ms. Okafor,\n\nThank you for your letter. We regret that the position has been filled.",
    '<ul class="menu">\n  <li><a href="/about">About us</a></li>\n</ul>\n',
    "The visitors equalised in the 88th minute, then lost 4-3 on penalties before a full stadium.",
    "Зимой река замерзает, и дети катаются на коньках до самого вечера.",
    "Frost on the window,\nsmoke above the hill;\nthe dog is by the fire,\nthe fields are still.",
    "Let me think step by step. The train covers 120 km in 1.5 hours, so it runs at 80 km/h.",
    "| city | founded | population |\n|---|---|---|\n| Northport | 1821 | 54,300 |\n",
    "Take one tablet twice a day with food, and tell your doctor if the headache persists.",
    "const reply = await fetch(url);\nif (!reply.ok) throw new Error(`failed: ${reply.status}`);",
    "Whether a promise binds us when keeping it helps nobody is an old question in ethics.",
)


class Snippet(NamedTuple):
    """A short sequence to run by itself, with its tokens at `start`, `start + 1` and so on."""

    token_ids: list[int]
    start: int


def calibration_sample(
    *,
    vocab_size: int,
    max_positions: int,
    encode: Callable[[str], Sequence[int]] | None = None,
    own_tokens: Sequence[Sequence[int]] | None = None,
) -> list[Snippet]:
    """Returns `SNIPPETS` snippets of equal length, the same on every call.

    RoPE turns a key's channels with its position, so the snippets start at random places below
    `max_positions`; even spacing would alias with the rotation. The first starts at 0. Each is a
    sequence of its own, so the sample holds first tokens, whose keys are unlike all others.

    `encode` is a tokenizer's. Without it the ids are random, which calibrates nearly as well.
    `own_tokens` are equal runs of a user's text, which take the place of the built-in passages.
    """
    generator = random.Random(0)
    count = len(own_tokens) if own_tokens else SNIPPETS
    length = min(len(own_tokens[0]) if own_tokens else SNIPPET_TOKENS, max_positions)
    starts = [0] + [generator.randint(0, max_positions - length) for _ in range(count - 1)]
    if own_tokens:
        return [Snippet(list(run[:length]), at) for run, at in zip(own_tokens, starts, strict=True)]
    snippets = []
    for start, passage in zip(starts, itertools.cycle(_PASSAGES)):
        text_ids = [i for i in encode(passage) if 0 <= i < vocab_size] if encode else []
        if len(set(text_ids)) < _FEWEST_DISTINCT_IDS:
            text_ids = []
        random_ids = [generator.randrange(vocab_size) for _ in range(length)]
        snippets.append(Snippet((text_ids + random_ids)[:length], start))
    return snippets
