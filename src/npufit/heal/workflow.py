"""`fix --run` from start to end: the rules first, then the toolchain, then the account of what is confirmed."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from npufit.check.judge import Judge
from npufit.confirm.findings import witness
from npufit.fix.equivalence import Comparison
from npufit.fix.options import FixOptions
from npufit.fix.result import Equivalence, FixResult
from npufit.fix.workflow import applied, fix
from npufit.graph import Graph
from npufit.graph.work import operations
from npufit.heal.bench import Bench
from npufit.heal.crashes import BrokenToolchainError
from npufit.heal.device import Device, OutOfCallsError
from npufit.heal.faults import Fault, Symptom, ops_at
from npufit.heal.forms import Change, Workshop
from npufit.heal.keepsakes import learned_rules, write_reproducer
from npufit.heal.loop import Attempt, Loop
from npufit.heal.measuring import Meter
from npufit.heal.result import FaultReport, HealResult
from npufit.heal.study import Study
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.reduce.candidate import Candidate
from npufit.reduce.synthetic import secrets
from npufit.rewrites.calibration import Calibration
from npufit.rewrites.registry import Grade
from npufit.rewrites.wiring import Style
from npufit.targets.profiles import merge_profile
from npufit.targets.target import Target
from npufit.toolchains.seam import Toolchain

_UNCHANGED = Equivalence("identical", "No node changed.", 0.0)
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
    fix_options: FixOptions | None = None,
    samples: Sequence[Feeds] = (),
    *,
    write: Callable[[Graph], None] = lambda _: None,
    tell: Callable[[str], None] = lambda _: None,
) -> tuple[Graph, HealResult]:
    """The best graph that was measured, and the account of it. `write` gets it before anything else is written."""
    with _device(toolchain, options, tell) as device:
        healing = _Healing(graph, target, device, fix_options or FixOptions(), samples)
        best = healing.run()
        write(best.measured.graph)
        return best.measured.graph, healing.account(best, options)


@contextmanager
def _device(toolchain: Toolchain, options: HealOptions, tell: Callable[[str], None]) -> Iterator[Device]:
    """Its answers outlive only a run that was cut short, as by Ctrl-C or a board that dropped out."""
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        identity = repr((toolchain.name, toolchain.time_limit, options.identity))
        device = Device(toolchain, options.state or Path(scratch, "answers"), identity, options.max_calls, tell)
        if options.restart:
            device.forget()
        try:
            yield device
        except BrokenToolchainError:
            device.forget()
            raise
        device.forget()


class _Healing:
    def __init__(
        self, graph: Graph, target: Target, device: Device, options: FixOptions, samples: Sequence[Feeds]
    ) -> None:
        self._graph, self._target, self._device = graph, target, device
        feeds = samples[0] if samples else random_inputs(graph)
        self._start, self._planned = fix(graph, target, options, samples)
        self._comparison, self._has_samples = Comparison(self._start, samples), bool(samples)
        style = Style.of(Judge(target, graph).target.scheme)
        style = replace(style, calibration=Calibration(samples) if samples else None)
        planned, cap = self._planned, options.max_added_compute
        room = None if cap is None else planned.operations_before * (1 + cap / 100) - planned.operations_after
        workshop = Workshop(self._start, target, options, style, room)
        bench = Bench(device, target.precision or device.float_precision)
        self._meter = Meter(target, feeds, bench)
        self._loop = Loop(device, self._meter, workshop, Study(workshop, feeds, bench), feeds, self._equivalence)
        self._own = self._meter.run(graph, "your model as it is")

    def run(self) -> Attempt:
        own, meter, device = self._own, self._meter, self._device
        # A model that runs right, and that no rule would rewrite, needs none of the clean-ups either.
        if not self._planned.rewrites and own.result.ok and meter.examine(own).result.ok:
            return Attempt(own)
        is_same = Candidate(self._start, {}).model_digest == Candidate(self._graph, {}).model_digest
        try:
            start = meter.examine(own if is_same else meter.run(self._start, "the model as the rules would have it"))
        except OutOfCallsError:
            return Attempt(own)
        best = self._loop.run(start)
        if not best.measured.result.ok and not is_same:
            with suppress(OutOfCallsError):
                meter.examine(own)
        # The faults of nodes that the rules left alone are those of the user's model as well.
        known = {(one.kind, one.site) for one in own.symptoms}
        kind = "crash" if own.has_crashed else "wrong-result"
        faults = (fault for fault in self._loop.faults if fault.kind == kind and self._is_real(fault, best))
        symptoms = (Symptom(fault.kind, site, fault.message) for fault in faults for site in fault.sites)
        own.note(one for one in symptoms if all(map(self._graph.node, one.site)) and (kind, one.site) not in known)
        has_lost = not best.measured.is_better_than(own) and best.measured.rank != own.rank
        is_further_off = best.measured.is_wrong and best.measured.is_further_off_than(own)
        is_unchecked = device.runs and own.is_examined and not best.measured.is_examined and own.result.ok
        return Attempt(own) if has_lost or is_further_off or is_unchecked else best

    def account(self, best: Attempt, options: HealOptions) -> HealResult:
        measured, device = best.measured, self._device
        faults = [fault for fault in self._loop.faults if self._is_real(fault, best)]
        reports = [self._report(fault, best, options.reproducers) for fault in faults]
        reports += self._strays(best)
        result = HealResult(
            **structs.asdict(self._fix_result(best)),
            confirmed=measured.result.ok and measured.is_examined,
            confirmed_right=measured.is_examined and not measured.is_wrong,
            toolchain=f"{device.name} {device.version}".strip(),
            platform=device.platform,
            unconfirmed=list(self._unconfirmed(best)),
            faults=reports,
            calls=device.calls,
            resumed_calls=device.resumed,
            learned=[],
        )
        if options.learn:
            cures = [change for change in best.changes if self._is_cured(change.fault, best)]
            source = f"npufit fix --run with {witness(measured.result.toolchain)}"
            seen_on = None if device.platform == "runner" else device.platform
            rules = learned_rules(self._start, faults, cures, measured, source=source, seen_on=seen_on)
            merge_profile(options.learn, rules, "fix", toolchain=result.toolchain, target=self._target.name or "")
            result.learned = [rule.id for rule in rules]
        return result

    def _equivalence(self, graph: Graph, changes: Sequence[Change]) -> tuple[Equivalence, list[Change]]:
        compare, found = self._comparison, self._comparison(graph)
        if found.status != "differs":
            return found, []
        inexact = [change for change in changes if change.cure.chain.grade is not Grade.EXACT]
        noisy = [one for one in inexact if one.cure.chain.grade is Grade.NOISE or one.cure.agreement.in_steps]
        is_finite = found.largest_difference != float("inf")
        # New rounding that shows in the outputs is a fair price for a wrong result, but not blindly for a fallback.
        if not self._has_samples and (optional := [one for one in noisy if one.fault.kind == "fallback"]):
            return found, optional
        if noisy and is_finite and self._has_samples:
            found = compare.noise(graph)
            return found, noisy if any(loss.is_lost for loss in found.loss) else []
        failures = compare.wrong_cures(self._start, graph, [change.cure for change in changes])
        if not failures and inexact and is_finite:
            why = "Each rewrite keeps its grade on that data; the layers after it magnify the difference."
            return Equivalence("amplified", f"{found.detail} {why}", found.largest_difference), []
        return found, [change for change in changes if change.cure.node.origin in failures] or inexact or list(changes)

    def _fix_result(self, best: Attempt) -> FixResult:
        measured, planned = best.measured, self._planned
        if measured is self._own:
            planned = structs.replace(planned, rewrites=[], cleanups=[], left=[], advice=[], equivalence=_UNCHANGED)
        equivalences = filter(None, (best.equivalence, planned.equivalence))
        failing = {node.name for node in measured.result.nodes if any(one.fails for one in node.findings)}
        found = [structs.replace(applied(one.cure), cured=[f"toolchain-{one.fault.kind}"]) for one in best.changes]
        return structs.replace(
            planned,
            before=self._own.result,
            after=measured.result,
            rewrites=[*planned.rewrites, *found],
            left=[entry for entry in planned.left if entry.node in failing],
            equivalence=max(equivalences, key=lambda one: _SUREST_FIRST.index(one.status)),
            operations_after=sum(map(operations, measured.graph.ops())),
            advice=planned.advice if failing and not best.changes else [],
        )

    def _is_real(self, fault: Fault, best: Attempt) -> bool:
        """A layer may have looked wrong only because of a fault before it."""
        is_changed = any(change.fault is fault for change in best.changes)
        return fault.is_shown_in_small or fault.proof is not None or is_changed or not self._is_cured(fault, best)

    def _is_cured(self, fault: Fault, best: Attempt) -> bool:
        measured = best.measured
        if measured.has_crashed or (fault.kind == "wrong-result" and not measured.is_examined):
            return False
        return not any(self._fault_of(symptom, best) is fault for symptom in measured.symptoms)

    def _fault_of(self, symptom: Symptom, best: Attempt) -> Fault | None:
        change = best.change_at(symptom)
        if change and change.fault.kind == symptom.kind:
            return change.fault
        faults = (fault for fault in self._loop.faults if fault.kind == symptom.kind)
        return next((fault for fault in faults if any(set(symptom.site) & set(site) for site in fault.sites)), None)

    def _report(self, fault: Fault, best: Attempt, root: Path | None) -> FaultReport:
        changes = [change for change in best.changes if change.fault is fault]
        sites = [*fault.sites, *(change.site for change in changes)]
        proof = fault.proof if root else None
        return FaultReport(
            kind=fault.kind,
            status="cured" if self._is_cured(fault, best) else "remains",
            ops=[op.type for op in ops_at(self._start, sites[0])],
            nodes=list(dict.fromkeys(op.node.origin for site in sites for op in ops_at(self._start, site))),
            message=fault.message,
            cure=list(dict.fromkeys(rewrite.id for one in changes for rewrite in one.cure.chain.rewrites)),
            tried=fault.tried,
            reproducer=str(write_reproducer(root, fault, proof, self._device, self._target))
            if root and proof
            else None,
            reproducer_has_your_values=proof is not None and bool(secrets(proof.piece)),
        )

    def _strays(self, best: Attempt) -> Iterator[FaultReport]:
        """What is wrong with the written model and was never studied, for want of calls or of a place."""
        measured = best.measured
        symptoms = [symptom for symptom in measured.symptoms if not self._fault_of(symptom, best)]
        if measured.has_crashed and not measured.symptoms:
            symptoms.append(Symptom("crash", (), measured.outcome.message))
        elif not measured.is_examined:
            seen = (one.message for one in measured.result.findings if one.rule == "toolchain-wrong-output")
            symptoms += [Symptom("wrong-result", (), message) for message in seen]
        for symptom in symptoms:
            ops = [op.type for op in ops_at(measured.graph, symptom.site)]
            nodes = list(symptom.site)
            yield FaultReport(kind=symptom.kind, status="remains", ops=ops, nodes=nodes, message=symptom.message)

    def _unconfirmed(self, best: Attempt) -> Iterator[str]:
        measured, device = best.measured, self._device
        if not measured.has_crashed and not measured.result.outputs:
            cause = "ONNX Runtime cannot run it as the reference" if device.runs else "this toolchain only builds"
            yield f"That the results are right: {cause}."
        elif not measured.has_crashed and not measured.is_examined:
            yield "That every layer is right: the calls did not suffice to try them all."
        if measured.has_untried_fusions:
            yield "That no wrong fusion hides in the outputs' noise: there were too many neighbours to run them all."
        if not measured.has_crashed and not measured.outcome.placement:
            yield "Where nodes run: the toolchain does not say. A runner can, by writing {placement}."
        on_boards = {rule.id for rule in self._target.rules if rule.seen_on == "board"}
        cured = {rule for one in self._planned.rewrites for rule in one.cured if rule in on_boards}
        if cured and device.platform != "board" and measured is not self._own:
            yield f"The cure of {', '.join(sorted(cured))}, which only a board is known to show."
        if not measured.result.ok and device.left < 2:
            yield f"Whether more can be cured: the limit of {device.limit} calls was reached. --max-calls raises it."
