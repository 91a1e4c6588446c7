"""`npufit probe`: measures what a toolchain really does, and writes it down as rules."""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec import Struct

from npufit.api.report import Report
from npufit.api.request import (
    File,
    NameList,
    Request,
    command,
    optional_path,
    paths,
    require_at_least,
    separated,
    silent,
)
from npufit.device.session import Progress, Session
from npufit.device.timing import OutOfTimeError
from npufit.errors import InputError, ToolchainError
from npufit.numerics.samples import random_inputs
from npufit.prediction.judge import Judge
from npufit.probing.case import Case
from npufit.probing.folder import export_suite, import_suite, require_empty
from npufit.probing.measuring import ProbeState
from npufit.probing.migration import migrate_state, released_setup
from npufit.probing.model_cases import model_cases
from npufit.probing.pace import Pace
from npufit.probing.profile import Measurements, learn_profile
from npufit.probing.result import CaseResult, CaseStatus, LearnedRule, RuleComparison, Support
from npufit.probing.run import ProbeRun
from npufit.probing.suite import CaseSelection, Suite
from npufit.report.probe import export_document, probe_document
from npufit.rules.describe import is_chain
from npufit.rules.profiles import existing_profile
from npufit.rules.schema import Unfinished
from npufit.rules.target import Target
from npufit.toolchain.journal import FORMAT, StateFile


@dataclass(kw_only=True)
class ProbeOptions(Request):
    export: File | None = None
    output: File | None = None
    import_from: File | None = None
    op: NameList = ()
    form: NameList = ()
    quick: bool = False
    minutes: float | None = None  # after which it stops, with a profile of what it has measured
    pack: int = 64
    seed: int = 0
    on: Literal["board", "emulator"] | None = None  # what is behind a runner
    label: str = ""  # the toolchain's name and version, where it does not tell them itself
    restart: bool = False
    html: File | None = None
    progress: Progress = silent

    @cached_property
    def selection(self) -> CaseSelection:
        return CaseSelection(separated(self.op), separated(self.form), self.quick, self.seed)

    @property
    def is_thorough(self) -> bool:
        return self.model is None and not self.quick and not self.form


class Probed(Report, Struct, kw_only=True, dict=True):
    command = "probe"
    document = probe_document

    claim: str = "confirmed"
    toolchain: str
    platform: str
    target: str | None
    profile: str | None = None
    toolchain_calls: int = 0
    reports_placement: bool
    totals: dict[CaseStatus, int]
    presumed: int
    pending: list[str] = []  # folders of an exported suite that still wait for their outputs
    unfinished: Unfinished | None = None  # when the minutes ran out
    support: list[Support]
    rules: list[LearnedRule]
    comparisons: list[RuleComparison]
    cases: list[CaseResult]
    notes: list[str] = []


class Exported(Report, Struct, kw_only=True, dict=True):
    command = "probe"
    document = export_document

    folder: str
    cases: int
    pending: list[str]
    notes: list[str]


@command(ProbeOptions)
def probe(options: ProbeOptions) -> Probed | Exported:
    """Measure what a toolchain really does. The keywords are the options of `npufit probe`."""
    started = time.monotonic()
    _refuse_contradictions(options)
    target = options.resolve(required=False)
    options.claim(output=options.output, export=options.export)
    options.check_outputs(html=options.html)
    options.also_read += paths(options.import_from or ())
    if options.output is not None:
        existing_profile(Path(options.output), options.data_files)
    if options.export is not None:
        return _export(Path(options.export), target, options).attach(options)
    if options.import_from is not None:
        result = _result(import_suite(Path(options.import_from), target, options.progress), target, options)
    else:
        with options.session(target) as session:
            session.tell = silent  # hundreds of calls are better shown by `progress`
            result = probe_toolchain(session, target, options, started)
    return result.attach(options).with_page(options.html)


def probe_toolchain(session: Session, target: Target, options: ProbeOptions, started: float | None = None) -> Probed:
    started = session.clock() if started is None else started
    pace = Pace(session, options.minutes, started, options.pack, options.progress)
    try:
        cases, suite, notes = _first_cases(target, options, pace.progress)
    except OutOfTimeError:
        raise InputError(f"--minutes {options.minutes:g} ran out before the first call. Allow more.") from None
    Judge(target, cases[0].graph)  # a mistake in a profile should show now, and not after the last call
    state = _state_file(session, target, options, cases, suite)
    cases += suite.exported() if suite else []  # a state is known by the other cases, as in earlier releases
    saved_before = state.state.measured

    def update(found: Measurements) -> None:
        if state.is_kept:
            _result(found, target, options)

    run = ProbeRun(session, state, target, cases, suite, pace, options.pack, update)
    try:
        found = run.finish(is_quick=options.quick, is_thorough=options.is_thorough)
    except OutOfTimeError:
        found = run.so_far()
        if state.state.measured == saved_before:
            notes.append("The time ran out before anything new was measured. Allow more --minutes.")
    except (KeyboardInterrupt, SystemExit, ToolchainError):
        if state.is_kept and state.state.measured != saved_before:
            with suppress(InputError):  # such as a full disk, which must not hide why the run ended
                update(run.so_far())
                options.tell(f"{options.output} holds what was measured so far. The same command goes on from there.")
        raise
    result = _result(found, target, options)
    if result.unfinished is None:
        state.discard()
    result.toolchain_calls, result.notes = session.calls, notes
    return result


