"""Runs the cases in packs, or alone if they are likely to fail, and again where packing may have misled."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest

from msgspec.structs import replace

from npufit.device.packing import Packer, next_pack
from npufit.device.session import Progress, Session
from npufit.errors import InputError
from npufit.probing.case import Case, prefix_for
from npufit.probing.result import CaseStatus, CaseVerdict
from npufit.probing.suspicions import CONFIRMATIONS, Suspicions
from npufit.probing.verdicts import classify, decide_guess, settle_precision
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome
from npufit.toolchain.journal import RunState, StateFile

_REPEATED_A_SUBJECT = 12
_FEW_CRASHES = 2  # of one subject; they may be chance
_SHRINKING = 4  # of the packs, each time that their size is seen to change the placement
_ALONE = 3  # cases that are run alone before packing is blamed for all that are like them


class ProbeState(RunState):
    version: str  # of the toolchain
    measured: dict[str, CaseVerdict]

    @property
    def progress(self) -> str:
        return f"{len(self.measured):,} cases"


class Measurer:
    """Fills `measured`, which is saved after each good call."""

    def __init__(
        self, session: Session, state: StateFile[ProbeState], target: Target, pack_size: int, progress: Progress
    ) -> None:
        self._session, self._state, self.progress = session, state, progress
        self._precision = target.precision or session.toolchain.float_precision
        self._usual = target.usual_precision  # what float models are computed in, where no precision is stated
        self._is_settled = False
        self.measured = state.state.measured
        self._suspicions = Suspicions(self.measured)
        self._packer, self._is_packing = Packer(session, pack_size, most_nodes=math.inf), pack_size > 1

    def measure(self, cases: Sequence[Case], task: str) -> None:
        self._suspicions.meet(cases)
        while pending := [case for case in cases if case.name not in self.measured]:
            self.progress(task, len(cases) - len(pending), len(cases))
            if pack := self._packer.next_pack(case for case in pending if not self._suspicions.about(case)):
                if culprit := self._run(pack):
                    self._suspicions.revise(culprit.subject)
            else:
                self._try_suspect(pending)
        self._check_toolchain()

    def settle_precision(self, cases: Sequence[Case]) -> None:
        """Learns the device's usual precision from the first cases, and judges all later ones by it."""
        self._usual, self._is_settled = self._usual or settle_precision(cases, self.measured), True

    def measure_until_one_runs(self, suspects: Iterable[Case]) -> list[Case]:
        """Builds each alone, and presumes nothing. Returns those that it has measured."""
        done = []
        for case in suspects:
            done.append(case)
            self._suspicions.meet([case])
            if case.name not in self.measured:
                self._run([case])
            if self.measured[case.name].kind != "crash":
                self._suspicions.revise(case.subject)
                break
        return done

    def measure_if_no_longer_presumed(self, cases: Sequence[Case], task: str) -> None:
        """Runs the cases that were only presumed to fail, if later ones have lifted that suspicion."""
        cleared = [case for case in cases if self.measured[case.name].presumed and not self._suspicions.about(case)]
        for case in cleared:
            del self.measured[case.name]
        self.measure(cleared, task)

    def confirm_placement(self, cases: Sequence[Case]) -> None:
        """Runs fallbacks again in ever smaller packs, since a limit on partitions sends any operator to the CPU."""
        size, wanted = self._packer.size, [group[0] for group in self._by_subject(cases, "fallback")]
        while wanted and self._is_packing:
            has_changed = self._repeat(wanted, size)
            left = [case for case in cases if self.measured[case.name].status == "fallback"]
            sample = left[:: -max(1, len(left) // _ALONE)][:_ALONE]
            has_changed |= size > 1 and self._repeat(sample, 1)
            if not has_changed or size == 1:
                return
            wanted = [case for case in left if self.measured[case.name].status == "fallback"]
            size = max(1, size // _SHRINKING)
            self._packer.limit_size(size)

    def confirm_all(self, cases: Sequence[Case]) -> None:
        """Runs faulty cases again, since packing can change placement and fusions, and a board can drop out briefly."""
        for group in self._by_subject(cases, "crash", "refused"):
            if len(group) <= _FEW_CRASHES:
                self._repeat([case for case in group if self.measured[case.name].builds == 1], 1)
        if self._is_packing:
            self._confirm_wrong_results(self._by_subject(cases, "wrong"))
        self.confirm_placement(cases)
        self._check_toolchain()

    def _by_subject(self, cases: Sequence[Case], *statuses: CaseStatus) -> list[list[Case]]:
        groups = defaultdict(list)
        for case in sorted(cases, key=lambda case: prefix_for(case.name)):  # shuffled, and the same each time
            if self.measured[case.name].status in statuses:
                groups[case.subject].append(case)
        return list(groups.values())

    def _confirm_wrong_results(self, groups: list[list[Case]]) -> None:
        """Runs some of each subject's wrong cases again in other company, and some alone."""
        mixed = [case for row in islice(zip_longest(*groups), _REPEATED_A_SUBJECT) for case in row if case]
        self._repeat([case for case in mixed if self.measured[case.name].builds < 2], self._packer.size)
        singles = {group[0].subject for group in groups}
        for group in groups:
            if len(group[0].ops) > 1 and not singles.isdisjoint(op.type for op in group[0].ops):
                continue
            still = [case for case in group if self.measured[case.name].status == "wrong"]
            if all(self._repeat([case], 1) for case in still[:_ALONE]):
                self.measured.update({case.name: _not_alone(self.measured[case.name]) for case in still})

    def _repeat(self, cases: Sequence[Case], size: int) -> bool:
        """Runs the cases again, in packs of that size. Returns whether any came out otherwise this time."""
        pending, has_changed = list(cases), False
        while pack := next_pack(pending, size, most_nodes=math.inf):
            self.progress("Confirming", len(cases) - len(pending), len(cases))
            pending = [case for case in pending if case not in pack]
            for case, now in self._verdicts_if_built(pack).items():
                before = self.measured[case.name]
                if before.status == "wrong" and now.status != "wrong" and len(pack) > 1:
                    now = self._verdicts_if_built([case]).get(case, before)
                has_changed |= now.status != before.status
                if before.status == "wrong" and now.status != "wrong":
                    now = _not_alone(now)
                self.measured[case.name] = replace(now, builds=before.builds + 1)
        return has_changed

    def _try_suspect(self, pending: Sequence[Case]) -> None:
        """Runs one case that the first one's suspicion covers, or presumes them all once it is confirmed."""
        suspicion = self._suspicions.about(pending[0])
        assert suspicion is not None
        suspects = [case for case in pending if suspicion.holds(case)]
        if suspicion.confirmed >= CONFIRMATIONS:
            like = replace(self.measured[suspicion.culprits[0].name], presumed=True, builds=0)
            self.measured.update({case.name: like for case in suspects})
        elif self._run([case := suspicion.least_alike(suspects)]):
            suspicion.culprits.append(case)
            suspicion.confirmed += 1
        else:
            self._suspicions.refuted(suspicion, case)

    def _run(self, pack: Sequence[Case]) -> Case | None:
        """Measures the pack, or else as much of it as leads to one case that fails alone, which it returns."""
        for verdicts in self._calls(pack):
            self.measured.update({case.name: verdict for case, verdict in verdicts.items()})
            if not self._session.failures_in_a_row:
                self._save()
            elif verdicts:
                return next(iter(verdicts))
        return None

    def _verdicts_if_built(self, pack: Sequence[Case]) -> dict[Case, CaseVerdict]:
        return {case: verdict for case, verdict in next(self._calls(pack)).items() if verdict.kind != "crash"}

    def _calls(self, pack: Sequence[Case]) -> Iterator[dict[Case, CaseVerdict]]:
        for outcomes in self._packer.run(pack, "cases"):
            yield {case: self._verdict(case, outcome) for case, outcome in outcomes.items()}

    def _verdict(self, case: Case, outcome: Outcome) -> CaseVerdict:
        found = classify(case, outcome, self._precision, self._usual)
        return decide_guess(found, self._usual) if self._is_settled else found

    def _check_toolchain(self) -> None:
        if self._session.failures_in_a_row:
            self._session.require_working_toolchain()
            self._save()

    def _save(self) -> None:
        """Saves the state. Only after a good call, so that no failure of a toolchain that has broken down is kept."""
        saved, version = self._state.state, self._session.toolchain.version
        if saved.version not in ("", version):
            raise InputError(f"The interrupted run was on version {saved.version}, not {version}. Add --restart.")
        saved.version = version
        self._state.save()


def _not_alone(found: CaseVerdict) -> CaseVerdict:
    return replace(found, status="unclear", detail="It was wrong beside other cases, but not alone.")
