"""`thrud serve`."""

import itertools
import json
import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from thrud.cli import choices
from thrud.cli.platform import PlatformFlag
from thrud.cli.tables import print_table
from thrud.tools.common.results import to_json
from thrud.tools.common.vllm.masking import masked, masked_words

if TYPE_CHECKING:
    from thrud.serve import Plan


class Command(TyperCommand):
    """Leaves to vLLM each word that is not one of this command's options, and all after `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            flag: option
            for option in self.get_params(ctx)
            for flag in option.opts
            if flag.startswith("-")
        }
        ours: list[str] = []
        theirs: list[str] = []
        words = iter(args)
        for word in words:
            flag, equals, _ = word.partition("=")
            if word == "--":
                theirs += words
            elif flag in options:
                has_value = not equals and not getattr(options[flag], "is_flag", False)
                ours += [word, *itertools.islice(words, int(has_value))]
            else:
                theirs.append(word)
        return super().parse_args(ctx, [*ours, "--", *theirs] if theirs else ours)


def serve(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL_OR_CONFIG", help="A model, a config folder, a YAML file or a preset."
        ),
    ] = None,
    flags: Annotated[
        list[str] | None,
        typer.Argument(metavar="VLLM_FLAGS", help="Passed to vLLM. They win over the config."),
    ] = None,
    *,
    kv: Annotated[
        str | None,
        typer.Option(help=f"One of {choices.FORMATS}. By default the config's, or else fp6."),
    ] = None,
    platform: PlatformFlag = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the command, environment and merged YAML.")
    ] = False,
    list_presets: Annotated[
        bool, typer.Option("--list-presets", help="List the presets and exit.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the dry run or the presets as JSON.")
    ] = False,
) -> None:
    """Start `vllm serve` with Thrud on.

    Example: thrud serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8001
    """
    from thrud import serve as tool

    if list_presets:
        _print_presets(tool.presets(), as_json)
        return
    if as_json and not dry_run:
        raise ValueError("--json goes with --dry-run or --list-presets")
    plan = tool.plan(target or "", flags or (), kv=kv, platform=platform, dry_run=dry_run)
    if dry_run:
        _print_plan(plan, as_json)
        return
    for note in plan.notes:
        print(f"thrud: {note}", file=sys.stderr)
    tool.start(plan)


def _print_presets(presets: dict[str, str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(presets, indent=1))
        return
    print_table(("preset", "Qwen3.8-27B on fp6, with"), presets.items(), text_columns=2)
    print("\nNone has been run with those weights.")


def _print_plan(plan: "Plan", as_json: bool) -> None:
    from thrud.tools.serve.planning import to_yaml

    environment, options = masked(plan.environment), masked(plan.options)
    command = masked_words(plan.command)
    if as_json:
        report = {"command": command}
        report |= {"environment": environment, "unset": plan.unset, "config": options}
        print(to_json("thrud serve", report | {"notes": plan.notes}))
        return
    print("# Command", shlex.join(command), "\n# Environment", sep="\n")
    for name, value in environment.items():
        print(f"{name}={shlex.quote(value)}")
    if plan.unset:
        print("unset", *plan.unset)
    if options:
        print("\n# Merged YAML", to_yaml(options), sep="\n", end="")
    if plan.notes:
        print("\n# Notes", *(f"# {note}" for note in plan.notes), sep="\n")
