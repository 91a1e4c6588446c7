"""What the runners beside this file share: their arguments, the trip to the board, and their exit status."""

import argparse
import io
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

NOT_SET_UP = 3  # the exit status of a script, here or on the board, that misses the vendor's runtime
_UNREACHABLE = 255  # ssh's own


def argument_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("board", help="user@host, or a name from ~/.ssh/config")
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    return parser


def run_on_board(board, files, command):
    """Runs `command` in a new folder with `files`, and returns the outputs.npz that it writes. Nothing stays there."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for name, path in files.items():
            tar.add(path, name)
    script = (
        'folder=$(mktemp -d) && trap \'rm -rf "$folder"\' EXIT && cd "$folder" && tar xf - && '
        f"{shlex.join(command)} >&2 && cat outputs.npz"
    )
    ssh = ["ssh", "-o", "BatchMode=yes", "--", board, script]
    return subprocess.run(ssh, input=archive.getvalue(), stdout=subprocess.PIPE, check=True).stdout


def serve(run, arguments):
    """`run(arguments, scratch)` returns the outputs.

    A failure that is not the model's ends with 0 and no outputs, which tells npufit that the set-up is broken.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the scratch folder goes after a time-out too
    try:
        with tempfile.TemporaryDirectory() as scratch:
            arguments.outputs.write_bytes(run(arguments, Path(scratch)))
    except subprocess.CalledProcessError as error:
        is_ours = error.cmd[0] in ("ssh", sys.executable)  # a vendor's program has statuses of its own
        sys.exit(0 if is_ours and error.returncode in (NOT_SET_UP, _UNREACHABLE) else 1)
    except FileNotFoundError as error:
        print(f"Cannot find {error.filename}", file=sys.stderr)
