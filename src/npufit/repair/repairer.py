"""Measures, finds cures, rebuilds and measures again, until the model is right or the cures or the calls run out."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from npufit.device.fault import Fault, Site, kind_of, kind_of_failure
from npufit.device.session import OutOfCallsError
from npufit.graph import Graph
from npufit.graph.fingerprint import graph_digest, sizes_key
from npufit.graph.op_types import WEIGHTED
from npufit.repair.alternatives import Rewriter
from npufit.repair.cleanups import CleanedFault, Cleanup, CleanupChooser, cleaned, plainer_controls
from npufit.repair.crashes import CrashSearch
from npufit.repair.faults import FaultGroup, SiteChange, ops_at
from npufit.repair.hints import is_same_failure
from npufit.repair.measuring import Measurement, ModelTester
from npufit.repair.testing import CALLS_OF_A_MEASUREMENT, AlternativeTester
from npufit.rewrites.reasons import Declined
from npufit.search.cures import Cure
from npufit.search.equivalence import EquivalenceCheck
from npufit.search.result import Equivalence

_MOST_FAILURES = 4  # of one group's choices in the whole model
_CALLS_FOR_A_CRASH = 15  # that locating one adds to a limit that the user has not set


@dataclass
class Attempt:
    """A whole model that was measured, and the changes that made it."""

    measured: Measurement
    changes: list[SiteChange] = field(default_factory=list)
    equivalence: Equivalence | None = None  # with the model that the changes were made in
    earlier: list[SiteChange] = field(default_factory=list)  # which got past crashes, and are part of that model now
    cleaned: list[CleanedFault] = field(default_factory=list)  # likewise

    @property
    def all_changes(self) -> list[SiteChange]:
        return [*self.earlier, *self.changes]

    def change_at(self, fault: Fault) -> SiteChange | None:
        """The change that has made this fault, or has failed to cure it."""
        names = set(fault.site)
        made = (one for one in self.changes if names.intersection(one.cure.added))
        missed = (one for one in self.changes if one.group.kind == fault.reported_kind and names.intersection(one.site))
        return next(made, None) or next(missed, None)


class Repairer:
    def __init__(
        self, whole: ModelTester, rewriter: Rewriter, equivalence: EquivalenceCheck, most_calls: int | None = None
    ) -> None:
        """It starts from the rewriter's graph, which is the user's model as the rules would have it.

        With `most_calls`, each crash that is located raises the session's limit, up to that number.
        """
        self._whole, self._rewriter, self._equivalence, self._most_calls = whole, rewriter, equivalence, most_calls
        self.graph, self.session = rewriter.graph, whole.session
        self.session.keeps_passed_graphs = True
        self._tester, self._cleanups = AlternativeTester(rewriter, whole), CleanupChooser(self.session, rewriter.keep)
        self._groups: list[FaultGroup] = []  # their sites are operators of `graph`
        self._settled: list[FaultGroup] = []  # the crashes whose cures are part of `graph`
        self._earlier: list[SiteChange] = []
        self._cleaned: list[CleanedFault] = []
        self._built: set[Hashable] = set()
        self._cleaned_forms: set[str] = set()

    def repair(self, original: Graph, *, is_rewritten: bool) -> tuple[Measurement, Attempt]:
        """The measurement of the user's model, and the best attempt, which may be that very model."""
        whole = self._whole
        own = whole.run(original, "your model as it is")
        # A model that runs right, and that no rule would rewrite, needs none of the clean-ups either.
        if not is_rewritten and (own.result.ok or own.is_in_doubt) and whole.examine(own).result.ok:
            self._require_working_toolchain()
            return own, Attempt(own)
        is_same = graph_digest(self.graph) == graph_digest(original)
        try:
            start = whole.examine(own if is_same else whole.run(self.graph, "the model as the rules would have it"))
        except OutOfCallsError:
            return own, Attempt(own)
        best = self._improve(start)
        if not is_same and (best.measured.is_wrong or own.score < best.measured.score):
            with suppress(OutOfCallsError):
                whole.examine(own)
        self._note_inherited_faults(own, best)
        return own, Attempt(own) if self._is_no_gain(best.measured, own) else best

    def real_groups(self, best: Attempt) -> list[FaultGroup]:
        """Leaves out the layers that looked wrong only because of a fault before them."""
        changed = {change.group for change in best.all_changes}
        return [
            group
            for group in (*self._settled, *self._groups)
            if group.shows_alone or group.reproduction or group in changed or not self.is_cured(group, best)
        ]

    def is_cured(self, group: FaultGroup, attempt: Attempt) -> bool:
        measured = attempt.measured
        if measured.has_crashed:  # only a failure of another kind shows that the toolchain has got further
            is_changed = any(change.group is group for change in attempt.all_changes)
            return is_changed and group.kind == "crash" and self._is_past(group, measured)
        if group.kind == "wrong-result" and not measured.is_examined:
            return False
        return not any(self.group_of(fault, attempt) is group for fault in measured.faults)

    def group_of(self, fault: Fault, attempt: Attempt) -> FaultGroup | None:
        change = attempt.change_at(fault)
        if change and change.group.kind == fault.reported_kind:
            return change.group
        groups = (group for group in self._groups if group.kind == fault.reported_kind)
        return next((group for group in groups if any(set(fault.site) & set(site) for site in group.sites)), None)

    def _improve(self, start: Measurement) -> Attempt:
        """The best attempt that was measured."""
        best = Attempt(start)
        latest: Attempt | None = best
        with suppress(OutOfCallsError):
            while latest:
                latest = self._step(latest, start, has_run=not best.measured.has_crashed)
                if latest and (latest.measured.is_better_than(best.measured) or self._gets_further(latest, best)):
                    best = latest
        self._require_working_toolchain()
        return best

    def _step(self, latest: Attempt, start: Measurement, *, has_run: bool) -> Attempt | None:
        """The next whole model that is worth measuring. Clean-ups are only for one that has never been built."""
        measured, cleanups = latest.measured, self._cleanups
        if not has_run and (after := self._clean_up(latest, cleanups.before_search(measured.graph, measured.outcome))):
            return after
        needed = self._locate_crash(latest, has_run=has_run)
        if not has_run and (first := next((one for one in measured.faults if one.reported_kind == "crash"), None)):
            if after := self._clean_up(latest, [needed] if needed else cleanups.for_culprit(measured.graph, first)):
                return after
            change = latest.change_at(first)
            if change and self._is_past(change.group, measured):  # a second crash among the same operators
                latest = self._start_from(latest)
        self._tester.test(self._new_groups(latest), measured.feeds)
        after = self._next(latest, start)
        return after if after or has_run else self._clean_up(latest, cleanups.last_resorts(measured.graph))

    def _clean_up(self, attempt: Attempt, cleanups: Iterable[Cleanup]) -> Attempt | None:
        """The model after the first of them that ends its failure, which the repair then goes on from."""
        before = attempt.measured
        for cleanup in cleanups if self.session.left >= CALLS_OF_A_MEASUREMENT else ():
            graph, done = cleaned(before.graph, cleanup)
            if not done or (form := f"{done} {before.outcome.message}") in self._cleaned_forms:
                continue
            self._cleaned_forms.add(form)
            if (equivalence := self._equivalence(graph)).status == "differs":
                continue
            measured = self._whole.examine(self._whole.run(graph, f"the whole model, cleaned up: {'; '.join(done)}"))
            if not is_same_failure(before.graph, measured.outcome, before.outcome):
                self._cleaned.append(CleanedFault(before.outcome.message, done))
                return self._start_from(replace(attempt, measured=measured, equivalence=equivalence))
        return None

    def _start_from(self, attempt: Attempt) -> Attempt:
        """Makes its model the one that is rewritten, so that its changes stay."""
        self._settled += dict.fromkeys(change.group for change in attempt.changes)
        self._earlier += attempt.changes
        self.graph, self._groups, self._built = attempt.measured.graph, [], set()
        self._rewriter = self._rewriter.of(self.graph, sum(one.cure.chain.change.work for one in attempt.changes))
        self._tester = AlternativeTester(self._rewriter, self._whole)
        return Attempt(attempt.measured, [], attempt.equivalence, [*self._earlier], [*self._cleaned])

    def _is_past(self, group: FaultGroup, measured: Measurement) -> bool:
        shown = group.reproduction
        return shown is not None and not is_same_failure(group.graph, measured.outcome, shown.outcome)

    def _gets_further(self, new: Attempt, old: Attempt) -> bool:
        """Of two models that fail, whether the new one is past the old one's failure."""
        before, after = old.measured, new.measured
        return before.has_crashed and not is_same_failure(before.graph, after.outcome, before.outcome)

    def _require_working_toolchain(self) -> None:
        """After failed calls, tries a plain operator, or a board that has dropped out would be blamed on the model."""
        if self.session.failures_in_a_row and self.session.left > 0:
            own, *others = plainer_controls(self.graph, {name for group in self._groups for name in group.types})
            self.session.require_working_toolchain([own, *others[-1:]] if self.session.left > 1 else [own])

    def _next(self, latest: Attempt, start: Measurement) -> Attempt | None:
        if latest.measured.result.ok:
            return None
        if attempt := self._attempt(self._groups):
            return attempt
        seen = {(fault.reported_kind, fault.site) for fault in latest.measured.faults}
        stuck = [one for one in self._groups if (one.kind, one.sites[0]) in seen and not one.is_widened]
        self._tester.widen([one for one in stuck if not one.choices and not one.failures], latest.measured.feeds)
        if attempt := self._attempt(self._groups):
            return attempt
        self._tester.go_on([one for one in self._groups if not one.choices and one.failures < _MOST_FAILURES])
        if attempt := self._attempt(self._groups):
            return attempt
        if self.session.left > CALLS_OF_A_MEASUREMENT + 1 and self._whole.look_closer(latest.measured):
            return latest
        # An operator that is won for the NPU between two on the CPU only adds a partition.
        is_split = latest.measured.result.partitions > max(1, start.result.partitions)
        return self._attempt([one for one in self._groups if one.kind != "fallback"]) if is_split else None

    def _attempt(self, groups: Sequence[FaultGroup]) -> Attempt | None:
        """Builds and measures the model with the best choices that are left. None when that is nothing new."""
        while self.session.left >= CALLS_OF_A_MEASUREMENT:
            graph, changes = self._rewriter.build([group for group in groups if group.choices])
            key = tuple((change.site, change.choice) for change in changes)
            if not changes or key in self._built:
                return None
            self._built.add(key)
            equivalence, rejected = self._check_equivalence(graph, changes)
            if not rejected and equivalence.status != "differs":
                measured = self._whole.examine(self._whole.run(graph, "the whole model with the cures"))
                return Attempt(measured, changes, equivalence, [*self._earlier], [*self._cleaned])
            for change in changes:
                if reason := rejected.get(change.cure):
                    _reject(change, f"on ONNX Runtime, {reason}")
        return None

    def _check_equivalence(
        self, graph: Graph, changes: Sequence[SiteChange]
    ) -> tuple[Equivalence, dict[Cure, Declined]]:
        optional = [change.cure for change in changes if change.group.kind == "fallback"]
        cures = [change.cure for change in changes]
        return self._equivalence.judge_cures(self.graph, graph, cures, optional)

    def _locate_crash(self, attempt: Attempt, *, has_run: bool) -> Cleanup:
        """Notes it as a fault, and returns the clean-up that even a plain operator needs, if any.

        `has_run` says that the model did not crash before these changes.
        """
        measured, changes, outcome = attempt.measured, attempt.changes, attempt.measured.outcome
        if not measured.has_crashed:
            return ()
        if has_run and len({change.group for change in changes}) == 1:  # then its cure is to blame
            measured.note([Fault(kind_of_failure(outcome), changes[0].cure.added or changes[0].site, outcome.message)])
            return ()
        alike = (one for one in self._groups if one.kind == "crash" and not self._is_past(one, measured))
        crashing = {name for group in alike for name in group.types}
        suspects = [op.name for op in measured.graph.ops() if op.type in crashing]
        suspects += [name for change in changes if has_run for name in change.cure.added]
        suspects += [node.name for node in measured.result.nodes if any(one.kind == "crash" for one in node.findings)]
        search = CrashSearch(measured.graph, measured.feeds, self.session, outcome)
        measured.note(faults := search.run(list(dict.fromkeys(suspects))))
        if faults[0].site and self._most_calls and self.session.limit:
            self.session.limit = min(self._most_calls, self.session.limit + _CALLS_FOR_A_CRASH)
        return search.cleanup

    def _new_groups(self, attempt: Attempt) -> list[FaultGroup]:
        """Groups the faults that are new, and those at sites that their group's cure does not serve."""
        fresh, rewritten = _drop_failed_changes(attempt), {change.group for change in attempt.changes}
        for fault in attempt.measured.faults:
            if fault.site and not attempt.change_at(fault) and all(map(self.graph.node, fault.site)):
                alike = (one for one in self._groups if one.kind == fault.reported_kind)
                known = next((one for one in alike if fault.site in one.sites), None)
                if known and known in rewritten and fault.site != known.sites[0]:  # none of its choices fits here
                    known.sites.remove(fault.site)
                elif known:
                    continue
                fresh.append(fault)
        groups: dict[Hashable, FaultGroup] = {}
        for fault in sorted(fresh, key=lambda one: (one.reproduction is None, -one.error)):
            ops = ops_at(self.graph, fault.site)
            is_pattern = fault.reported_kind == "crash" and len(ops) > 1  # each search for its cure takes several calls
            key = fault.reported_kind, *(op.type if is_pattern else kind_of(op) for op in ops)
            first = FaultGroup(self.graph, fault.reported_kind, fault.message, [], fault.reproduction)
            first.is_overflow = fault.is_overflow
            group = groups.setdefault(key, first)
            if fault.site not in group.sites:
                group.sites.append(fault.site)
        for group in groups.values():
            if group.kind == "wrong-result" and len(group.sites[0]) == 1:
                group.unflagged = self._like_sites(group)
        self._groups += groups.values()
        return list(groups.values())

    def _like_sites(self, group: FaultGroup) -> list[Site]:
        """Other operators of the kind, where this input may hide the fault, as small values hide a lost Clip."""
        flagged = [op for site in group.sites for op in ops_at(self.graph, site)]
        taken = {site for one in self._groups for site in (*one.sites, *one.unflagged)} | set(group.sites)
        kind = kind_of(flagged[0])
        others = [op for op in self.graph.ops() if op.type == kind.type and kind_of(op) == kind]
        others = [op for op in others if (op.name,) not in taken]
        if flagged[0].type in WEIGHTED or len(others) > len(flagged):  # then it is more likely that sizes matter
            others = [op for op in others if sizes_key(op) in map(sizes_key, flagged)]
        return [(op.name,) for op in others]

    def _note_inherited_faults(self, own: Measurement, best: Attempt) -> None:
        """Notes the faults of nodes that the rules left alone on the user's model as well."""
        kind = "crash" if own.has_crashed else "wrong-result"
        known = {one.site for one in own.faults if one.reported_kind == kind}
        for group in self.real_groups(best):
            sites = (site for site in group.sites if group.kind == kind and site not in known)
            own.note([Fault(group.kind, site, group.message) for site in sites if all(map(own.graph.node, site))])

    def _is_no_gain(self, new: Measurement, own: Measurement) -> bool:
        has_lost = not new.is_better_than(own) and new.score != own.score
        is_further_off = new.is_wrong and new.is_further_off_than(own)
        is_less_sure = self.session.runs_models and own.is_examined and own.result.ok and not new.is_examined
        return has_lost or is_further_off or is_less_sure


