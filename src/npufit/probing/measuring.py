"""Runs cases in packs, and finds the ones that bring a build down in few calls."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, zip_longest

from msgspec.structs import replace

from npufit.errors import InputError, ToolchainError
from npufit.probing.case import Case, next_pack, packed, prefix_for
from npufit.probing.result import Measurement, Status
from npufit.probing.suspicions import CONFIRMATIONS, Suspicion, Suspicions
from npufit.probing.verdicts import classify, failed
from npufit.rules.schema import Precision
from npufit.toolchain.journal import State, StateFile
from npufit.toolchain.seam import Outcome, Toolchain

Progress = Callable[[str, int, int], None]  # what is being done, how many cases are done, and of how many
_FAILURES_BEFORE_DOUBT = 10  # in a row; then the toolchain must show that it still works
_PATIENCE = 8  # times the slowest call that ended well, and more for a larger pack than any so far
_SHORTEST_LIMIT = 20.0
_REPEATED_A_SUBJECT = 12
_FEW_CRASHES = 2  # of one subject; they may be chance
_SHRINKING = 4  # of the packs, each time that their size is seen to change the placement
_CALLS_BEFORE_GROWING = 8
_ALONE = 3  # cases that are run alone before packing is blamed for all that are like them


class Saved(State):
    version: str  # of the toolchain
    measured: dict[str, Measurement]

    @property
    def progress(self) -> str:
        return f"{len(self.measured):,} cases"


class Measurer:
    def __init__(
        self,
        toolchain: Toolchain,
        journal: StateFile[Saved],
        precision: Precision | None,
        controls: Sequence[Case],
        *,
        pack_size: int,
        adapts_time_limit: bool,
        progress: Progress,
    ) -> None:
        """`controls` are plain cases. A toolchain that runs none of them is broken."""
        self._toolchain, self._journal, self._precision = toolchain, journal, precision
        self.usual: Precision | None = None  # what float models are computed in, where no precision is stated
        self.measured, self.progress = journal.state.measured, progress
        self._controls, self._suspicions = list(controls), Suspicions(self.measured)
        self._largest_pack = self._pack_size = pack_size
        self._is_packing = pack_size > 1
        self._longest_limit, self._adapts_time_limit = toolchain.time_limit, adapts_time_limit
        self._slowest, self._most_cases, self._most_elements = 0.0, 0, 0  # of the calls that ended well
        self._successes = self._failures_in_a_row = 0
        self._grows_at = 0  # the number of successes after which larger packs get another chance

    def measure(self, cases: Sequence[Case], task: str) -> None:
        self._suspicions.meet(cases)
        while pending := [case for case in cases if case.name not in self.measured]:
            self.progress(task, len(cases) - len(pending), len(cases))
            clear = (case for case in pending if not self._suspicions.about(case))
            if pack := next_pack(clear, self._pack_size):
                self._resolve(pack)
            else:
                self._try_suspect(pending)
        if self._failures_in_a_row:
            self._prove_alive()

    def measure_until_one_runs(self, suspects: Iterable[Case]) -> list[Case]:
        """Builds each alone, and presumes nothing. Returns those that it has measured."""
        done = []
        for case in suspects:
            done.append(case)
            self._suspicions.meet([case])
            if case.name not in self.measured and (outcome := self._run([case])).status != "ok":
                self.measured[case.name] = failed(outcome)
            if self.measured[case.name].kind != "crash":
                self._suspicions.revise(case.subject)
                break
        return done

    def measure_if_no_longer_presumed(self, cases: Sequence[Case], task: str) -> None:
        """Later cases may have cleared some that were only presumed to fail."""
        cleared = [case for case in cases if self.measured[case.name].presumed and not self._suspicions.about(case)]
        for case in cleared:
            del self.measured[case.name]
        self.measure(cleared, task)

    def confirm_placement(self, cases: Sequence[Case]) -> None:
        """A limit on partitions sends any operator to the CPU. Where that shows, go on in ever smaller packs."""
        size, wanted = self._pack_size, [group[0] for group in self._by_subject(cases, "fallback")]
        while wanted and self._is_packing:
            has_changed = self._repeat(wanted, size)
            left = [case for case in cases if self.measured[case.name].status == "fallback"]
            sample = left[:: -max(1, len(left) // _ALONE)][:_ALONE]
            has_changed |= size > 1 and self._repeat(sample, 1)
            if not has_changed or size == 1:
                return
            wanted = [case for case in left if self.measured[case.name].status == "fallback"]
            size = self._largest_pack = self._pack_size = max(1, size // _SHRINKING)

    def confirm_all(self, cases: Sequence[Case]) -> None:
        """Packing can change placement and fusions, and a board can drop out for a call or two."""
        for group in self._by_subject(cases, "crash", "refused"):
            if len(group) <= _FEW_CRASHES:
                self._repeat([case for case in group if self.measured[case.name].builds == 1], 1)
        if self._is_packing:
            self._confirm_wrong_results(self._by_subject(cases, "wrong"))
        self.confirm_placement(cases)
        if self._failures_in_a_row:
            self._prove_alive()

    def _by_subject(self, cases: Sequence[Case], *statuses: Status) -> list[list[Case]]:
        groups = defaultdict(list)
        for case in sorted(cases, key=lambda case: prefix_for(case.name)):  # shuffled, and the same each time
            if self.measured[case.name].status in statuses:
                groups[case.subject].append(case)
        return list(groups.values())

    def _confirm_wrong_results(self, groups: list[list[Case]]) -> None:
        """Run some in other company, and some alone."""
        mixed = [case for row in islice(zip_longest(*groups), _REPEATED_A_SUBJECT) for case in row if case]
        self._repeat([case for case in mixed if self.measured[case.name].builds < 2], self._pack_size)
        singles = {group[0].subject for group in groups}
        for group in groups:
            if len(group[0].ops) > 1 and not singles.isdisjoint(op.type for op in group[0].ops):
                continue
            still = [case for case in group if self.measured[case.name].status == "wrong"]
            if all(self._repeat([case], 1) for case in still[:_ALONE]):
                self.measured.update({case.name: _not_alone(self.measured[case.name]) for case in still})

    def _repeat(self, cases: Sequence[Case], size: int) -> bool:
        """Returns whether any came out otherwise this time."""
        pending, has_changed = list(cases), False
        while pack := next_pack(pending, size):
            self.progress("Confirming", len(cases) - len(pending), len(cases))
            pending = [case for case in pending if case not in pack]
            outcome = self._call(pack)
            for case in pack if outcome.status == "ok" else ():
                before, now = self.measured[case.name], classify(case, outcome, self._precision, self.usual)
                if before.status == "wrong" and now.status != "wrong" and len(pack) > 1:
                    alone = self._call([case])
                    now = classify(case, alone, self._precision, self.usual) if alone.status == "ok" else before
                has_changed |= now.status != before.status
                if before.status == "wrong" and now.status != "wrong":
                    now = _not_alone(now)
                self.measured[case.name] = replace(now, builds=before.builds + 1)
        return has_changed

    def _resolve(self, pack: list[Case]) -> None:
        """Measure the pack, or else as much of it as leads to one culprit."""
        outcome = self._run(pack)
        if outcome.status == "ok":
            return
        guilty, is_proven, smallest = pack, True, len(pack)
        hinted = _named_in(outcome, pack)
        while len(guilty) > 1 or not is_proven:
            part, hinted = hinted or guilty[: max(1, len(guilty) // 2)], []
            attempt = self._run(part)
            is_proven = attempt.status != "ok"
            if is_proven:
                guilty, outcome, smallest = part, attempt, len(part)
            elif not (guilty := [case for case in guilty if case not in part]):
                self._shrink_packs(smallest)
                return
        self.measured[guilty[0].name] = failed(outcome)
        self._suspicions.revise(guilty[0].subject)

    def _shrink_packs(self, failing_size: int) -> None:
        """Cases have failed only together, as when a toolchain limits the inputs or the memory of a model."""
        smaller = max(failing_size, self._pack_size // 2) * 2 // 3
        self._pack_size = max(1, min(self._pack_size, smaller))
        self._grows_at = 2 * self._successes + _CALLS_BEFORE_GROWING

    def _try_suspect(self, pending: Sequence[Case]) -> None:
        suspicion = self._suspicions.about(pending[0])
        assert suspicion is not None
        suspects = [case for case in pending if suspicion.holds(case)]
        if suspicion.confirmed >= CONFIRMATIONS:
            self._presume(suspicion, suspects)
            return
        case = suspicion.least_alike(suspects)
        outcome = self._run([case])
        if outcome.status == "ok":
            self._suspicions.refuted(suspicion, case)
        else:
            self.measured[case.name] = failed(outcome)
            suspicion.culprits.append(case)
            suspicion.confirmed += 1

    def _presume(self, suspicion: Suspicion, suspects: Sequence[Case]) -> None:
        like = replace(self.measured[suspicion.culprits[0].name], presumed=True, builds=0)
        self.measured.update({case.name: like for case in suspects})

    def _run(self, pack: Sequence[Case]) -> Outcome:
        outcome = self._call(pack)
        if outcome.status == "ok":
            self.measured.update({case.name: classify(case, outcome, self._precision, self.usual) for case in pack})
            # Saved only now, so that failures are kept only once the toolchain has been seen to work after them.
            self._save()
        return outcome

    def _save(self) -> None:
        saved, version = self._journal.state, self._toolchain.version
        if saved.version not in ("", version):
            raise InputError(f"The interrupted run was on version {saved.version}, not {version}. Add --restart.")
        saved.version = version
        self._journal.save()

    def _call(self, pack: Sequence[Case]) -> Outcome:
        if not self._successes or self._failures_in_a_row >= _FAILURES_BEFORE_DOUBT:
            self._prove_alive()
        return self._ask(pack)

    def _ask(self, pack: Sequence[Case]) -> Outcome:
        elements = sum(case.elements for case in pack)
        if self._adapts_time_limit and self._successes:  # or a hang would cost the full limit at each step
            growth = max(1.0, len(pack) / self._most_cases, elements / self._most_elements)
            patience = max(_SHORTEST_LIMIT, _PATIENCE * self._slowest * math.sqrt(growth))
            self._toolchain.time_limit = min(self._longest_limit, math.ceil(patience))
        started = time.monotonic()
        try:
            outcome = self._toolchain(*packed(pack))
        except ToolchainError as error:
            if not self._successes:
                raise
            outcome = Outcome("crash", str(error).rstrip("."))  # such as a runner that writes nothing for this model
        if outcome.status != "ok":
            self._failures_in_a_row += 1
            return outcome
        self._failures_in_a_row, self._successes = 0, self._successes + 1
        self._controls = list(dict.fromkeys([min(pack, key=lambda case: case.elements), *self._controls[-3:]]))
        if self._successes >= self._grows_at and self._pack_size < self._largest_pack:
            self._pack_size, self._grows_at = min(2 * self._pack_size, self._largest_pack), 2 * self._successes
        self._slowest = max(self._slowest, time.monotonic() - started)
        self._most_cases, self._most_elements = max(self._most_cases, len(pack)), max(self._most_elements, elements)
        return outcome

    def _prove_alive(self) -> None:
        """A board that has stopped answering would otherwise fail every case, and the profile would say so."""
        had_worked, message = bool(self._successes), ""
        for control in list(self._controls):
            outcome = self._ask([control])
            if outcome.status == "ok":
                self._save()
                return
            message = failed(outcome).detail
        if had_worked:
            raise ToolchainError(f"The toolchain has stopped working: {message}. Mend it; the same command resumes.")
        raise ToolchainError(f"The toolchain fails on the plainest models too: {message}. Check the command.")


def _not_alone(found: Measurement) -> Measurement:
    return replace(found, status="unclear", detail="It was wrong beside other cases, but not alone.")


def _named_in(outcome: Outcome, pack: Sequence[Case]) -> list[Case]:
    """The first case whose node, or else whose operator, the failure names."""
    words = set(re.findall(r"[A-Za-z]+", outcome.message))
    by_node = [case for case in pack if prefix_for(case.name) in outcome.message]
    return (by_node or [case for case in pack if case.subject in words])[:1]
