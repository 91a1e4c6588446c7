"""The `npufit` command. It turns errors and signals into one line and an exit status."""

import atexit
import gc
import io
import os
import signal
import sys
from typing import Any

import click

from npufit.cli.commands import COMMANDS
from npufit.errors import NpufitError, first_line, system_errors_as_ours
from npufit.report.terminal import tell

_INTERRUPTED, _BROKEN_PIPE = 130, 141


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with system_errors_as_ours():
                return super().invoke(ctx)
        except NpufitError as error:
            tell(f"Error: {error}")
            ctx.exit(error.exit_status)
        except click.UsageError as error:
            message = " ".join(error.format_message().split())
            tell(f"Error: {message} See `{error.ctx.command_path if error.ctx else 'npufit'} --help`.")
            ctx.exit(2)
        except BrokenPipeError:
            # The reader has left, as `head` does. Click would answer with 1, which here means a finding.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_BROKEN_PIPE)
        except KeyboardInterrupt:
            tell("Interrupted.")
            ctx.exit(_INTERRUPTED)


@click.group("npufit", cls=_Group, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="npufit")
def npufit() -> None:
    """Make an ONNX or TFLite model run whole and right on an edge NPU.

    \b
    Try it:
      npufit example tda4vh_gate
      npufit check tda4vh_gate.onnx -t tda4vh --sdk 9.2
      npufit fix tda4vh_gate.onnx -t tda4vh --sdk 9.2 -o fixed.onnx

    \b
    Tab completion (zsh and fish alike):
      eval "$(_NPUFIT_COMPLETE=bash_source npufit)"

    \b
    Exit status: 0 clean; 1 a fallback, crash or wrong result remains;
    2 bad input or usage; 3 the toolchain is missing or broken.
    """


def main() -> None:
    # In an ASCII locale, no other letter in an argument would match a name in a model. Only a restart changes that.
    if sys.getfilesystemencoding() == "ascii" and sys._xoptions.get("utf8") is not True:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    # Leave through `finally` blocks, so that unfinished files and child processes are cleaned up.
    for stop in signal.Signals:
        if stop.name in ("SIGTERM", "SIGHUP", "SIGQUIT") and signal.getsignal(stop) is not signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's code page lacks
    # A graph is many small objects that live to the end; collecting at the default rate costs a fifth of the time.
    gc.set_threshold(200_000, 20, 100)
    atexit.register(gc.freeze)  # nor need they be collected one by one as the process ends
    try:
        npufit()
    except Exception as error:
        if os.environ.get("NPUFIT_DEBUG"):
            raise
        # Python's own exit status would be 1, which scripts read as a finding about the model.
        tell(
            f"Error: npufit failed on this input ({type(error).__name__}: {first_line(error, 160)}). "
            "If the input is sound, that is a bug: NPUFIT_DEBUG=1 prints the traceback to report."
        )
        sys.exit(2)
