"""What a run has shown: each fault with its cure and reproducer, what stays unconfirmed, and the rules to learn."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct

from npufit.confirmation.findings import toolchain_label
from npufit.device.fault import FailingKind, Fault, Reproduction, kind_of_failure
from npufit.device.session import Session
from npufit.errors import InputError
from npufit.learning import Example, learn, rules_of
from npufit.reduction.bundle import check_folder, write_bundle
from npufit.reduction.secrets import secrets
from npufit.repair.faults import FaultGroup, SiteChange, ops_at, types_at
from npufit.repair.measuring import Measurement
from npufit.repair.repairer import Attempt, Repairer
from npufit.repair.testing import CALLS_OF_A_MEASUREMENT
from npufit.rules import schema
from npufit.rules.schema import Rule
from npufit.rules.target import Target
from npufit.toolchain.interface import Toolchain

_OF_OUTPUTS = ("toolchain-wrong-output", "toolchain-ruined-output")
_LOUD_NOISE = (
    " No layer is beyond the device's noise, but on this input that noise is loud enough to hide a fault or to spoil "
    "the output. `npufit compare` shows where the error grows."
)


class FaultReport(Struct, kw_only=True):
    kind: FailingKind
    status: Literal["cured", "remains"]
    ops: list[str]  # of one site; empty when the fault could not be located
    nodes: list[str]  # of all its sites
    message: str
    cure: list[str] = []  # the chain of rewrites that the written model has there
    cleanups: list[str] = []  # of the whole model, in words, where those are the cure
    tried: dict[str, str] = {}  # each alternative that was run, and what became of it
    reproducer: str | None = None  # a folder
    reproducer_has_your_values: bool = False  # it would: synthetic ones did not show the fault. None is written


def fault_reports(repairer: Repairer, best: Attempt, target: Target, reproducers: Path | None) -> Iterator[FaultReport]:
    """Also writes each fault's reproducer into the folder `reproducers`."""
    for one in best.cleaned:
        yield FaultReport(kind="crash", status="cured", ops=[], nodes=[], message=one.message, cleanups=one.cleanups)
    for group in repairer.real_groups(best):
        changes = [change for change in best.all_changes if change.group is group]
        sites = [*group.sites, *(change.site for change in changes)]
        report = FaultReport(
            kind=group.kind,
            status="cured" if repairer.is_cured(group, best) else "remains",
            ops=group.types,
            nodes=list(dict.fromkeys(op.node.origin for site in sites for op in ops_at(group.graph, site))),
            message=group.message,
            cure=list(dict.fromkeys(name for change in changes for name in change.cure.chain.rewrite_ids)),
            tried=group.tried,
        )
        if reproducers and (shown := group.reproduction):
            report.reproducer_has_your_values = bool(secrets(shown.piece))
            if not report.reproducer_has_your_values:
                report.reproducer = str(_write(reproducers, group.kind, shown, repairer.session.toolchain, target))
        yield report
    for fault in _ungrouped_faults(repairer, best):
        ops, nodes = types_at(best.measured.graph, fault.site), list(fault.site)
        yield FaultReport(kind=fault.reported_kind, status="remains", ops=ops, nodes=nodes, message=fault.message)


def _ungrouped_faults(repairer: Repairer, best: Attempt) -> Iterator[Fault]:
    """What is wrong with the written model and had no cure sought, for want of calls or of a place."""
    measured = best.measured
    yield from (fault for fault in measured.faults if not repairer.group_of(fault, best))
    if measured.has_crashed and not measured.faults:
        yield Fault(kind_of_failure(measured.outcome), (), measured.outcome.message)
    elif not measured.is_examined:
        yield from (
            Fault("wrong-result", (), one.message) for one in measured.result.findings if one.rule in _OF_OUTPUTS
        )


def _write(root: Path, kind: FailingKind, shown: Reproduction, toolchain: Toolchain, target: Target) -> Path:
    """Writes a reproducer's folder, named after its content, so that it replaces only an untouched copy of itself."""
    piece, outcome = shown.piece, shown.outcome
    words = [*(op.type for op in itertools.islice(piece.graph.ops(), 3)), kind, piece.digest[:6]]
    stem = re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower())
    folders = (root / (f"{stem}-{serial}" if serial else stem) for serial in itertools.count())
    folder = next(filter(_is_free, folders))
    exact_kind = kind if outcome.status == "ok" else kind_of_failure(outcome)
    write_bundle(folder, piece.graph, piece.feeds, exact_kind, outcome, toolchain, target, synthetic=piece.synthetic)
    return folder


