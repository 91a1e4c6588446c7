"""What a run has shown of the written model: each fault with its cure and reproducer, and what stays unconfirmed."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from npufit.device.session import Session
from npufit.errors import InputError
from npufit.graph import Graph
from npufit.reduction.bundle import check_folder, write_bundle
from npufit.reduction.secrets import secrets
from npufit.repair.faults import Fault, Proof, Symptom, ops_at
from npufit.repair.loop import CALLS_OF_A_MEASUREMENT, Attempt
from npufit.repair.result import FaultReport
from npufit.rules.target import Target

_OF_OUTPUTS = ("toolchain-wrong-output", "toolchain-ruined-output")
_LOUD_NOISE = (
    " No layer is beyond the device's noise, but on this input that noise is loud enough to hide a fault or to spoil "
    "the output. `npufit compare` shows where the error grows."
)


class Account:
    def __init__(self, start: Graph, best: Attempt, faults: list[Fault], device: Session, target: Target) -> None:
        """The sites of `faults` are operators of `start`."""
        self._start, self._best, self._device, self._target = start, best, device, target
        self._all_faults = faults
        self.faults = list(filter(self._is_real, faults))

    def is_cured(self, fault: Fault) -> bool:
        measured = self._best.measured
        if measured.has_crashed or (fault.kind == "wrong-result" and not measured.is_examined):
            return False
        return not any(self._fault_of(symptom) is fault for symptom in measured.symptoms)

    def reports(self, reproducers: Path | None) -> list[FaultReport]:
        return [*(self._report(fault, reproducers) for fault in self.faults), *self._strays()]

    def unconfirmed(self, cured_rules: set[str]) -> Iterator[str]:
        """`cured_rules` are those whose findings were rewritten away before the toolchain was asked."""
        measured, device = self._best.measured, self._device
        if not measured.has_crashed and not measured.verdicts:
            cause = (
                "ONNX Runtime cannot run it as the reference" if device.runs_models else "this toolchain only builds"
            )
            yield f"That the results are right: {cause}."
        elif not measured.has_crashed and not measured.is_examined:
            yield "That every layer is right: the calls did not suffice to try them all."
        elif not measured.is_wrong:
            for output in measured.doubtful_outputs:
                remark = output.usability.remark or f"is {output.error:.1%} off"
                cause = "" if output.answer == "uncompared" else _LOUD_NOISE
                yield f"That the output {output.name!r} is right: it {remark}.{cause} Try typical data with --inputs."
        if measured.has_untried_fusions:
            yield "That no wrong fusion hides in the outputs' noise: there were too many neighbours to run them all."
        if not measured.has_crashed and not measured.outcome.placement:
            yield "Where nodes run: the toolchain does not say. A runner can, by writing {placement}."
        on_boards = cured_rules & {rule.id for rule in self._target.rules if rule.seen_on == "board"}
        if on_boards and device.toolchain.platform != "board":
            yield f"The cure of {', '.join(sorted(on_boards))}, which only a board is known to show."
        if not measured.result.ok and device.left < CALLS_OF_A_MEASUREMENT:
            yield f"Whether more can be cured: the limit of {device.limit} calls was reached. --max-calls raises it."

    def _is_real(self, fault: Fault) -> bool:
        """A layer may have looked wrong only because of a fault before it."""
        is_changed = any(change.fault is fault for change in self._best.changes)
        return fault.is_shown_in_small or fault.proof is not None or is_changed or not self.is_cured(fault)

    def _fault_of(self, symptom: Symptom) -> Fault | None:
        change = self._best.change_at(symptom)
        if change and change.fault.kind == symptom.kind:
            return change.fault
        faults = (fault for fault in self._all_faults if fault.kind == symptom.kind)
        return next((fault for fault in faults if any(set(symptom.site) & set(site) for site in fault.sites)), None)

    def _report(self, fault: Fault, root: Path | None) -> FaultReport:
        changes = [change for change in self._best.changes if change.fault is fault]
        sites = [*fault.sites, *(change.site for change in changes)]
        report = FaultReport(
            kind=fault.kind,
            status="cured" if self.is_cured(fault) else "remains",
            ops=[op.type for op in ops_at(self._start, sites[0])],
            nodes=list(dict.fromkeys(op.node.origin for site in sites for op in ops_at(self._start, site))),
            message=fault.message,
            cure=list(dict.fromkeys(name for one in changes for name in one.cure.chain.rewrite_ids)),
            tried=fault.tried,
        )
        if root and fault.proof:
            report.reproducer_has_your_values = bool(secrets(fault.proof.piece))
            if not report.reproducer_has_your_values:
                report.reproducer = str(self._write_reproducer(root, fault, fault.proof))
        return report

    def _strays(self) -> Iterator[FaultReport]:
        """What is wrong with the written model and was never studied, for want of calls or of a place."""
        measured = self._best.measured
        symptoms = [symptom for symptom in measured.symptoms if not self._fault_of(symptom)]
        if measured.has_crashed and not measured.symptoms:
            symptoms.append(Symptom("crash", (), measured.outcome.message))
        elif not measured.is_examined:
            seen = (one.message for one in measured.result.findings if one.rule in _OF_OUTPUTS)
            symptoms += [Symptom("wrong-result", (), message) for message in seen]
        for symptom in symptoms:
            ops = [op.type for op in ops_at(measured.graph, symptom.site)]
            nodes = list(symptom.site)
            yield FaultReport(kind=symptom.kind, status="remains", ops=ops, nodes=nodes, message=symptom.message)

    def _write_reproducer(self, root: Path, fault: Fault, proof: Proof) -> Path:
        """Named after its content, so that it replaces nothing but an untouched copy of itself."""
        piece, outcome = proof.piece, proof.outcome
        words = [*(op.type for op in itertools.islice(piece.graph.ops(), 3)), fault.kind, piece.digest[:6]]
        stem = re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower())
        folders = (root / (f"{stem}-{serial}" if serial else stem) for serial in itertools.count())
        folder = next(filter(_is_free, folders))
        kind = "hang" if outcome.status == "timeout" else fault.kind
        device, target = self._device, self._target
        write_bundle(
            folder, piece.graph, piece.feeds, kind, outcome, device.toolchain, target, synthetic=piece.synthetic
        )
        return folder


def _is_free(folder: Path) -> bool:
    with suppress(InputError):
        check_folder(folder)
        return True
    return not os.path.lexists(folder)
