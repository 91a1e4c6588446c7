"""The whole of `probe` with a toolchain at hand."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from npufit.errors import InputError
from npufit.graph import Graph
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.prediction.judge import Judge
from npufit.probing.case import Case
from npufit.probing.faults import Fault
from npufit.probing.measuring import Measurer, Progress, Saved
from npufit.probing.model_cases import model_cases, on_worst_samples
from npufit.probing.result import ProbeResult
from npufit.probing.rounds import Rounds
from npufit.probing.suite import Selection, Suite, controls
from npufit.probing.summary import Survey, conclude
from npufit.probing.verdicts import allow_for_loud_noise, settle_precision
from npufit.rules.target import Target
from npufit.toolchain.journal import FORMAT, StateFile
from npufit.toolchain.seam import Toolchain

DEFAULT_PACK_SIZE = 64
_IDENTITY_VERSION = "0.2.0"  # part of the saved state's format: with another, no interrupted run would resume


@dataclass(frozen=True)
class Options:
    selection: Selection = field(default_factory=Selection)
    model: Graph | None = None
    samples: Sequence[Feeds] = ()
    pack_size: int = DEFAULT_PACK_SIZE
    platform: str | None = None  # what is behind a runner, in the user's word
    label: str = ""  # the toolchain's name and version, where it does not tell them itself
    command: str = ""  # the runner and the tool options, which a resumed run must share
    adapts_time_limit: bool = True
    restart: bool = False

    @property
    def is_thorough(self) -> bool:
        return self.model is None and not self.selection.is_quick and not self.selection.forms


def _silent(*_: object) -> None:
    pass


def first_cases(target: Target, options: Options, progress: Progress) -> tuple[list[Case], Suite | None, list[str]]:
    """The cases to begin with, the suite that can make more of them, and notes."""
    if options.model is not None:
        samples = options.samples or [random_inputs(options.model, options.selection.seed)]
        cases, notes = model_cases(options.model, samples, options.selection.ops)
        return cases, None, notes
    newest_opset = target.release.newest_opset if target.release else None
    suite, cases = Suite(options.selection, target.scheme, newest_opset), []
    for index, family in enumerate(suite.families):
        progress("Building cases", index, len(suite.families))
        cases += suite.first_round(family)
    if not cases:
        raise InputError("No case has both that operator and that form. Widen --op or --form.")
    return cases, suite, []


def probe(
    toolchain: Toolchain,
    target: Target,
    output: Path | None,
    options: Options,
    *,
    progress: Progress = _silent,
    tell: Callable[[str], None] = _silent,
) -> ProbeResult:
    cases, suite, notes = first_cases(target, options, progress)
    Judge(target, cases[0].graph)  # a mistake in a profile should show now, and not after the last call
    empty = Saved(FORMAT, _identity(toolchain, target, options, cases), "", {})
    journal = StateFile(_state_path(output), empty, tell, restart=options.restart)
    measurer = Measurer(
        toolchain,
        journal,
        target.precision or toolchain.float_precision,
        controls(target.scheme),
        pack_size=options.pack_size,
        adapts_time_limit=options.adapts_time_limit,
        progress=progress,
    )
    measurer.usual = target.usual_precision
    measurer.measure(cases, "Probing")
    measurer.usual = measurer.usual or settle_precision(cases, measurer.measured)
    cases = on_worst_samples(cases, measurer.measured)
    allow_for_loud_noise(cases, measurer.measured)
    tested: list[Fault] = []
    if suite:
        measurer.confirm_placement(cases)  # or the rounds would chase a limit on partitions
        rounds = Rounds(suite, measurer, cases)
        rounds.run(is_quick=options.selection.is_quick)
        cases, tested = rounds.cases, rounds.tested
    measurer.confirm_all(cases)
    own_name = (
        "a runner" if toolchain.name == "runner" else f"{toolchain.name} {toolchain.version or journal.state.version}"
    )
    name, platform = options.label or own_name.strip(), options.platform or toolchain.platform
    result = conclude(Survey(cases, measurer.measured, name, platform, options.is_thorough, tested), target, output)
    journal.discard()
    result.toolchain_calls, result.notes = toolchain.calls, notes
    return result


def _state_path(output: Path | None) -> Path | None:
    """A device such as /dev/null has no file of ours beside it."""
    if output is None or (output.exists() and not output.is_file()):
        return None
    return output.with_name(f".{output.name}.probe-state.json")


def _identity(toolchain: Toolchain, target: Target, options: Options, cases: Sequence[Case]) -> str:
    setting = (_IDENTITY_VERSION, toolchain.name, target.name, target.tools, target.firmware, target.precision)
    digest = hashlib.sha256(repr((setting, options.selection, options.command, options.label)).encode())
    for case in cases:
        digest.update(case.name.encode(errors="replace"))
        for array in (*case.feeds.values(), *(weight.array for weight in case.graph.weights.values())):
            digest.update(array.tobytes())
    return digest.hexdigest()
