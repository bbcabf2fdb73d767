"""Samples a model's replies in either engine. Each is imported only once it is needed."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from thrud._files.reading import user_path
from thrud.integrations.common.positions import model_positions
from thrud.tools.common.locate import check_model_exists
from thrud.tools.common.prompt import read_prompt
from thrud.tools.common.texts import Chat
from thrud.tools.draft_vocab.prompts import encode

_MOST_REPLIES_A_BATCH = 64
_MOST_TOKENS_A_BATCH = 2**15
_PROMPTS_A_ROUND = 256

Progress = Callable[[int, int], object]


@dataclass(frozen=True)
class Sampling:
    replies: int = 2  # To each prompt.
    max_new_tokens: int = 512
    temperature: float = 0.8
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.replies, self.max_new_tokens) < 1:
            raise ValueError("replies and max_new_tokens must be at least 1")
        if self.temperature != 0 and not 0.01 <= self.temperature <= 100:
            raise ValueError(f"temperature {self.temperature} is neither 0 nor from 0.01 to 100")


class Replies(NamedTuple):
    model: str
    tokenizer: Any
    counts_by_prompt: list[Counter[int]]


def from_transformers(
    name: str, chats: Sequence[Chat], sampling: Sampling, device: str | None, progress: Progress
) -> Replies:
    check_model_exists(name)
    import torch

    from thrud.tools.common import checkpoint, devices

    place = devices.choose_device(device)
    config = checkpoint.load_config(name).get_text_config(decoder=True)
    tokenizer = checkpoint.load_tokenizer(name)
    positions = model_positions(config)
    prompts = encode(chats, tokenizer, positions=positions)
    model = checkpoint.load_model(name, place)

    counts: list[Counter[int]] = [Counter() for _ in prompts]
    waiting = sorted([*range(len(prompts))] * sampling.replies, key=lambda i: -len(prompts[i]))
    total = len(waiting)
    torch.manual_seed(sampling.seed)
    while waiting:
        progress(total - len(waiting), total)
        length = len(prompts[waiting[0]]) + sampling.max_new_tokens
        length = min(length, positions or length)
        size = min(max(_MOST_TOKENS_A_BATCH // length, 1), _MOST_REPLIES_A_BATCH)
        batch, waiting = waiting[:size], waiting[size:]
        try:
            replies = _generate(model, [prompts[i] for i in batch], length, sampling.temperature)
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"{name} ran out of memory on {place}; try --config") from error
        for index, reply in zip(batch, replies, strict=True):
            counts[index].update(reply)
    return Replies(name, tokenizer, counts)


def _generate(
    model: Any, prompts: Sequence[list[int]], length: int, temperature: float
) -> list[list[int]]:
    """The first prompt is the longest. Each reply ends with its stop token, if it came to one."""
    import torch

    width = len(prompts[0])
    padded = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=model.device)
    sequences = model.generate(
        padded.clamp(min=0),
        attention_mask=(padded >= 0).long(),
        max_new_tokens=length - width,
        max_length=None,
        num_beams=1,
        do_sample=temperature > 0,
        **({"temperature": temperature} if temperature > 0 else {}),
        pad_token_id=0,
        return_dict_in_generate=False,
    )
    stop = model.generation_config.eos_token_id
    stops = set(stop if isinstance(stop, list) else [stop])
    return [
        reply[: next((end for end, token in enumerate(reply, 1) if token in stops), None)]
        for reply in sequences[:, width:].tolist()
    ]


def from_vllm(
    config: Path, chats: Sequence[Chat], sampling: Sampling, progress: Progress
) -> Replies:
    from thrud.tools.common.vllm import engine as vllm_engine
    from thrud.tools.common.vllm.setups import from_config

    launch = vllm_engine.alone(from_config(config)).with_drafts(0)  # They change no reply.
    template = launch.file_options.get("chat-template")
    if template and "{" not in template:
        template = read_prompt(file=user_path(template))
    arguments = vllm_engine.engine_arguments(launch.with_option("seed", sampling.seed))
    with vllm_engine.running(arguments) as llm:
        from vllm import SamplingParams

        model, tokenizer = llm.llm_engine.vllm_config.model_config, llm.get_tokenizer()
        prompts = encode(chats, tokenizer, positions=model.max_model_len, template=template)
        defaults = llm.get_default_sampling_params()
        parameters = SamplingParams(
            n=sampling.replies if sampling.temperature > 0 else 1,
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_k=defaults.top_k,
            top_p=defaults.top_p,
            detokenize=False,
        )
        counts: list[Counter[int]] = []
        for first in range(0, len(prompts), _PROMPTS_A_ROUND):
            progress(first, len(prompts))
            requests = [{"prompt_token_ids": p} for p in prompts[first : first + _PROMPTS_A_ROUND]]
            for done in llm.generate(requests, parameters, use_tqdm=False):
                counts.append(Counter(token for x in done.outputs for token in x.token_ids))
    return Replies(launch.file_options["model"], tokenizer, counts)
