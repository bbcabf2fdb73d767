"""Shows how far a long command is, and the time left: as a bar, or in a log as a few lines."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

import rich.progress
from rich.console import Console

_SECONDS_BEFORE_FIRST_LINE = 2
_SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def showing_progress(*, animated: bool = True) -> Iterator[Callable[[str, float], None]]:
    """Yields a function that takes what is being done, and the share that is finished."""
    on_terminal = sys.stderr.isatty()
    started, next_line = time.monotonic(), 0.0

    def show(doing: str, done: float) -> None:
        nonlocal started, next_line
        now = time.monotonic()
        if done == 0:  # Loading says nothing of the pace of the work that follows.
            started, next_line = now, now + _SECONDS_BEFORE_FIRST_LINE
        else:
            left = datetime.timedelta(seconds=round((now - started) * (1 - done) / done))
            doing = f"about {left} left ({doing})"
        bar.update(task, description=doing, completed=done, refresh=True)
        if not on_terminal and now >= next_line:
            print(f"thrud: {done:.0%} done, {doing}", file=sys.stderr, flush=True)
            next_line = now + _SECONDS_BETWEEN_LINES

    with rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.description}"),
        console=Console(stderr=True),
        auto_refresh=animated,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=animated,
        disable=not on_terminal,
    ) as bar:
        task = bar.add_task("", total=1)
        yield show
