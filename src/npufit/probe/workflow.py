"""The whole of `probe` with a toolchain at hand."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from npufit.check.judge import Judge
from npufit.errors import InputError
from npufit.graph import Graph
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.probe.case import Case
from npufit.probe.journal import Journal
from npufit.probe.lessons import Fault, faults
from npufit.probe.measuring import Measurer, Progress
from npufit.probe.model_cases import model_cases
from npufit.probe.result import Measurement, ProbeResult
from npufit.probe.suite import Selection, Suite, controls
from npufit.probe.summary import Bench, conclude
from npufit.probe.verdicts import allow_for_loud_noise
from npufit.targets.target import Target
from npufit.toolchains.seam import Toolchain

DEFAULT_PACK_SIZE = 64
_ROUNDS = 3  # of looking closer
_NEIGHBOURS = {"wrong-result": 32, "crash": 16, "fallback": 8}  # new cases a round, around each such fault
_MOST_A_FAMILY = 64


@dataclass(frozen=True)
class Options:
    selection: Selection = field(default_factory=Selection)
    model: Graph | None = None
    feeds: Feeds | None = None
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
        feeds = options.feeds or random_inputs(options.model, options.selection.seed)
        cases, skipped = model_cases(options.model, feeds, options.selection.ops)
        note = f"{len(skipped)} operators have bodies or shapes known only at run time, and were left out"
        return cases, None, [f"{note}; the first is {skipped[0]}."] if skipped else []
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
    state = output.with_name(f".{output.name}.probe-state.json") if output and not _is_device(output) else None
    journal = Journal(state, _identity(toolchain, target, options, cases), tell, restart=options.restart)
    measurer = Measurer(
        toolchain,
        journal,
        target.precision or toolchain.float_precision,
        controls(target.scheme),
        pack_size=options.pack_size,
        adapts_time_limit=options.adapts_time_limit,
        progress=progress,
    )
    measurer.measure(cases, "Probing")
    allow_for_loud_noise(cases, measurer.measured)
    fresh = cases
    known: list[Fault] = []
    for _ in range(0 if suite is None else 1 if options.selection.is_quick else _ROUNDS):
        assert suite is not None
        surprising = {case.family for case in fresh if _is_surprise(case, measurer.measured[case.name], known)}
        known = faults(cases, measurer.measured)
        fresh = _closer(suite, cases, measurer.measured, known, surprising)
        measurer.measure(fresh, "Looking closer")
        cases = cases + fresh
        allow_for_loud_noise(cases, measurer.measured)
    measurer.second_look(cases)
    own_name = "a runner" if toolchain.name == "runner" else f"{toolchain.name} {toolchain.version or journal.version}"
    name = options.label or own_name.strip()
    bench = Bench(name, options.platform or toolchain.platform)
    result = conclude(cases, measurer.measured, target, bench, output, is_thorough=options.is_thorough)
    journal.discard()
    result.toolchain_calls, result.notes = toolchain.calls, notes
    return result


def _is_device(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _is_surprise(case: Case, found: Measurement, known: Sequence[Fault]) -> bool:
    kinds = {fault.kind for fault in known if fault.explains(case)}
    return found.kind not in kinds if found.kind else bool(kinds) and found.status == "right" and not found.is_faint


def _closer(
    suite: Suite, cases: Sequence[Case], measured: Mapping[str, Measurement], known: list[Fault], families: set[str]
) -> list[Case]:
    """More cases around each fault, for as long as its rule fails to predict them."""
    healthy = defaultdict(list)
    for case in cases:
        if measured[case.name].status == "right":
            healthy[case.family].append(case)
    fresh: list[Case] = []
    spent: Counter[str] = Counter()
    for fault in known:
        by_family = defaultdict(list)
        for case in fault.cases:
            if case.family in families and not measured[case.name].presumed:
                by_family[case.family].append(case)
        # A fault of the operator as such, or of its quantised form, has no border to look for.
        has_border = any(condition.key[1] != "quantized" for condition in fault.lesson.conditions)
        for family, failing in by_family.items() if has_border or len(fault.lesson.links) > 1 else ():
            count = min(_NEIGHBOURS[fault.kind], _MOST_A_FAMILY - spent[family])
            fresh += suite.around(failing, healthy[family], count)
            spent[family] += count
    return sorted(fresh, key=lambda case: len(case.ops))


def _identity(toolchain: Toolchain, target: Target, options: Options, cases: Sequence[Case]) -> str:
    setting = (version("npufit"), toolchain.name, target.name, target.tools, target.firmware, target.precision)
    digest = hashlib.sha256(repr((setting, options.selection, options.command, options.label)).encode())
    for case in cases:
        digest.update(case.name.encode(errors="replace"))
        for array in (*case.feeds.values(), *(weight.array for weight in case.graph.weights.values())):
            digest.update(array.tobytes())
    return digest.hexdigest()
