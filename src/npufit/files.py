"""Reading users' files within limits, and writing files without ever leaving half of one."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from npufit.errors import InputError

MAX_TEXT_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 22


def check_destination(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, a path that cannot be written or that is one of the user's inputs."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:  # a name that is too long, a loop of links, a folder that is closed to us
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another output path.") from error
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file name.")
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist. Create it or choose another output path.")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is also an input, and inputs are never changed. Choose another output path.")


@contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """The folder exists within the block. Afterwards, what was created for it and has stayed empty is removed."""
    new = list(takewhile(lambda path: not os.path.lexists(path), (folder, *folder.parents)))
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create {folder}: {error.strerror}. Choose another folder.") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"The folder {folder} is read-only. Choose another one.")
        yield
    finally:
        for path in new:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content replaces `path` only once it is complete."""
    # A device or a pipe, such as /dev/null, must be written to and never replaced.
    is_special = path.exists() and not path.is_file()
    final = path if is_special else path.resolve()
    draft = final.with_name(f".npufit-{os.urandom(6).hex()}.part")
    try:
        with final.open("wb") if is_special else draft.open("xb") as stream:
            yield stream
            if is_special:
                return
            stream.flush()
            os.fsync(stream.fileno())
        if final.exists():
            draft.chmod(final.stat().st_mode)
        draft.replace(final)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Free some space or choose another path.") from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as stream:
        stream.write(text.encode())


def read_bytes(path: Path, limit: int) -> bytes:
    """A file or a pipe. A device may never end, so it is refused."""
    try:
        if path.is_char_device() or path.is_block_device():
            raise InputError(f"{path} is a device. Give a file.")
        size = path.stat().st_size
        chunks: list[bytes] = []
        with open(path, "rb", opener=_without_waiting) as stream:
            while max(size, sum(map(len, chunks))) <= limit:
                if not (chunk := stream.read(max(size, _CHUNK_BYTES))):
                    return b"".join(chunks)
                chunks.append(chunk)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    raise InputError(f"{path} is larger than {limit >> 20} MiB. Give a smaller file.")


def _without_waiting(path: str, flags: int) -> int:
    """A named pipe that nobody writes to then reads as empty, instead of hanging."""
    if os.name != "posix":
        return os.open(path, flags)
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def read_text(path: Path) -> str:
    """A text file in whatever encoding it was saved."""
    content = read_bytes(path, MAX_TEXT_BYTES)
    # Valid Unicode is never guessed at: in a short file the guesser takes a lone minus sign for a code page.
    with suppress(UnicodeDecodeError):
        return content.decode(json.detect_encoding(content))
    from charset_normalizer import from_bytes

    decoded = from_bytes(content).best()
    if decoded is None:
        raise InputError(f"{path} is not a text file. Check the path.")
    return str(decoded)
