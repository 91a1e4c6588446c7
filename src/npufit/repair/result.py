"""What `fix --run` returns. These objects are also its JSON."""

from typing import Literal

from msgspec import Struct

from npufit.api.fixing import Fixed
from npufit.repair.faults import FaultKind


class FaultReport(Struct, kw_only=True):
    kind: FaultKind
    status: Literal["cured", "remains"]
    ops: list[str]  # of one site; empty when the fault could not be located
    nodes: list[str]  # of all its sites
    message: str
    cure: list[str] = []  # the chain of rewrites that the written model has there
    tried: dict[str, str] = {}  # each form that was run, and what became of it
    reproducer: str | None = None  # a folder
    reproducer_has_your_values: bool = False  # it would: synthetic ones did not show the fault. None is written


class HealResult(Fixed, kw_only=True):
    """`before` and `after` are as in `check --run`."""

    confirmed: bool  # `confirmed_right`, and no fault of any kind remains
    confirmed_right: bool  # every layer of the written model was right, and every output close to the reference
    toolchain: str
    platform: str  # emulator, board, compiler or runner
    unconfirmed: list[str]  # what this run could not show
    faults: list[FaultReport]
    calls: int
    resumed_calls: int  # those of `calls` that an interrupted run had made
    learned: list[str]  # ids of the rules that --learn saved
