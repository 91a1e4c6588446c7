"""--log: files, folders or a paste, of whichever vendor, as one reading."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from npufit.errors import InputError
from npufit.files import read_bytes
from npufit.toolchain.account import Reading
from npufit.vendors.stedgeai import reports as st
from npufit.vendors.tidl import reports as tidl

MAX_LOG_BYTES = 256 << 20
MAX_FOLDER_ENTRIES = 100_000
_TEXT_SUFFIXES = frozenset({".txt", ".log", ".json", ".csv", ".out"})
_BINARY_SUFFIXES = frozenset({".onnx", ".tflite", ".bin", ".nb", ".y", ".npz", ".npy"})
_SIGNATURE = re.compile(r"0x[0-9a-f]{32}")
_READS = "It reads TIDL logs and artifacts, and ST Edge AI's reports and c_info.json"


def read_logs(paths: Sequence[Path], model: Path | None = None, sdk: str | None = None) -> Reading:
    """With `model`, a report that carries another file's signature is refused. `sdk` chooses among releases."""
    from_st, from_ti = [], []
    for name, text, is_named in _documents(paths):
        if one := st.read_file(name, text):
            from_st.append(one)
        elif other := tidl.read_file(name, text):
            from_ti.append(other)
        elif is_named and not text.strip():
            raise InputError(f"{'The paste' if name == '-' else name} is empty. Capture the log again, with 2>&1.")
        elif is_named:
            raise _unreadable(Path(name))
    if from_st and from_ti:
        files = f"{from_st[0].account.files[0]} and {from_ti[0].account.files[0]}"
        raise InputError(f"{files} are from different vendors' tools. Give --log the files of one build.")
    if not from_st and not from_ti:
        raise InputError(f"--log finds nothing that it knows in {paths[0]}. {_READS}.")
    return st.combine(from_st, _md5(model) if model else None, sdk) if from_st else tidl.combine(from_ti)


def _documents(paths: Sequence[Path]) -> Iterator[tuple[str, str, bool]]:
    """Name, text, and whether the user named this very file."""
    files: dict[Path, bool] = {}
    for path in paths:
        if path.is_dir():
            files = dict.fromkeys(_text_files(path), False) | files
        elif path.suffix.lower() in _BINARY_SUFFIXES and path.exists():
            raise _unreadable(path)
        else:
            files |= dict.fromkeys(_name_table_beside(path), False) | {path: True}
    for path, is_named in files.items():
        yield str(path), _read(path), is_named


def _read(path: Path) -> str:
    """Logs are ASCII at heart. A guesser of character sets would take their colour codes for binary data."""
    data = sys.stdin.buffer.read(MAX_LOG_BYTES + 1) if str(path) == "-" else read_bytes(path, MAX_LOG_BYTES)
    if len(data) > MAX_LOG_BYTES:
        raise InputError(f"The paste is larger than {MAX_LOG_BYTES >> 20} MiB. Cut it down to one run.")
    return data.decode(json.detect_encoding(data), errors="replace")


def _name_table_beside(path: Path) -> list[Path]:
    """A c_info.json needs the _Q.json of its own build, which has the same signature."""
    if "c_info" not in path.name or not path.is_file():
        return []
    signatures = set(_SIGNATURE.findall(_read(path)))
    tables = sorted(path.parent.glob("*_Q.json"))
    return [one for one in tables if signatures & set(_SIGNATURE.findall(_read(one)))][:1]


def _text_files(folder: Path) -> list[Path]:
    found = []
    for count, path in enumerate(folder.rglob("*")):
        if count >= MAX_FOLDER_ENTRIES:
            raise InputError(f"{folder} holds over {MAX_FOLDER_ENTRIES:,} files. Give the folder of one build.")
        if path.suffix.lower() in _TEXT_SUFFIXES and path.is_file() and path.stat().st_size <= MAX_LOG_BYTES:
            found.append(path)
    return sorted(found)


def _unreadable(path: Path) -> InputError:
    if "_val_" in path.name or path.suffix.lower() in (".npz", ".npy"):
        return InputError(f"{path} holds tensors and is no log. Give it to `npufit compare --outputs`.")
    return InputError(f"{path} is no log that --log knows. {_READS}.")


def _md5(model: Path) -> str:
    with model.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
