"""A tokenizer is given only the text that the job needs."""

import pytest

from thrud.tools.common.tokens import encode_excerpts, encode_prompt, encode_start

WORDS = 300_000
TEXT = " ".join(f"{number:09}" for number in range(WORDS))


class Numbers:
    """Each word is a number, which is its token. Its template knows only the user."""

    chat_template = "given"
    characters_read = 0

    def encode(self, text, **options):
        self.characters_read += len(text)
        return [int(word) for word in text.split()]

    def apply_chat_template(self, chat, **options):
        return " ".join(message["content"] for message in chat if message["role"] == "user")


@pytest.mark.parametrize("document", [TEXT, [{"role": "user", "content": TEXT}]], ids=type)
def test_the_start_of_a_long_text_costs_no_more_than_itself(document):
    tokenizer = Numbers()
    assert encode_start(["7 8", document], tokenizer, 1000) == [7, 8, *range(998)]
    with pytest.raises(ValueError, match=r"the prompt is too long.* 1,000 positions"):
        encode_prompt(document, tokenizer, positions=1000)
    assert tokenizer.characters_read < len(TEXT) / 30


def test_a_prompt_that_just_fits_is_whole():
    assert encode_prompt(TEXT[:9989], Numbers(), positions=1000) == list(range(999))


@pytest.mark.parametrize("size", [len(TEXT), 1000])
def test_excerpts_come_from_all_over(size):
    tokenizer = Numbers()
    documents = [TEXT[first : first + size] for first in range(0, len(TEXT), size)]
    hundredths = {100 * token // WORDS for token in encode_excerpts(documents, tokenizer)}
    assert hundredths >= set(range(100))
    assert tokenizer.characters_read < len(TEXT) / 10
    assert encode_excerpts(["1 2", "3"], tokenizer) == [1, 2, 3]


def test_a_message_that_the_template_would_drop_is_refused():
    chat = [{"role": "user", "content": "1"}, {"role": "customer", "content": "2"}]
    with pytest.raises(ValueError, match="leaves the role 'customer' out"):
        encode_start([chat], Numbers(), 10)
