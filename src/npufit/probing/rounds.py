"""What follows the first cases: rounds that look for the border of each fault, then rounds that test its lesson."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from npufit.probing.case import Case
from npufit.probing.challenges import challenge
from npufit.probing.faults import Fault, find_faults, plainest_forms
from npufit.probing.measuring import Measurer
from npufit.probing.result import Measurement
from npufit.probing.suite import Suite
from npufit.probing.verdicts import allow_for_loud_noise

_CLOSER_ROUNDS, _TESTING_ROUNDS = 3, 3
_NEIGHBOURS = {"wrong-result": 32, "crash": 16, "fallback": 8}  # new cases a round, around each such fault
_MOST_A_FAMILY = 64


class Rounds:
    def __init__(self, suite: Suite, measurer: Measurer, cases: Sequence[Case]) -> None:
        self._suite, self._measurer, self._measured = suite, measurer, measurer.measured
        self.cases = list(cases)
        self.tested: list[Fault] = []

    def run(self, *, is_quick: bool) -> None:
        self._look_closer(1 if is_quick else _CLOSER_ROUNDS)
        for _ in range(_TESTING_ROUNDS):
            if not self._test(find_faults(self.cases, self._measured, self.tested)):
                break
        faults = find_faults(self.cases, self._measured, self.tested)
        if narrow := plainest_forms(faults, self.cases, self._measured):
            self._test(
                [*(fault for fault in faults if fault.kind != "wrong-result" or fault.lesson.is_tested), *narrow]
            )

    def _test(self, faults: Sequence[Fault]) -> bool:
        """Returns whether there was anything new to run."""
        fresh, passed = challenge(faults, self.cases, self._suite, self._measurer)
        self.tested = [*(fault for fault in faults if fault.lesson.is_tested), *passed]
        self._add(fresh, "Testing rules")
        return bool(fresh)

    def _look_closer(self, rounds: int) -> None:
        """More cases around each fault, for as long as its lesson fails to predict them."""
        fresh = self.cases
        faults: list[Fault] = []
        for _ in range(rounds):
            surprising = {case.family for case in fresh if _is_surprise(case, self._measured[case.name], faults)}
            faults = find_faults(self.cases, self._measured)
            fresh = self._neighbours(faults, surprising)
            self._add(fresh, "Looking closer")

    def _add(self, fresh: Sequence[Case], task: str) -> None:
        self._measurer.measure(fresh, task)
        self.cases = [*self.cases, *fresh]
        self._measurer.measure_if_no_longer_presumed(self.cases, task)
        allow_for_loud_noise(self.cases, self._measured)

    def _neighbours(self, faults: Sequence[Fault], families: set[str]) -> list[Case]:
        healthy = defaultdict(list)
        for case in self.cases:
            if self._measured[case.name].status == "right":
                healthy[case.family].append(case)
        fresh: list[Case] = []
        spent: Counter[str] = Counter()
        for fault in (fault for fault in faults if fault.lesson.borders or len(fault.lesson.links) > 1):
            by_family = defaultdict(list)
            for case in fault.cases:
                if case.family in families and not self._measured[case.name].presumed:
                    by_family[case.family].append(case)
            for family, failing in by_family.items():
                count = min(_NEIGHBOURS[fault.kind], _MOST_A_FAMILY - spent[family])
                fresh += self._suite.around(failing, healthy[family], count)
                spent[family] += count
        return sorted(fresh, key=lambda case: len(case.ops))


def _is_surprise(case: Case, found: Measurement, known: Sequence[Fault]) -> bool:
    kinds = {fault.kind for fault in known if fault.explains(case)}
    return found.kind not in kinds if found.kind else bool(kinds) and found.status == "right" and not found.is_faint
