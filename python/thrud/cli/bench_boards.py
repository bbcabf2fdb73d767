"""`thrud bench boards`."""

from thrud.cli import choices
from thrud.cli.tables import print_table
from thrud.tools.common.results import Run, check_destination

_KIND = "thrud bench boards"


def boards(
    json_file: choices.JsonFile = None,
) -> None:
    """Estimate speed on Orin, Thor, Spark, A100, RTX 4090, RTX 5090 and B200, on an H100.

    Example: thrud bench boards --json boards.json
    """
    check_destination(json_file, _KIND)
    import torch

    from thrud.tools.bench import boards as tool
    from thrud.tools.common.machine import describe_machine

    device = torch.device("cuda", 0)
    estimates, machine = tool.run(device), describe_machine(device)
    print(f"Estimates for Qwen3.8-27B on fp6, from a run on the {machine['hardware']}.\n")
    rows = [
        (
            *(each.board, each.case, f"{each.per_sm_clock:,.1f} {each.unit}"),
            f"{each.over_bus:.2f} times its bus" if each.over_bus else f"{each.seconds:.0f} s",
        )
        for each in estimates
    ]
    print_table(("board", "case", "an SM and clock", "estimate"), rows, text_columns=2)
    if json_file is not None:
        Run(_KIND, machine, estimates).save(json_file)
