"""Small models in folders, and the `thrud` command run in this process."""

import contextlib
import io
import sys
from unittest import mock

from sample_models import random_model, transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from thrud.cli import main

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE)


def save(folder, family="llama", *, edit=None, **settings):
    model = random_model(family, **settings).requires_grad_(False)
    if edit:
        edit(model)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def command(*arguments):
    """Returns the error, or 0, and the output."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["thrud", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
    ):
        try:
            main()
        except SystemExit as stop:
            return stop.code, output.getvalue()
    raise AssertionError("the command did not exit")
