"""Measure, find forms, rebuild, and measure again, until the model is right or the forms or the calls run out."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from npufit.device.fault import Kind, kind_of
from npufit.device.session import OutOfCallsError, control_model
from npufit.graph import Graph, Op
from npufit.graph.op_types import WEIGHTED
from npufit.repair.bench import Bench
from npufit.repair.crashes import CrashSearch
from npufit.repair.faults import Fault, Site, Symptom, ops_at, sizes_of
from npufit.repair.forms import Change, Workshop
from npufit.repair.measuring import Measurement, ModelTester
from npufit.repair.study import Study
from npufit.rewrites.reasons import Declined
from npufit.search.cures import Cure
from npufit.search.equivalence import EquivalenceCheck
from npufit.search.result import Equivalence
from npufit.search.whole_model import judge_cures

CALLS_OF_A_MEASUREMENT = 2
_MOST_SETBACKS = 4  # of one fault in the whole model


@dataclass
class Attempt:
    measured: Measurement
    changes: list[Change] = field(default_factory=list)
    equivalence: Equivalence | None = None  # with the model that the loop started from

    def change_at(self, symptom: Symptom) -> Change | None:
        """The change that has made this symptom, or has failed to cure it."""
        names = set(symptom.site)
        made = (one for one in self.changes if names.intersection(one.cure.added))
        missed = (one for one in self.changes if one.fault.kind == symptom.kind and names.intersection(one.site))
        return next(made, None) or next(missed, None)


class Loop:
    def __init__(self, meter: ModelTester, workshop: Workshop, compare: EquivalenceCheck) -> None:
        """`compare` holds the results of the workshop's graph, from which the loop starts."""
        self._meter, self._workshop, self._compare = meter, workshop, compare
        self._graph, self._device = workshop.graph, meter.session
        self._study = Study(workshop, Bench(meter))
        self.faults: list[Fault] = []
        self._setbacks: dict[Fault, int] = defaultdict(int)
        self._built: set[Hashable] = set()

    def run(self, start: Measurement) -> Attempt:
        """The best attempt that was measured. Every fault names operators of the starting model."""
        best = Attempt(start)
        latest: Attempt | None = best
        with suppress(OutOfCallsError):
            while latest:
                self._locate_crash(latest, has_run=not best.measured.has_crashed)
                self._study.feeds = latest.measured.feeds
                self._study.run(self._take_in(latest), CALLS_OF_A_MEASUREMENT)
                latest = self._next(latest, start)
                if latest and latest.measured.is_better_than(best.measured):
                    best = latest
            if self._device.failures_in_a_row:  # or a board that has dropped out would be blamed on the model
                crashing = (op.type for one in self.faults for op in ops_at(self._graph, one.sites[0]))
                self._device.require_working_toolchain([control_model(set(crashing), self._graph.opset)])
        return best

    def _next(self, latest: Attempt, start: Measurement) -> Attempt | None:
        if latest.measured.result.ok:
            return None
        if attempt := self._attempt(self.faults):
            return attempt
        seen = {(symptom.kind, symptom.site) for symptom in latest.measured.symptoms}
        stuck = [one for one in self.faults if (one.kind, one.sites[0]) in seen and not one.is_deepened]
        self._study.deepen([one for one in stuck if not one.forms and not self._setbacks[one]], CALLS_OF_A_MEASUREMENT)
        if attempt := self._attempt(self.faults):
            return attempt
        if self._device.left > CALLS_OF_A_MEASUREMENT + 1 and self._meter.look_closer(latest.measured):
            return latest
        # An operator that is won for the NPU between two on the CPU only adds a partition.
        is_split = latest.measured.result.partitions > max(1, start.result.partitions)
        return self._attempt([one for one in self.faults if one.kind != "fallback"]) if is_split else None

    def _attempt(self, faults: Sequence[Fault]) -> Attempt | None:
        """Build and measure the model with the best forms that are left. None when that is nothing new."""
        while self._device.left >= CALLS_OF_A_MEASUREMENT:
            graph, changes = self._workshop.build([fault for fault in faults if fault.forms])
            recipe = tuple((change.site, change.form) for change in changes)
            if not changes or recipe in self._built:
                return None
            self._built.add(recipe)
            equivalence, rejected = self._judge(graph, changes)
            if not rejected and equivalence.status != "differs":
                measured = self._meter.examine(self._meter.run(graph, "the whole model with the new forms"))
                return Attempt(measured, changes, equivalence)
            for change in changes:
                if reason := rejected.get(change.cure):
                    self._reject(change, f"on ONNX Runtime, {reason}")
        return None

    def _judge(self, graph: Graph, changes: Sequence[Change]) -> tuple[Equivalence, dict[Cure, Declined]]:
        optional = {change.cure.root for change in changes if change.fault.kind == "fallback"}
        cures = [change.cure for change in changes]
        return judge_cures(self._compare, self._graph, graph, cures, lambda cure: cure.root in optional)

    def _locate_crash(self, attempt: Attempt, *, has_run: bool) -> None:
        measured, changes = attempt.measured, attempt.changes
        if not measured.has_crashed:
            return
        if has_run and len({change.fault for change in changes}) == 1:  # then its form is to blame
            measured.note([Symptom("crash", changes[0].cure.added or changes[0].site, measured.outcome.message)])
            return
        crashing = {op.type for one in self.faults if one.kind == "crash" for op in ops_at(self._graph, one.sites[0])}
        suspects = [op.name for op in measured.graph.ops() if op.type in crashing]
        suspects += [name for change in changes if has_run for name in change.cure.added]
        suspects += [node.name for node in measured.result.nodes if any(one.kind == "crash" for one in node.findings)]
        search = CrashSearch(measured.graph, measured.feeds, self._device, measured.outcome)
        measured.note(search.run(list(dict.fromkeys(suspects))))

    def _take_in(self, attempt: Attempt) -> list[Fault]:
        """Drop the forms that have failed, and return the faults that are new."""
        fresh: list[Symptom] = []
        failed = [(one, change) for one in attempt.measured.symptoms if (change := attempt.change_at(one))]
        failed = [(one, change) for one, change in failed if one.kind != "fallback" or not change.form.is_on_cpu]
        at_first_site = {change.fault for _, change in failed if change.site == change.fault.sites[0]}
        for symptom, change in failed:
            fault = change.fault
            if fault in at_first_site:
                if change.site == fault.sites[0]:
                    self._reject(change, f"{symptom.kind} in the whole model: {symptom.message}")
            elif change.site in fault.sites:  # what cured the first site is not for this one
                fault.sites.remove(change.site)
                fresh.append(Symptom(fault.kind, change.site, fault.message))
            elif change.site in fault.unflagged:
                fault.unflagged.remove(change.site)
        rewritten = {change.fault for change in attempt.changes}
        for symptom in attempt.measured.symptoms:
            if symptom.site and not attempt.change_at(symptom) and all(map(self._graph.node, symptom.site)):
                known = next(
                    (one for one in self.faults if one.kind == symptom.kind and symptom.site in one.sites), None
                )
                if known and known in rewritten and symptom.site != known.sites[0]:  # none of its forms fits here
                    known.sites.remove(symptom.site)
                elif known:
                    continue
                fresh.append(symptom)
        return self._grouped(fresh)

    def _reject(self, change: Change, reason: str) -> None:
        fault = change.fault
        if change.form in fault.forms:
            fault.tried[change.label] = reason
            self._setbacks[fault] += 1
            fault.forms.remove(change.form)
            if self._setbacks[fault] == _MOST_SETBACKS:
                fault.forms.clear()

    def _grouped(self, symptoms: Sequence[Symptom]) -> list[Fault]:
        alike: dict[Hashable, Fault] = {}
        for symptom in sorted(symptoms, key=lambda one: (one.proof is None, -one.error)):
            key = symptom.kind, *map(kind_of, ops_at(self._graph, symptom.site))
            fault = alike.setdefault(key, Fault(symptom.kind, symptom.message, [], symptom.proof))
            if symptom.site not in fault.sites:
                fault.sites.append(symptom.site)
        for fault in alike.values():
            if fault.kind == "wrong-result" and len(fault.sites[0]) == 1:
                fault.unflagged = self._like_sites(fault)
        self.faults += alike.values()
        return list(alike.values())

    def _like_sites(self, fault: Fault) -> list[Site]:
        """Other operators of the kind, where this input may hide the fault, as small values hide a lost Clip."""
        flagged = [op for site in fault.sites for op in ops_at(self._graph, site)]
        taken = {site for one in self.faults for site in (*one.sites, *one.unflagged)} | set(fault.sites)
        others = [op for op in self._by_kind[kind_of(flagged[0])] if (op.name,) not in taken]
        if flagged[0].type in WEIGHTED or len(others) > len(flagged):  # then it is more likely that sizes matter
            others = [op for op in others if sizes_of(op) in map(sizes_of, flagged)]
        return [(op.name,) for op in others]

    @cached_property
    def _by_kind(self) -> dict[Kind, list[Op]]:
        by_kind = defaultdict(list)
        for op in self._graph.ops():
            by_kind[kind_of(op)].append(op)
        return by_kind
