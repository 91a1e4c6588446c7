"""The self-contained page behind --html."""

from pathlib import Path

from npufit.files import read_start

_START = b'<!doctype html>\n<html lang="en" class="npufit">'


def is_page(path: Path) -> bool:
    """Whether npufit wrote it."""
    return read_start(path, len(_START)) == _START
