"""Progress on standard error: a bar on a terminal, and now and then a line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from npufit.device.session import Progress
from npufit.report.terminal import clean, tell

_SECONDS_A_LINE = 10


@contextmanager
def compare_progress() -> Iterator[Progress]:
    """A log gets nothing from here: its lines are the toolchain's calls."""
    with _bar_or(lambda *_: None) as progress:
        yield progress


@contextmanager
def probe_progress() -> Iterator[Progress]:
    """A log gets a line for each stage, and one now and then."""
    last_task, last_time = "", 0.0

    def log(task: str, done: int, total: int) -> None:
        nonlocal last_task, last_time
        if task != last_task or time.monotonic() - last_time > _SECONDS_A_LINE:
            last_task, last_time = task, time.monotonic()
            tell(f"{task}: {done:,} of {total:,}")

    with _bar_or(log, description="{task} {done:,}/{total:,}") as progress:
        yield progress


@contextmanager
def _bar_or(log: Progress, description: str = "{task}") -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield log
        return
    from rich import progress
    from rich.console import Console

    text = progress.TextColumn("{task.description}", markup=False)
    columns = text, progress.BarColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        line = bar.add_task("Reading", total=None)

        def update(task: str, done: int, total: int) -> None:
            shown = description.format(task=clean(task), done=done, total=total)
            bar.update(line, description=shown, completed=done, total=total)

        yield update
