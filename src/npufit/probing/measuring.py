"""Runs the cases in packs, or alone if they are likely to fail, and again where packing or haste may have misled."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, islice, zip_longest

from msgspec.structs import replace

from npufit.device.packing import Packer, next_pack
from npufit.device.session import Progress, Session
from npufit.device.timing import ModelSize, OutOfTimeError
from npufit.errors import InputError, SetupError, ToolchainError
from npufit.probing.case import Case, prefix_for
from npufit.probing.causes import FEW_CRASHES
from npufit.probing.edges import may_be_due_to_an_edge, placed_within, within_a_model
from npufit.probing.result import CaseStatus, CaseVerdict
from npufit.probing.suspicions import Suspicion, Suspicions
from npufit.probing.verdicts import classify, decide_guess, settle_precision
from npufit.rules.target import Target
from npufit.toolchain.interface import Outcome
from npufit.toolchain.journal import RunState, StateFile

_REPEATED_A_SUBJECT = 12
_SHRINKING = 4  # of the packs, each time that their size is seen to change the placement
_ALONE = 3  # cases that are run alone before packing is blamed for all that are like them
_HIGH_RISK = 0.2  # of a case that waits one stage, as a suspect does
_SLOW_START_SECONDS = 15.0
# Times the usual limit, for the one build that tells a hang from a slow operator. Less only if the minutes are short.
_PATIENCE, _LEAST_PATIENCE = 5.0, 2.0


class ProbeState(RunState):
    version: str  # of the toolchain
    measured: dict[str, CaseVerdict]
    unanswered: tuple[str, ...] = ()  # the cases of a pack that failed or hung until the time was up

    @property
    def progress(self) -> str:
        return f"{len(self.measured):,} cases"


class Measurer:
    """Fills `measured`, which is saved after each good call."""

    def __init__(
        self,
        session: Session,
        state: StateFile[ProbeState],
        target: Target,
        pack_size: int,
        progress: Progress,
        on_saved: Callable[[], None],
    ) -> None:
        self._session, self._state, self.progress, self._on_saved = session, state, progress, on_saved
        self._precision = target.precision or session.toolchain.float_precision
        self._usual = target.usual_precision  # what float models are computed in, where no precision is stated
        self._is_settled = False
        self.saved, self.measured = state.state.measured, dict(state.state.measured)
        self.met: dict[Case, None] = {}  # all that it was asked to measure
        self._suspicions = Suspicions(self.measured)
        self._packer, self._is_packing = Packer(session, pack_size, most_nodes=math.inf), pack_size > 1
        self._most_fallbacks = 0  # of one call, that were seen not to come from a limit on partitions
        self._unanswered = set(state.state.unanswered)
        session.times.is_strict = True

    def start(self) -> bool:
        """Times a plain model, which sets the limits of the next calls. Returns whether only a quantised one ran."""
        session, times, first = self._session, self._session.times, self._session.controls[0]
        self.progress("Starting the toolchain", 0, 1)
        try:
            session.require_working_toolchain()
        except ToolchainError as error:
            if isinstance(error, SetupError) or not times.adapts or times.timeouts not in (1, 2):
                raise
            session.require_working_toolchain()  # the only form that it takes may have been cut short
        if times.adapts and times.good and times.good[0][1] > _SLOW_START_SECONDS:
            session.require_working_toolchain()  # which shows whether every call takes that long
        working = session.controls[0]
        return working is not first and not times.timeouts and isinstance(working, Case) and working.is_quantized

    def measure(self, cases: Sequence[Case], task: str) -> None:
        self.measure_in_stages([cases], task, lambda: None)

    def measure_in_stages(self, stages: Sequence[Sequence[Case]], task: str, between: Callable[[], None]) -> None:
        """A suspect takes a call of its own, so it waits one stage. One that is likely to hang waits for them all."""
        cases, suspicions = list(chain(*stages)), self._suspicions
        self._meet(cases)
        for index in range(len(stages) + 1):
            is_last = index == len(stages)
            while pending := [case for case in cases if case.name not in self.measured]:
                self.progress(task, len(cases) - len(pending), len(cases))
                risk = suspicions.risks()
                safe = (case for stage in stages[index : index + 1] for case in stage if risk(case) < _HIGH_RISK)
                due = [case for case in chain(*stages[:index], safe) if case.name not in self.measured]
                overdue = (suspicions.about(case) for case in chain(*stages[:index]) if case.name not in self.measured)
                if pack := self._next_pack(pending if due and not self._has_failed() else due, risk):
                    if culprit := self._run(pack):
                        suspicions.revise(culprit.subject)
                elif found := next(
                    (one for one in overdue if one and (is_last or not suspicions.is_of_a_hang(one))), None
                ):
                    self._try_suspect(found, pending)
                else:
                    between()
                    break
        self._check_toolchain()

    def settle_precision(self, cases: Sequence[Case]) -> None:
        """Learns the device's usual precision from the first cases, and judges all later ones by it."""
        self._usual, self._is_settled = self._usual or settle_precision(cases, self.measured), True

    def measure_until_one_runs(self, suspects: Iterable[Case]) -> list[Case]:
        """Builds each alone, and presumes nothing. Returns those that it has measured."""
        done = []
        for case in suspects:
            done.append(case)
            self._meet([case])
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
        groups = self._by_subject(cases, "fallback")
        wanted = [group[0] for group in groups if all(self.measured[case.name].builds == 1 for case in group)]
        self._shrink_while_placement_changes(cases, wanted)

    def _shrink_while_placement_changes(self, cases: Sequence[Case], wanted: Sequence[Case]) -> None:
        size = self._packer.size
        while wanted and self._is_packing:
            has_changed = self._repeat(wanted, size)
            left = [case for case in cases if self.measured[case.name].status == "fallback"]
            sample = left[:: -max(1, len(left) // _ALONE)][:_ALONE]
            has_changed |= size > 1 and self._repeat(
                [case for case in sample if not self.measured[case.name].was_alone], 1
            )
            if not has_changed or size == 1:
                return
            wanted = [case for case in left if self.measured[case.name].status == "fallback"]
            size = max(1, size // _SHRINKING)
            self._packer.limit_size(size)

    def confirm_all(self, cases: Sequence[Case]) -> None:
        """Runs faulty cases again, since packing can change placement and fusions, and a board can drop out briefly."""
        self.wait_out_hangs(cases)
        for group in self._by_subject(cases, "crash", "refused"):
            failed = [case for case in group if not self.measured[case.name].hung]
            for some in [[case] for case in failed] if len(failed) <= FEW_CRASHES else [failed]:
                self._retry(some)
        self.confirm_wrong_results(cases)
        self.confirm_placement(cases)
        self._check_toolchain()

    def wait_out_hangs(self, cases: Sequence[Case]) -> None:
        """Gives one hanging case of each subject far more time."""
        for group in self._by_subject(cases, "crash"):
            self._retry([case for case in group if self.measured[case.name].hung])

    def _retry(self, failed: Sequence[Case]) -> None:
        """Builds one of these cases a second time. If it passes now, the others are measured again."""
        while (builds := [self.measured[case.name].builds for case in failed]) and max(builds) == 1:
            case = failed[builds.index(1)]
            with self._patience_for(case):
                self._repeat([case], 1)
            if self.measured[case.name].kind == "crash":
                return
            presumed = (one for one in self.met if one.name in self.measured and self.measured[one.name].presumed)
            again = [one for one in dict.fromkeys([*failed, *presumed]) if one is not case]
            for one in again:
                del self.measured[one.name]
            self._suspicions.forget(case.subject)
            self.measure(again, "Confirming")
            failed = [one for one in failed if self.measured[one.name].kind == "crash"]

    @contextmanager
    def _patience_for(self, case: Case) -> Iterator[None]:
        session, times, size = self._session, self._session.times, _size([case])
        if self.measured[case.name].hung:
            self._check_toolchain()
            room = (session.deadline - session.clock() - 3 * times.expected(size) - 1) / times.limit(size)
            times.stretch = min(_PATIENCE, max(_LEAST_PATIENCE, room))
        try:
            yield
        finally:
            times.stretch = 1.0

    def _meet(self, cases: Sequence[Case]) -> None:
        self.met |= dict.fromkeys(cases)
        self._suspicions.meet(cases)

    def _has_failed(self) -> bool:
        """Until a build has, a pack is filled up with the cases of later stages."""
        return any(verdict.kind == "crash" for verdict in self.measured.values())

    def _next_pack(self, due: Iterable[Case], risk: Callable[[Case], float]) -> list[Case]:
        """Those that are least likely to fail, and only so many that about one failure is to be expected.

        Float and quantised cases go apart, since a toolchain may take a model as a whole for one or the other.
        """
        cases = (case for case in sorted(due, key=risk) if not self._suspicions.about(case))
        if (first := next(cases, None)) is None:
            return []
        pack = self._packer.next_pack(chain([first], (one for one in cases if one.is_quantized == first.is_quantized)))
        pack = pack[: 1 + bisect(list(accumulate(map(risk, pack))), 1.0)]
        if any(case.name in self._unanswered for case in pack):  # or each short run would spend its time on this pack
            pack, self._unanswered = pack[: max(1, len(self._unanswered) // 2)], set()
        while len(pack) > 1 and self._session.times.is_too_large_a_step(_size(pack)):
            pack.pop()
        return pack

    def _by_subject(self, cases: Sequence[Case], *statuses: CaseStatus) -> list[list[Case]]:
        groups = defaultdict(list)
        for case in sorted(cases, key=lambda case: prefix_for(case.name)):  # shuffled, and the same each time
            if self.measured[case.name].status in statuses:
                groups[case.subject].append(case)
        return list(groups.values())

    def confirm_wrong_results(self, cases: Sequence[Case]) -> None:
        """Runs some of each subject's wrong cases again in other company, and some alone."""
        groups = self._by_subject(cases, "wrong") if self._is_packing else []
        mixed = [case for row in islice(zip_longest(*groups), _REPEATED_A_SUBJECT) for case in row if case]
        self._repeat([case for case in mixed if self.measured[case.name].builds < 2], self._packer.size)
        singles = {group[0].subject for group in groups}
        for group in groups:
            if len(group[0].ops) > 1 and not singles.isdisjoint(op.type for op in group[0].ops):
                continue
            still = [case for case in group if self.measured[case.name].status == "wrong"]
            if any(self.measured[case.name].was_alone for case in still):
                continue
            if all(self._repeat([case], 1) for case in still[:_ALONE]):
                self.measured.update({case.name: _not_alone(self.measured[case.name]) for case in still})

    def _repeat(self, cases: Sequence[Case], size: int) -> bool:
        """Runs the cases again, in packs of that size. Returns whether any came out otherwise this time."""
        pending, has_changed = list(cases), False
        while pack := next_pack(_of_first_form(pending), size, most_nodes=math.inf):
            self.progress("Confirming", len(cases) - len(pending), len(cases))
            pending = [case for case in pending if case not in pack]
            found = self._verdicts_if_built(pack)
            for case in pack:
                before = self.measured[case.name]
                now = found.get(case, before)
                if before.status == "wrong" and now.status != "wrong" and len(pack) > 1:
                    now = self._verdicts_if_built([case]).get(case, before)
                has_changed |= now.status != before.status
                if before.status == "wrong" and now.status != "wrong":
                    now = _not_alone(now)
                was_alone = now.was_alone or (before.was_alone and before.status == now.status)
                self.measured[case.name] = replace(now, builds=before.builds + 1, was_alone=was_alone)
            if not self._session.failures_in_a_row and not has_changed:  # a change casts doubt on others too
                self._save()
        return has_changed

    def _try_suspect(self, suspicion: Suspicion, pending: Sequence[Case]) -> None:
        """Runs one case that the suspicion covers, or presumes them all once it is confirmed."""
        suspects = [case for case in pending if suspicion.holds(case)]
        if self._suspicions.is_confirmed(suspicion):
            like = replace(self.measured[suspicion.culprits[0].name], presumed=True, builds=0, was_alone=False)
            self.measured.update({case.name: like for case in suspects})
        elif self._run([case := suspicion.least_alike(suspects)]):
            suspicion.culprits.append(case)
            suspicion.confirmed += 1
        else:
            self._suspicions.refuted(suspicion, case)

    def _run(self, pack: Sequence[Case]) -> Case | None:
        """Measures the pack, or else as much of it as leads to one case that fails alone, which it returns."""
        has_failed = has_recovered = False
        try:
            for verdicts in self._calls(pack):
                self.measured.update({case.name: verdict for case, verdict in verdicts.items()})
                if not self._session.failures_in_a_row:
                    self._check_fallbacks(verdicts)
                    self._place_within(list(verdicts))
                    self._save()
                    has_recovered = has_failed
                elif verdicts:
                    ((culprit, verdict),) = verdicts.items()
                    if (
                        has_recovered and not verdict.hung
                    ):  # it failed before a good call and after it, so not by chance
                        self.measured[culprit.name] = replace(verdict, builds=2)
                    return culprit
                else:
                    has_failed = True
        except OutOfTimeError:
            if has_failed or self._session.times.timeouts_in_a_row:
                self._state.state.unanswered = tuple(case.name for case in pack if case.name not in self.measured)
                self._state.save()
            raise
        return None

    def _check_fallbacks(self, verdicts: dict[Case, CaseVerdict]) -> None:
        """Builds a call's last fallback alone, if it has far more than any before: it may have met a limit."""
        on_cpu = [case for case, verdict in verdicts.items() if verdict.status == "fallback"]
        if len(verdicts) == 1 or len(on_cpu) <= 2 * self._most_fallbacks:
            return
        alone = self._verdicts_if_built(on_cpu[-1:]).get(on_cpu[-1], verdicts[on_cpu[-1]])
        self.measured[on_cpu[-1].name] = alone
        if alone.status == "fallback":
            self._most_fallbacks = len(on_cpu)
        else:
            self._shrink_while_placement_changes([case for case in self.met if case.name in self.measured], on_cpu[:-1])

    def _place_within(self, cases: Sequence[Case]) -> None:
        measured = self.measured
        pieces = {within_a_model(case): case for case in cases if may_be_due_to_an_edge(case, measured[case.name])}
        outcomes = next(self._packer.run(list(pieces), "cases within a model"), {})
        for piece, outcome in outcomes.items():
            measured[pieces[piece].name] = placed_within(pieces[piece], measured[pieces[piece].name], outcome)

    def _verdicts_if_built(self, pack: Sequence[Case]) -> dict[Case, CaseVerdict]:
        return {case: verdict for case, verdict in next(self._calls(pack)).items() if verdict.kind != "crash"}

    def _calls(self, pack: Sequence[Case]) -> Iterator[dict[Case, CaseVerdict]]:
        session, times, size = self._session, self._session.times, _size(pack)
        time_left = session.deadline - session.clock()
        if time_left < times.limit(size) + 2 * times.expected(size) and self.measured != self.saved:
            self._check_toolchain()  # while there is time: only a good call makes the latest failures count
        if session.deadline - session.clock() < times.expected(size):
            raise OutOfTimeError
        for outcomes in self._packer.run(pack, "cases"):
            yield {case: self._verdict(case, one, was_alone=len(outcomes) == 1) for case, one in outcomes.items()}

    def _verdict(self, case: Case, outcome: Outcome, *, was_alone: bool) -> CaseVerdict:
        found = replace(classify(case, outcome, self._precision, self._usual), was_alone=was_alone)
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
        self.saved = dict(self.measured)
        saved.version, saved.measured, saved.unanswered = version, self.saved, ()
        self._state.save()
        self._on_saved()


def _size(pack: Sequence[Case]) -> ModelSize:
    return ModelSize(sum(len(case.graph.nodes) for case in pack), sum(case.elements for case in pack))


def _of_first_form(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.is_quantized == cases[0].is_quantized]


def _not_alone(found: CaseVerdict) -> CaseVerdict:
    return replace(found, status="unclear", detail="It was wrong beside other cases, but not alone.")
