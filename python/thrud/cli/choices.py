"""The options that several commands share, and their values."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from thrud._core.support import formats, gpu_platforms

FORMATS = ", ".join(formats())
PLATFORMS = ", ".join(gpu_platforms())

Model = Annotated[str | None, Argument(help="A Hugging Face model's name, or a folder.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. The default is the GPU, if any.")]
Gpus = Annotated[int, Option("--tensor-parallel-size", "--tp", min=1, help="The model's GPUs.")]
Text = Annotated[
    Path | None, Option(help="Your own text: plain, or JSON Lines of prompts or chats.")
]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest reply.")]
Temperature = Annotated[float, Option(min=0, help="0 takes the likeliest token.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The seed for sampling.")]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]
JsonFile = Annotated[Path | None, Option("--json", help="Save the results.")]
GrowingJsonFile = Annotated[
    Path | None, Option("--json", help="Save the results here as they come.")
]
