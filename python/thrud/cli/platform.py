"""`thrud platform`."""

from typing import Annotated

import typer

import thrud
from thrud.cli import choices
from thrud.cli.tables import print_table
from thrud.tools.common.results import to_json

PlatformFlag = Annotated[
    str | None,
    typer.Option(
        "--platform",
        "--arch",
        help=f"One of {choices.PLATFORMS}; or a capability, such as sm_110. Wins over "
        "THRUD_ARCH and the device.",
    ),
]


def platform(
    flag: PlatformFlag = None,
    as_json: choices.AsJson = False,
) -> None:
    """List the known GPUs, what this build holds for each, and which one is here.

    Example: thrud platform --json
    """
    from thrud.tools.common import platforms

    known, found = platforms.known(), platforms.detect(flag)
    if as_json:
        report = {"built_for": thrud.cuda_architectures(), "detected": found, "platforms": known}
        print(to_json("thrud platform", report))
        return
    header = "platform", "GPUs", "arch", "back end", "in this build", "run on one"
    rows = [
        (
            *(row.name, row.products, f"sm_{row.capability}", row.backend),
            row.code or "no",
            "yes" if row.run_on_one else "no",
        )
        for row in known
    ]
    print_table(header, rows, text_columns=len(header))
    if found is None:
        print("\nDetected: no GPU, so Thrud runs on the CPU.")
        return
    gpu = found.platform
    source = f"the device, {found.device_name}" if found.device_name else found.source
    print(f"\nDetected: {gpu.name} (sm_{gpu.capability}), from {source}.")
    if gpu.capability < known[0].capability:
        print(f"Thrud needs sm_{known[0].capability} or later, so it runs on the CPU here.")
    elif gpu.code is None:
        print(f"This build has no code for it: reinstall with THRUD_CUDA_ARCHS={gpu.capability}.")
    elif not gpu.run_on_one:
        print("Thrud's tests have not been run on one. Check yours with: thrud verify")
