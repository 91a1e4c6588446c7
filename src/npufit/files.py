"""Reading users' files within limits, and writing files without ever leaving half of one."""

import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from npufit.errors import InputError
from npufit.text import decode

MAX_TEXT_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 22


def check_destination(path: Path, inputs: Iterable[Path] = (), is_ours: Callable[[Path], bool] | None = None) -> None:
    """Refuse a path that cannot be written, is an input, or holds what `is_ours` does not know.

    Call it before the work. A link counts as what it leads to. An empty file holds nothing to lose.
    """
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
    require_writable(path)
    if is_ours and path.is_file() and path.stat().st_size and not is_ours(path):
        raise InputError(
            f"Cannot write {path}: it exists and is no earlier output of this kind, so it is left alone. "
            "Remove it or choose another output path."
        )


def require_writable(path: Path) -> None:
    """Refuse a file or folder that is read-only, and one that would have to be put into a read-only folder."""
    real = Path(os.path.realpath(path))
    if os.path.exists(path) and not path.is_file() and not path.is_dir():  # noqa: PTH110  (pathlib's can raise)
        return  # a device or a pipe
    folder = next(one for one in (real, *real.parents) if os.path.isdir(one) or one == one.parent)  # noqa: PTH112
    if os.path.isfile(real) and _is_read_only(real):  # noqa: PTH113
        raise InputError(f"{path} is read-only, so it is left alone. Make it writable or choose another output path.")
    if _is_read_only(folder):
        raise InputError(f"The folder {folder} is read-only. Make it writable or choose another output path.")


def _is_read_only(path: Path) -> bool:
    """Whether it may not be written. The system lets root write anything, so the mode counts too."""
    # A folder's mode means nothing on Windows, and Red Hat ships / and /root without the bit.
    is_exempt = path.is_dir() and (os.name == "nt" or str(path) in ("/", "/root"))
    return not os.access(path, os.W_OK) or not (is_exempt or path.stat().st_mode & stat.S_IWUSR)


def read_start(path: Path, size: int) -> bytes:
    """The first bytes of a file, or none if it cannot be read."""
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(size)
    return b""


@contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """The folder exists within the block. Afterwards, what was created for it and has stayed empty is removed."""
    new = list(takewhile(lambda path: not os.path.lexists(path), (folder, *folder.parents)))
    require_writable(folder)
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create {folder}: {error.strerror}. Choose another folder.") from error
        yield
    finally:
        for path in new:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content replaces `path` only once it is complete."""
    require_writable(path)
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
        stream.write(text.encode(errors="backslashreplace"))  # a path may not be Unicode


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a file or a pipe. A device may never end, so it is refused."""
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


class StableFile:
    """A file that is read in parts. Each part is of the file as it first was, or the reading fails.

    It is not mapped, since a mapping follows later writes and kills the process if the file shrinks. Nor is it kept
    open, which on Windows would keep others from replacing it.
    """

    def __init__(self, path: Path, pipe_limit: int) -> None:
        self._label, self._path = path, path.absolute()
        self._piped = None if os.path.isfile(path) else read_bytes(path, pipe_limit)  # noqa: PTH113
        self._stamp = self._current_stamp()
        self.size = self._stamp[0] if self._piped is None else len(self._piped)

    @contextmanager
    def opened(self) -> Iterator[io.BufferedReader | io.BytesIO]:
        try:
            with self._path.open("rb") if self._piped is None else io.BytesIO(self._piped) as stream:
                yield stream
        except OSError as error:
            raise InputError(f"Cannot read {self._label}: {error.strerror}. Check the path.") from error
        finally:
            self.require_unchanged()  # the true cause of any other error too

    def require_unchanged(self) -> None:
        if self._piped is None and self._current_stamp() != self._stamp:
            raise InputError(f"{self._label} was changed or removed while it was being read. Try again.")

    def _current_stamp(self) -> tuple[int, ...]:
        with suppress(OSError):
            found = self._path.stat()
            return found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
        return (0,)


def _without_waiting(path: str, flags: int) -> int:
    """Opens a file so that a named pipe that nobody writes to reads as empty, instead of hanging."""
    if os.name != "posix":
        return os.open(path, flags)
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def as_unicode(text: str) -> str:
    """Text from a path or an argument. Python leaves the bytes that its locale lacks undecoded; they are UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def read_text(path: Path) -> str:
    """A text file in whatever encoding it was saved."""
    content = read_bytes(path, MAX_TEXT_BYTES)
    # Valid Unicode is never guessed at: in a short file the guesser takes a lone minus sign for a code page.
    with suppress(UnicodeDecodeError):
        return decode(content)
    from charset_normalizer import from_bytes

    decoded = from_bytes(content).best()
    if decoded is None:
        raise InputError(f"{path} is not a text file. Check the path.")
    return str(decoded)
