"""`fix --run` from start to end: the rules first, then the toolchain, then the account of what is confirmed."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from npufit.api.fixing import Fixed, fix_graph
from npufit.confirmation.findings import toolchain_label
from npufit.device.answers import AnswerFolder
from npufit.device.piece import Piece
from npufit.device.session import OutOfCallsError, Session
from npufit.graph import Graph
from npufit.graph.work import operations
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.repair.account import Account
from npufit.repair.faults import Symptom
from npufit.repair.forms import Workshop
from npufit.repair.lessons import learned_rules
from npufit.repair.loop import Attempt, Loop
from npufit.repair.measuring import Measurement, ModelTester
from npufit.repair.result import HealResult
from npufit.rewrites.sample_values import SampleValues
from npufit.rules.profiles import merge_profile
from npufit.rules.target import Target
from npufit.search.equivalence import UNCHANGED, EquivalenceCheck
from npufit.search.options import SearchOptions
from npufit.toolchain.seam import Toolchain

_SUREST_FIRST = ("identical", "rounding", "amplified", "local-only", "noise")


@dataclass(frozen=True)
class HealOptions:
    max_calls: int
    reproducers: Path | None = None  # a folder; None writes none
    learn: Path | None = None  # a profile to add to
    state: Path | None = None  # a folder for the answers so far; None cannot resume
    identity: str = ""  # the toolchain's command and options
    restart: bool = False


def heal(
    graph: Graph,
    target: Target,
    toolchain: Toolchain,
    options: HealOptions,
    fix_options: SearchOptions | None = None,
    samples: Sequence[Feeds] = (),
    *,
    write: Callable[[Graph], None] = lambda _: None,
    tell: Callable[[str], None] = lambda _: None,
) -> tuple[Graph, HealResult]:
    """The best graph that was measured, and the account of it. `write` gets it before anything else is written."""
    with _device(toolchain, options, tell) as device:
        healing = _Healing(graph, target, device, fix_options or SearchOptions(), samples)
        own = healing.meter.run(graph, "your model as it is")
        best = healing.improve(own)
        write(best.measured.graph)
        return best.measured.graph, healing.result(own, best, options)


@contextmanager
def _device(toolchain: Toolchain, options: HealOptions, tell: Callable[[str], None]) -> Iterator[Session]:
    """Its answers outlive only a run that was cut short, as by Ctrl-C or a board that dropped out."""
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        identity = repr((toolchain.name, toolchain.time_limit, options.identity))
        answers = AnswerFolder(options.state or Path(scratch, "answers"), identity)
        if options.restart:
            answers.delete()
        yield Session(toolchain, limit=options.max_calls, answers=answers, tell=tell)
        answers.delete()


class _Healing:
    def __init__(
        self, graph: Graph, target: Target, device: Session, options: SearchOptions, samples: Sequence[Feeds]
    ) -> None:
        self._target, self._device = target, device
        self._start, self._planned = fix_graph(graph, target, options, samples)
        values = SampleValues(samples) if samples else None
        planned, cap = self._planned, options.max_added_compute
        room = None if cap is None else planned.operations_before * (1 + cap / 100) - planned.operations_after
        workshop = Workshop(self._start, target, options, values, room)
        self.meter = ModelTester(device, target, samples or [random_inputs(graph)])
        self._loop = Loop(self.meter, workshop, EquivalenceCheck(self._start, samples))

    def improve(self, own: Measurement) -> Attempt:
        """The best attempt, which may be the user's `own` model."""
        meter = self.meter
        # A model that runs right, and that no rule would rewrite, needs none of the clean-ups either.
        if not self._planned.rewrites and (own.result.ok or own.is_in_doubt) and meter.examine(own).result.ok:
            return Attempt(own)
        is_same = Piece(self._start, {}).model_digest == Piece(own.graph, {}).model_digest
        try:
            start = meter.examine(own if is_same else meter.run(self._start, "the model as the rules would have it"))
        except OutOfCallsError:
            return Attempt(own)
        best = self._loop.run(start)
        if not best.measured.result.ok and not is_same:
            with suppress(OutOfCallsError):
                meter.examine(own)
        self._note_inherited_faults(own, best)
        return Attempt(own) if self._is_no_gain(best.measured, own) else best

    def result(self, own: Measurement, best: Attempt, options: HealOptions) -> HealResult:
        measured, device, account = best.measured, self._device, self._account(best)
        fixed = self._fix_result(own, best)
        result = HealResult(
            **structs.asdict(fixed),
            confirmed=measured.is_confirmed_right and measured.result.ok,
            confirmed_right=measured.is_confirmed_right,
            toolchain=f"{device.toolchain.name} {device.toolchain.version}".strip(),
            platform=device.toolchain.platform,
            unconfirmed=list(account.unconfirmed({rule for one in fixed.rewrites for rule in one.cured})),
            faults=account.reports(options.reproducers),
            calls=device.calls + device.extra_calls,
            resumed_calls=device.resumed_calls,
            learned=[],
        )
        if options.learn:
            cures = [change for change in best.changes if account.is_cured(change.fault)]
            source = f"npufit fix --run with {toolchain_label(measured.result.toolchain)}"
            seen_on = None if device.toolchain.platform == "runner" else device.toolchain.platform
            rules = learned_rules(self._start, account.faults, cures, measured, source=source, seen_on=seen_on)
            merge_profile(options.learn, rules, "fix", toolchain=result.toolchain, target=self._target.name or "")
            result.learned = [rule.id for rule in rules]
        return result

    def _account(self, best: Attempt) -> Account:
        return Account(self._start, best, self._loop.faults, self._device, self._target)

    def _note_inherited_faults(self, own: Measurement, best: Attempt) -> None:
        """The faults of nodes that the rules left alone are those of the user's model as well."""
        kind = "crash" if own.has_crashed else "wrong-result"
        known = {one.site for one in own.symptoms if one.kind == kind}
        for fault in self._account(best).faults:
            sites = (site for site in fault.sites if fault.kind == kind and site not in known)
            own.note(Symptom(fault.kind, site, fault.message) for site in sites if all(map(own.graph.node, site)))

    def _is_no_gain(self, new: Measurement, own: Measurement) -> bool:
        has_lost = not new.is_better_than(own) and new.rank != own.rank
        is_further_off = new.is_wrong and new.is_further_off_than(own)
        is_less_sure = self._device.runs_models and own.is_examined and own.result.ok and not new.is_examined
        return has_lost or is_further_off or is_less_sure

    def _fix_result(self, own: Measurement, best: Attempt) -> Fixed:
        measured, planned = best.measured, self._planned
        if measured is own:
            planned = structs.replace(planned, rewrites=[], cleanups=[], left=[], advice=[], equivalence=UNCHANGED)
        equivalences = filter(None, (best.equivalence, planned.equivalence))
        failing = {node.name for node in measured.result.nodes if any(one.fails for one in node.findings)}
        found = [structs.replace(one.cure.described(), cured=[f"toolchain-{one.fault.kind}"]) for one in best.changes]
        return structs.replace(
            planned,
            before=own.result,
            after=measured.result,
            rewrites=[*planned.rewrites, *found],
            left=[entry for entry in planned.left if entry.node in failing],
            equivalence=max(equivalences, key=lambda one: _SUREST_FIRST.index(one.status)),
            operations_after=sum(map(operations, measured.graph.ops())),
            advice=planned.advice if failing and not best.changes else [],
        )
