"""`thrud generate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from thrud.cli import choices
from thrud.tools.common.locate import check_model_exists
from thrud.tools.common.prompt import read_prompt
from thrud.tools.common.results import to_json


def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face model's name, or a folder.")],
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. Without it, or as -, standard input is read.")
    ] = None,
    *,
    prompt_file: Annotated[
        Path | None, typer.Option("--prompt-file", "-f", help="Read the prompt from this file.")
    ] = None,
    kv: Annotated[str, typer.Option(help=f"One of {choices.FORMATS}.")] = "fp6",
    max_new_tokens: choices.MaxNewTokens = 256,
    temperature: choices.Temperature = 0,
    seed: choices.Seed = 0,
    chat: Annotated[bool, typer.Option(help="Use the chat template, if there is one.")] = True,
    device: choices.Device = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the reply and its figures as JSON.")
    ] = False,
) -> None:
    """Answer a prompt with a transformers model whose KV cache is Thrud's.

    Example: thrud generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    """
    text = read_prompt(prompt, prompt_file)
    check_model_exists(model)
    from thrud.tools.generate.reply import stream_reply

    parts: list[str] = []
    report = stream_reply(
        model,
        text,
        write=parts.append if as_json else lambda part: print(part, end="", flush=True),
        format=kv,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        chat=chat,
        device=device,
    )
    if as_json:
        print(to_json("thrud generate", {"model": model, "reply": "".join(parts)} | vars(report)))
        return
    print(flush=True)
    speed = f"first after {report.first_token_seconds:.2f} s"
    if report.tokens_per_second is not None:
        speed += f", then {report.tokens_per_second:.1f} tokens/s"
    print(
        f"\ntokens  {report.prompt_tokens} in, {report.new_tokens} out; {speed}\n"
        f"kernel  {report.kernel}\n"
        f"cache   {_size(report.cache_bytes)} in {report.format}, "
        f"{report.cache_bytes / report.bf16_bytes:.0%} of bf16's {_size(report.bf16_bytes)}",
        file=sys.stderr,
    )


def _size(count: int) -> str:
    return f"{count / 2**20:.2f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