def _drop_failed_changes(attempt: Attempt) -> list[Fault]:
    """Rejects a choice that failed at its group's first site. Other sites leave their group, and are returned."""
    failed = [(fault, change) for fault in attempt.measured.faults if (change := attempt.change_at(fault))]
    failed = [(fault, change) for fault, change in failed if fault.kind != "fallback" or not change.choice.is_on_cpu]
    # An overflow behind a crash was there before its cure, which has been run on values that stay in range.
    failed = [(fault, change) for fault, change in failed if not (fault.is_overflow and change.group.kind == "crash")]
    at_first_site = {change.group for _, change in failed if change.site == change.group.sites[0]}
    ungrouped = []
    for fault, change in failed:
        group = change.group
        if group in at_first_site:
            if change.site == group.sites[0]:
                _reject(change, f"{fault.kind} in the whole model: {fault.message}")
        elif change.site in group.sites:  # what cured the first site is not for this one
            group.sites.remove(change.site)
            ungrouped.append(Fault(group.kind, change.site, group.message))
        elif change.site in group.unflagged:
            group.unflagged.remove(change.site)
    return ungrouped


def _reject(change: SiteChange, reason: str) -> None:
    group = change.group
    if change.choice in group.choices:
        group.tried[change.label] = reason
        group.rejected.append(change.choice)
        group.choices.remove(change.choice)
        if group.failures == _MOST_FAILURES:
            group.choices.clear()
