"""What a command shows and asks while it works, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from npufit.report.terminal import clean, tell

if TYPE_CHECKING:
    from npufit.reduction.checks import Presence

_SECONDS_A_LINE = 10
_ANSWERS: dict[str, "Presence"] = {"y": "shows", "n": "gone", "o": "other"}


@contextmanager
def progress_display(*, counts: bool) -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal. With `counts` it shows numbers, and a log gets a line for each stage and now and then."""
    last_task, last_time = "", 0.0

    def log(task: str, done: int, total: int) -> None:
        nonlocal last_task, last_time
        if counts and (task != last_task or time.monotonic() - last_time > _SECONDS_A_LINE):
            last_task, last_time = task, time.monotonic()
            tell(f"{task}: {done:,} of {total:,}" if total > 1 else task)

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
            shown = f"{task} {done:,}/{total:,}" if counts else task
            bar.update(line, description=clean(shown), completed=done, total=total)

        yield update


def ask_person(folder: Path) -> "Presence":
    """The `ask` of `reduce --interactive`."""
    tell(f"Try {folder / 'model.onnx'}. Beside it are inputs.npz and expected.npz.")
    question = "Does it show the fault? [y]es, [n]o, or it fails in an[o]ther way"
    choices = click.Choice(["y", "yes", "n", "no", "o", "other"], case_sensitive=False)
    try:
        answer = click.prompt(question, type=choices, show_choices=False, err=True)
    except click.Abort:
        raise KeyboardInterrupt from None
    return _ANSWERS[answer[0]]
