"""--log: files, folders or a paste, of whichever vendor, as one reading."""

import sys
from collections.abc import Sequence
from pathlib import Path

from npufit.errors import InputError
from npufit.files import read_bytes
from npufit.plugins import Vendor, answers, vendors
from npufit.rules import catalog
from npufit.text import decode
from npufit.toolchain.build import BuildReport, Reading, require_substance
from npufit.toolchain.messages import explained, find_messages, is_signed, prevailing
from npufit.toolchain.text import last_match, log_pattern, tidy

MAX_LOG_BYTES = 256 << 20
MAX_FOLDER_ENTRIES = 100_000
_TEXT_SUFFIXES = frozenset({".txt", ".log", ".json", ".csv", ".out"})
_BINARY_SUFFIXES = frozenset({".onnx", ".tflite", ".bin", ".y", ".npz", ".npy"})
_PARTITIONS = log_pattern(r"number of partitions supported by [\w ]{1,20}: (\d{1,6})")
ANY_TOOL = "ONNX Runtime or another tool"  # whose messages are the same on every chip


def read_logs(paths: Sequence[Path], model: Path | None = None, sdk: str | None = None) -> Reading:
    """With `model`, a report that carries another file's signature is refused. `sdk` chooses among releases."""
    files = _files(paths)
    named = {path: log_text(path) for path, is_named in files.items() if is_named}  # a pipe can be read only once
    unclaimed = list(files)

    def read_own(vendor: Vendor) -> list[Reading] | None:
        """A file goes to the first vendor that knows it."""
        texts = ((path, named[path] if path in named else log_text(path)) for path in unclaimed)
        readings = {path: reading for path, text in texts if (reading := vendor.read_log(str(path), text))}
        unclaimed[:] = [path for path in unclaimed if path not in readings]
        return list(readings.values()) or None

    found = dict(answers(read_own))
    loose: list[tuple[Vendor | None, Reading]] = []
    for path in filter(named.__contains__, unclaimed) if found else unclaimed:  # beside a build, strays are ignored
        if read := _read_messages(path, tidy(named[path] if path in named else log_text(path))):
            loose.append(read)
        elif path in named:
            empty = InputError(f"{_label(path)} is empty. Capture the log again, with 2>&1.")
            raise _unreadable(path) if named[path].strip() else empty
    if not (found or loose):
        raise InputError(f"--log finds nothing that it knows in {paths[0]}. {_known_logs()}.")
    owners = {vendor: one for vendor, one in loose if vendor} | {vendor: own[0] for vendor, own in found.items()}
    if len(owners) > 1:
        examples = " and ".join(reading.build.files[0] for reading in owners.values())
        raise InputError(f"{examples} are from different vendors' tools. Give --log the files of one build.")
    vendor, whole = owners.popitem() if owners else loose[0]
    whole = vendor.combine_logs(found[vendor], model, sdk) if vendor and found else whole
    build = whole.build
    for other in (one for _, one in loose if one is not whole):
        build.absorb(other.build)
    is_placed = bool(build.counts) or any(step.placement == "cpu" for step in build.steps)
    build.messages = prevailing(build.messages, vendor, is_placed=is_placed)
    return whole


def _read_messages(path: Path, text: str) -> tuple[Vendor | None, Reading] | None:
    """A log with no tables to read. It can show a failure or a fallback, and never that a model runs whole."""
    for vendor in (*vendors(), None):
        messages = find_messages(text, vendor)
        troubles = [one.text for one in messages if one.kind]  # whole again, where the paste has wrapped them
        if (vendor and explained(messages, vendor)) or (troubles and is_signed("\n".join([text, *troubles]), vendor)):
            tool = next((one.family.title for one in catalog.entries() if one.vendor is vendor), ANY_TOOL)
            build = BuildReport(tool=tool, files=[str(path)], messages=messages, partitions=partitions_in(text))
            require_substance(build, has_substance=False)
            return vendor, Reading(build)
    return None


def partitions_in(text: str) -> int | None:
    """As a provider of ONNX Runtime counts them."""
    number = last_match(_PARTITIONS, text)
    return int(number) if number else None


def log_text(path: Path) -> str:
    """Logs are ASCII at heart. A guesser of character sets would take their colour codes for binary data."""
    data = sys.stdin.buffer.read(MAX_LOG_BYTES + 1) if str(path) == "-" else read_bytes(path, MAX_LOG_BYTES)
    if len(data) > MAX_LOG_BYTES:
        raise InputError(f"The paste is larger than {MAX_LOG_BYTES >> 20} MiB. Cut it down to one run.")
    return decode(data, errors="replace")


def _files(paths: Sequence[Path]) -> dict[Path, bool]:
    """Each file to read, and whether the user named this very one."""
    binary = {*_BINARY_SUFFIXES, *(suffix for vendor in vendors() for suffix, _ in vendor.compiled_formats)}
    files: dict[Path, bool] = {}
    for path in paths:
        if path.is_dir():
            files = dict.fromkeys([*_text_files(path), *_beside(path)], False) | files
        elif path.suffix.lower() in binary and path.exists():
            raise _unreadable(path)
        else:
            files |= dict.fromkeys(_beside(path), False) | {path: True}
    return files


def _beside(path: Path) -> list[Path]:
    return [other for _, others in answers(lambda vendor: vendor.logs_beside(path)) for other in others]


def _text_files(folder: Path) -> list[Path]:
    found = []
    for count, path in enumerate(folder.rglob("*")):
        if count >= MAX_FOLDER_ENTRIES:
            raise InputError(f"{folder} holds over {MAX_FOLDER_ENTRIES:,} files. Give the folder of one build.")
        if path.suffix.lower() in _TEXT_SUFFIXES and path.is_file() and path.stat().st_size <= MAX_LOG_BYTES:
            found.append(path)
    return sorted(found)


def _unreadable(path: Path) -> InputError:
    if path.suffix.lower() in (".npz", ".npy"):
        return InputError(f"{path} holds tensors and is no log. Give it to `npufit compare --outputs`.")
    return InputError(
        f"{_label(path)} is no log that --log knows. {_known_logs()}. Tensors go to `npufit compare --outputs`."
    )


def _label(path: Path) -> str:
    return "The paste" if str(path) == "-" else str(path)


def _known_logs() -> str:
    known = "; ".join(vendor.known_logs for vendor in vendors() if vendor.known_logs)
    return f"It reads {known}; and the errors and warnings of these tools and of ONNX Runtime"
