"""`thrud bench transformers`."""

from typing import Annotated

import typer

from thrud.cli import choices
from thrud.cli.lists import list_option, numbers
from thrud.cli.tables import print_table
from thrud.tools.bench.engine.plan import QWEN3_8B
from thrud.tools.common.results import Run, check_destination

_KIND = "thrud bench transformers"
_USUAL_CONTEXTS = [1024, 32768]


def transformers(
    context: Annotated[
        list[str] | None, list_option("--context", "1K,32K", "Cached tokens. K is 1,024.")
    ] = None,
    kv: Annotated[str, typer.Option(help=f"Thrud's cache format: {choices.FORMATS}.")] = "fp6",
    layers: Annotated[int, typer.Option(min=1, help="Fewer suit a smaller GPU.")] = 36,
    json_file: choices.JsonFile = None,
) -> None:
    """Time a compiled, random Qwen3-8B in transformers on a GPU, beside SDPA's static cache.

    Example: thrud bench transformers --context 1K,32K
    """
    kv = kv.lower()
    contexts = numbers("--context", context, least=2) or _USUAL_CONTEXTS
    check_destination(json_file, _KIND)
    import thrud
    from thrud.tools.bench import transformers as tool
    from thrud.tools.common.machine import describe_machine

    shape = QWEN3_8B | {"num_hidden_layers": layers}
    thrud.check_layer(kv, kv_heads=shape["num_key_value_heads"], head_dim=shape["head_dim"])
    device = thrud.check_device("cuda")
    results, machine = tool.run(shape, contexts, kv, device), describe_machine(device)
    print(f"A random Qwen3-8B with {layers} layers, one request, on the {machine['hardware']}.\n")
    stock = {each.context: each.ms_a_token for each in results if each.cache == "sdpa"}
    rows = [
        (
            *(each.cache, f"{each.context:,}", f"{each.ms_a_token:.2f}"),
            f"{stock[each.context] / each.ms_a_token:.2f}",
            *(f"{each.cache_bytes / 2**20:,.0f}", f"{each.graphs_a_token:g}"),
            f"{each.logit_difference:.1%}",
        )
        for each in results
    ]
    header = "cache", "context", "ms a token", "speed-up", "MiB", "graphs a token", "logits differ"
    print_table(header, rows)
    if json_file is not None:
        Run(_KIND, machine, results, {"layers": layers}).save(json_file)
