"""Which files of a folder are its samples."""

import re
from pathlib import Path

from npufit.errors import InputError
from npufit.numerics.data.arrays import ARRAY_SUFFIXES, is_text
from npufit.numerics.data.paths import visible
from npufit.numerics.data.preparation import IMAGE_SUFFIXES

UNREAD_PICTURES = frozenset({".heic", ".heif", ".avif", ".jp2", ".jxl", ".exr", ".dng"})
_RAW_SUFFIXES = frozenset({".bin", ".raw", ".dat", ".y", ".yuv", ".rgb"})
_BINARY_SUFFIXES = frozenset({".npz", *ARRAY_SUFFIXES, *IMAGE_SUFFIXES, *_RAW_SUFFIXES})
# Notes, scripts and models, and the expected outputs that ONNX's test data sets keep beside the inputs.
_NO_SAMPLE = re.compile(
    r".*\.(md|rst|json|ya?ml|toml|xml|ini|cfg|log|py|sh|bat|onnx)|(readme|licen[cs]e)(\.txt)?|labels?\.(txt|csv)"
    r"|output_\d+\.pb",
    re.IGNORECASE,
)


def folder_samples(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files of the likeliest kind, or else those of the folders within; and the other files that may be samples."""
    entries = visible(folder)
    files = [path for path in entries if (path.is_file() or not path.exists()) and not _NO_SAMPLE.fullmatch(path.name)]
    inner = [path for path in entries if path.is_dir() and not folder.resolve().is_relative_to(path.resolve())]
    if inner and not any(_likelihood(path) > 1 for path in files):
        parts = [folder_samples(path) for path in inner]
        return [one for part in parts for one in part[0]], [*files, *(one for part in parts for one in part[1])]
    if not files:
        raise InputError(f"The folder {folder} holds no sample files. Check the path.")
    best = max(map(_likelihood, files))
    samples = [path for path in files if _likelihood(path) == best]
    deeper = [next(path.rglob(f"[!.]*{samples[0].suffix}"), None) for path in inner]
    return samples, [*sorted(set(files) - set(samples)), *filter(None, deeper)]


def _likelihood(path: Path) -> int:
    """Ranks a file as a sample: binary data, then tables, then a .txt, which is as often a note."""
    suffix = path.suffix.lower()
    return 3 if suffix in _BINARY_SUFFIXES else 1 if suffix == ".txt" else 2 if is_text(path) else 0
