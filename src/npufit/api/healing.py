"""`npufit fix --run`: applies the rules, then cures what the toolchain still gets wrong, and says what is confirmed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from npufit.api.fixing import Fixed, FixOptions, fix_graph
from npufit.api.request import optional_path
from npufit.confirmation.result import ConfirmedResult
from npufit.confirmation.running import confirm_by_run
from npufit.device.session import Session
from npufit.errors import InputError
from npufit.graph import Graph, save
from npufit.graph.checker import checked
from npufit.graph.work import operations
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.repair.alternatives import Rewriter
from npufit.repair.measuring import Measurement, ModelTester
from npufit.repair.overflow import made_up_sample
from npufit.repair.repairer import Attempt, Repairer
from npufit.repair.result import FaultReport, fault_reports, learned_rules, unconfirmed
from npufit.report.fix import heal_document
from npufit.rewrites.sample_values import SampleValues
from npufit.rules.profiles import existing_profile, merge_profile
from npufit.rules.target import Target
from npufit.search.equivalence import UNCHANGED, EquivalenceCheck
from npufit.toolchain.interface import Toolchain

DEFAULT_MAX_CALLS = 30
MOST_CALLS_WITH_CRASHES = 120
_SUREST_FIRST = ("identical", "rounding", "amplified", "local-only", "noise")


class Healed(Fixed, kw_only=True):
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

    document = heal_document


def heal(
    graph: Graph, target: Target, options: FixOptions, samples: Sequence[Feeds] = (), toolchain: Toolchain | None = None
) -> tuple[Graph, Healed]:
    """The best graph that was measured, and what was shown of it. It is written before the reproducers and rules."""
    if options.learn is not None:
        existing_profile(Path(options.learn), options.data_files)
    with healing_session(target, options, toolchain) as session:
        return heal_in(session, graph, target, options, samples)


def healing_session(
    target: Target, options: FixOptions, toolchain: Toolchain | None = None
) -> AbstractContextManager[Session]:
    limit, answers = options.max_calls or DEFAULT_MAX_CALLS, result_folders(options)[0]
    return options.session(
        target, limit=limit, answers=answers, remembers=True, restart=options.restart, toolchain=toolchain
    )


def heal_in(
    session: Session,
    graph: Graph,
    target: Target,
    options: FixOptions,
    samples: Sequence[Feeds],
    *,
    applies_rules: bool = True,
) -> tuple[Graph, Healed]:
    """Without `applies_rules`, `graph` is not the user's model but already what the rules have made of it."""
    search = options.for_search
    planned_with = search if applies_rules else replace(search, keep=[node.name for node in graph.nodes])
    start, planned = fix_graph(graph, target, planned_with, samples)
    repairer, factor = _repairer(start, planned, target, options, samples, session)
    is_users = applies_rules and options.model is not None
    as_given = _measure_own_file(options.graph, target, session, samples) if is_users else None
    own, best = repairer.repair(graph, is_rewritten=bool(planned.rewrites))
    fixed, measured = _with_measured(planned, own, best), best.measured
    fixed.before = as_given or fixed.before
    if options.output is not None:
        save(checked(measured.graph, graph), Path(options.output))
    cured_rules = {rule for one in fixed.rewrites for rule in one.cured}
    result = Healed(
        **structs.asdict(fixed),
        confirmed=measured.is_confirmed_right and measured.result.ok,
        confirmed_right=measured.is_confirmed_right,
        toolchain=f"{session.toolchain.name} {session.toolchain.version}".strip(),
        platform=session.toolchain.platform,
        unconfirmed=list(unconfirmed(measured, session, target, cured_rules, factor)),
        faults=list(fault_reports(repairer, best, target, result_folders(options)[1])),
        calls=session.calls + session.extra_calls,
        resumed_calls=session.resumed_calls,
        learned=[],
    )
    if options.learn is not None:
        rules = learned_rules(repairer, best)
        merge_profile(Path(options.learn), rules, "fix", toolchain=result.toolchain, target=target.name or "")
        result.learned = [rule.id for rule in rules]
    return measured.graph, result


def _measure_own_file(
    graph: Graph, target: Target, session: Session, samples: Sequence[Feeds]
) -> ConfirmedResult | None:
    """One more call, for an imported file that the toolchain reads. The repair goes on from its ONNX form."""
    if session.left < 2 or not session.toolchain.takes_own_file(graph):
        return None
    return confirm_by_run(graph, target, session, samples or [random_inputs(graph)]).result


def result_folders(options: FixOptions) -> tuple[Path | None, Path | None]:
    """Those for the saved answers and for the reproducers. A bad path is refused now, before any call is made."""
    output, reproducers, answers = optional_path(options.output), optional_path(options.reproducers), None
    if output and (output.is_file() or not output.exists()):  # a device such as /dev/null has no folder beside it
        reproducers = reproducers or output.with_name(f"{output.stem}.faults")
        answers = output.with_name(f".{output.name}.npufit-state")
    if reproducers and not next(one for one in (reproducers, *reproducers.parents) if one.exists()).is_dir():
        raise InputError(f"{reproducers} is a file, or lies under one. Name a folder with --reproducers.")
    options.claim(reproducers=reproducers)
    return answers, reproducers


def _repairer(
    start: Graph, planned: Fixed, target: Target, options: FixOptions, samples: Sequence[Feeds], session: Session
) -> tuple[Repairer, float]:
    """One that goes on from the result of plain `fix`, and the factor by which any random inputs were made smaller."""
    cap = options.max_added_compute
    room = None if cap is None else planned.operations_before * (1 + cap / 100) - planned.operations_after
    rewriter = Rewriter(start, target, options.for_search, SampleValues(samples) if samples else None, room)
    rewriter.slower = {one.node: next(iter(one.reasons.values())) for one in planned.left if one.because == "slower"}
    made_up, factor = ({}, 1.0) if samples else made_up_sample(start)
    tester = ModelTester(session, target, samples or [made_up])
    most_calls = None if options.max_calls else MOST_CALLS_WITH_CRASHES
    return Repairer(tester, rewriter, EquivalenceCheck(start, samples), most_calls), factor


def _with_measured(planned: Fixed, own: Measurement, best: Attempt) -> Fixed:
    """The result of plain `fix`, with the measurements in place of its predictions, and with the further rewrites."""
    measured = best.measured
    if measured is own:
        planned = structs.replace(planned, rewrites=[], cleanups=[], left=[], advice=[], equivalence=UNCHANGED)
    equivalences = filter(None, (best.equivalence, planned.equivalence))
    failing = {node.name for node in measured.result.nodes if any(one.fails for one in node.findings)}
    found = [structs.replace(one.cure.described(), cured=[f"toolchain-{one.group.kind}"]) for one in best.all_changes]
    return structs.replace(
        planned,
        before=own.result,
        after=measured.result,
        rewrites=[*planned.rewrites, *found],
        cleanups=[*planned.cleanups, *(words for one in best.cleaned for words in one.cleanups)],
        left=[entry for entry in planned.left if entry.node in failing],
        equivalence=max(equivalences, key=lambda one: _SUREST_FIRST.index(one.status)),
        operations_after=sum(map(operations, measured.graph.ops())),
        advice=planned.advice if failing and not best.all_changes else [],
    )
