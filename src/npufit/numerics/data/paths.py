"""The files that a path, a folder or a pattern stands for."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from npufit.errors import InputError


def matching_paths(text: str) -> list[Path]:
    """The file or folder of this name, or else those that it matches as a pattern."""
    path = Path(text).expanduser()
    found = [path] if text and exists(path) else in_natural_order(map(Path, glob.glob(str(path))))  # noqa: PTH207
    if not text or not found:
        raise InputError(f"Cannot read {text!r}: there is no such file. Check the path.")
    if special := [one for one in found if one.is_fifo() or one.is_char_device() or one.is_block_device()]:
        raise InputError(f"{special[0]} is a pipe or a device. Save its data to a file first.")
    return found


def exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # a name too long for a file, for example
        return False


def visible(folder: Path) -> list[Path]:
    try:
        return in_natural_order(path for path in folder.iterdir() if not is_clutter(path))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from error


def is_clutter(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """frame2 before frame10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))
