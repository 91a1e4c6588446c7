"""The files that a path, a folder or a pattern stands for."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from npufit.errors import InputError


def matching_paths(text: str) -> list[Path]:
    """The file or folder of this name, or else those that it matches as a pattern."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111  (pathlib's raises for an unknown user)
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
        return in_natural_order(path for path in folder.iterdir() if not _is_clutter(path.name))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from error


def files_under(*places: Path) -> list[Path]:
    """The files among `places`, and those at any depth in the folders among them."""
    files = []
    for place in places:
        if not exists(place):
            raise InputError(f"Cannot read {place}: there is no such file or folder. Check the path.")
        if place.is_dir():
            inner = (path for path in place.rglob("*") if path.is_file())
            files += [path for path in inner if not any(map(_is_clutter, path.relative_to(place).parts))]
        elif place.is_file():
            files.append(place)
        else:
            raise InputError(f"{place} is a pipe or a device. Save its data to a file first.")
    return in_natural_order(files)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx")


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """frame2 before frame10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))