def _export(folder: Path, target: Target, options: ProbeOptions) -> Exported:
    require_empty(folder)
    cases, suite, notes = _first_cases(target, options, options.progress)
    cases += suite.exported() if suite else []
    pending = export_suite(folder, cases, options.pack, options.progress, is_thorough=options.is_thorough)
    return Exported(folder=str(folder), cases=len(cases), pending=pending, notes=notes)


def _refuse_contradictions(options: ProbeOptions) -> None:
    has_model, chooses_from_suite = options.model is not None, options.form or options.quick
    if options.is_run + (options.export is not None) + (options.import_from is not None) != 1:
        raise InputError(
            "Say in one way how to run the cases: --run, --runner 'CMD ...', --export DIR or --import DIR."
        )
    if not has_model and (options.shape or options.inputs):
        raise InputError("--shape and --inputs describe a model. Give MODEL, or leave them out.")
    if has_model and chooses_from_suite:
        raise InputError("--form and --quick choose from the built-in suite, which MODEL replaces. Leave them out.")
    if options.import_from and (has_model or options.op or chooses_from_suite):
        raise InputError("--import takes its cases from the folder. Choose them when you export it.")
    if options.export and (options.output or options.html):
        raise InputError("--export measures nothing yet. Give -o and --html later, with --import.")
    if options.on and options.run and options.runner is None:
        raise InputError("--on goes with --runner or --import. A built-in toolchain knows where it runs.")
    if options.on not in (None, "board", "emulator"):
        raise InputError(f"--on is {options.on!r}. Choose board or emulator.")
    if options.minutes is not None and not options.is_run:
        raise InputError("--minutes limits the calls of --run or --runner. Leave it out.")
    if options.minutes is not None and not options.minutes > 0:
        raise InputError(f"--minutes is {options.minutes}. Give a number of minutes above 0.")
    require_at_least(0, seed=options.seed)
    require_at_least(1, pack=options.pack)


def _first_cases(
    target: Target, options: ProbeOptions, progress: Progress
) -> tuple[list[Case], Suite | None, list[str]]:
    """The cases to begin with, the suite that can make more of them, and notes."""
    if options.model is not None:
        samples = options.samples or [random_inputs(options.graph, options.seed)]
        cases, notes = model_cases(options.graph, samples, options.selection.ops)
        return cases, None, notes
    newest_opset = target.release.newest_opset if target.release else None
    suite, cases = Suite(options.selection, target.scheme, newest_opset), []
    for index, family in enumerate(suite.families):
        progress("Building cases", index, len(suite.families))
        cases += suite.first_round(family)
    if not cases:
        raise InputError("No case has both that operator and that form. Widen --op or --form.")
    return cases, suite, []


def _state_file(
    session: Session, target: Target, options: ProbeOptions, cases: Sequence[Case], suite: Suite | None
) -> StateFile[ProbeState]:
    """The hidden file beside the profile. A device such as /dev/null has none."""
    asked = [(case.name, case.digest) for case in cases]
    run = hashlib.sha256(repr((session.identity, options.selection, options.label, asked)).encode()).hexdigest()
    output, path = optional_path(options.output), None
    if output and (output.is_file() or not output.exists()):
        path = output.with_name(f".{output.name}.probe-state.json")
    if path and path.exists() and not options.restart:
        called = options.runner, options.tool_option
        setup = released_setup(session.toolchain.name, target, options.selection, called, options.label)
        migrate_state(path, run, setup, cases, suite, options.tell)
    return StateFile(path, ProbeState(FORMAT, run, "", {}), options.tell, restart=options.restart)


def _result(found: Measurements, target: Target, options: ProbeOptions) -> Probed:
    """Learns the rules, writes the profile if anything was measured, and sums up."""
    found = replace(found, toolchain=options.label or found.toolchain, platform=options.on or found.platform)
    output = optional_path(options.output) if found.cases else None
    rules, comparisons = learn_profile(found, target, output)
    verdicts = {case: found.measured[case.name] for case in found.cases}
    cases = [
        CaseResult(case.name, case.subject, case.is_quantized, one.status, one.detail, one.presumed)
        for case, one in verdicts.items()
    ]
    return Probed(
        toolchain=found.toolchain,
        platform=found.platform,
        target=target.name,
        profile=str(output) if output else None,
        reports_placement=any(one.placements for one in verdicts.values()),
        totals=dict(Counter(case.status for case in cases).most_common()),
        presumed=sum(case.presumed for case in cases),
        pending=list(found.pending),
        unfinished=found.unfinished,
        support=_support(cases),
        rules=rules,
        comparisons=comparisons,
        cases=cases,
    )


def _support(cases: Sequence[CaseResult]) -> list[Support]:
    counts: dict[str, tuple[Counter[CaseStatus], Counter[CaseStatus]]] = defaultdict(lambda: (Counter(), Counter()))
    for case in cases:
        counts[case.subject][case.quantized][case.status] += 1
    ordered = sorted(counts, key=lambda subject: (is_chain(subject), subject))
    return [Support(subject, *(dict(side.most_common()) for side in counts[subject])) for subject in ordered]