def _is_free(folder: Path) -> bool:
    with suppress(InputError):
        check_folder(folder)
        return True
    return not os.path.lexists(folder)


def unconfirmed(
    measured: Measurement, session: Session, target: Target, cured_rules: set[str], factor: float
) -> Iterator[str]:
    """What the run could not show.

    `cured_rules` were rewritten away before the toolchain was asked. Random inputs were made smaller by `factor`.
    """
    if factor < 1 and not measured.has_crashed:
        yield (
            f"That your values stay in range: random inputs take this model beyond float16, so they were divided by "
            f"{1 / factor:g}. Try typical data with --inputs."
        )
    if not measured.has_crashed and not measured.verdicts:
        cause = "ONNX Runtime cannot run it as the reference" if session.runs_models else "this toolchain only builds"
        yield f"That the results are right: {cause}."
    elif not measured.has_crashed and not measured.is_examined:
        yield "That every layer is right: the calls did not suffice to try them all."
    elif not measured.is_wrong:
        for output in measured.doubtful_outputs:
            remark = output.usability.remark or f"is {output.error:.1%} off"
            cause = "" if output.answer == "uncompared" else _LOUD_NOISE
            yield f"That the output {output.name!r} is right: it {remark}.{cause} Try typical data with --inputs."
    if measured.has_unseen_layers:
        yield "That every layer is right: the toolchain fails when they are exposed, and has not run each by itself."
    elif measured.has_untried_fusions:
        yield "That no wrong fusion hides in the outputs' noise: not all neighbours could be run together."
    if not measured.has_crashed and not measured.outcome.placement:
        yield "Where nodes run: the toolchain does not say. A runner can, by writing {placement}."
    on_boards = cured_rules & {rule.id for rule in target.rules if rule.seen_on == "board"}
    if on_boards and session.toolchain.platform != "board":
        yield f"The cure of {', '.join(sorted(on_boards))}, which only a board is known to show."
    if not measured.result.ok and session.left < CALLS_OF_A_MEASUREMENT:
        yield f"Whether more can be cured: the limit of {session.limit} calls was reached. --max-calls raises it."


def learned_rules(repairer: Repairer, best: Attempt) -> list[Rule]:
    """Rules for each fault that name its cure. What ran well in `best` keeps them from saying too much."""
    groups, platform = repairer.real_groups(best), repairer.session.toolchain.platform
    cured = [change for change in best.all_changes if repairer.is_cured(change.group, best)]
    source = f"npufit fix --run with {toolchain_label(best.measured.result.toolchain)}"
    seen_on = schema.seen_on(platform)
    rules: dict[str, Rule] = {}
    for kind in get_args(FailingKind):
        sites = [(group, site) for group in groups if group.kind == kind for site in group.sites]
        failing = {Example(*ops_at(group.graph, site)): (group, site) for group, site in sites}
        healthy = _healthy_examples(best.measured, {link.op for example in failing for link in example.links})
        for hypothesis in learn(list(failing), healthy):
            covered = [failing[example] for example in hypothesis.failing]
            own = list(dict.fromkeys(group for group, _ in covered))
            cures = _rewrite_ids(own, [change for change in cured if (change.group, change.site) in covered])
            hypothesis = replace(hypothesis, is_local=not all(group.shows_alone for group in own))
            learned = rules_of(hypothesis, "learned", kind, rewrites=cures, source=source, seen_on=seen_on)
            rules |= {rule.id: rule for rule in learned}
    return list(rules.values())


def _healthy_examples(measured: Measurement, types: Collection[str]) -> list[Example]:
    """The healthy operators of these types, alone and with each healthy producer."""
    if measured.has_crashed:
        return []
    faulty = {name for fault in measured.faults for name in fault.site}
    ops = [op for op in measured.graph.ops() if op.type in types and op.name not in faulty]
    pairs = [(before, op) for op in ops for before in op.producers if before.name not in faulty]
    return [*map(Example, ops), *(Example(*pair) for pair in pairs)]


def _rewrite_ids(groups: Sequence[FaultGroup], changes: Sequence[SiteChange]) -> list[str]:
    names = [name for change in changes for name in change.cure.chain.rewrite_ids]
    # `fix` may start at any operator of a pattern, so each gets a rewrite that was right when run alone.
    for group in groups if changes else ():
        names += {one.anchor: one.rewrite for one in reversed(group.choices) if not one.is_on_cpu}.values()
    return list(dict.fromkeys(names))
