"""Guesses which cases would bring a build down, so that they stay out of the packs and need not all be run."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from npufit.graph.features import reader
from npufit.learning import learn
from npufit.learning.examples import SIZE, cost_of
from npufit.probing.case import Case
from npufit.probing.result import CaseVerdict

_CONFIRMATIONS = 4  # failures in a row, of the least alike suspects, before the rest are presumed to fail too
_HANGS_PAID = 3  # cases that hang, in all, before the same is presumed
# Cases taken to be good beside those that were run, so that one failure does not condemn an operator or a setting.
_GOOD_OF_A_SUBJECT, _GOOD_WITH_A_SETTING = 8, 2
_SUBJECTS_FOR_A_TRAIT = 3
_TRAITS = ("model.opset", "in0.code_type", "in0.dtype", "highest_rank")


@dataclass(eq=False)
class Suspicion:
    holds: Callable[[Case], bool]
    culprits: list[Case]
    confirmed: int = 0

    def least_alike(self, suspects: Sequence[Case]) -> Case:
        """The suspect that is likeliest to prove the suspicion wrong."""
        return max(suspects, key=lambda case: min(_distance(case, culprit) for culprit in self.culprits))


class Suspicions:
    def __init__(self, measured: Mapping[str, CaseVerdict]) -> None:
        self._measured = measured
        self._cases: dict[str, dict[str, Case]] = defaultdict(dict)  # by subject and name
        self._by_subject: dict[str, dict[Hashable, Suspicion]] = {}
        self._by_trait: dict[Hashable, Suspicion] = {}

    def meet(self, cases: Sequence[Case]) -> None:
        """Takes in new cases. They can differ in new ways, so each suspicion must be confirmed again."""
        for case in cases:
            self._cases[case.subject][case.name] = case
        for suspicion in (one for some in self._by_subject.values() for one in some.values()):
            suspicion.confirmed = min(suspicion.confirmed, _CONFIRMATIONS - 2)
        for subject in {case.subject for case in cases if self._failed(case)}:  # those of an interrupted run
            self.revise(subject)

    def about(self, case: Case) -> Suspicion | None:
        subjects = (*(op.type for op in case.ops), case.subject)
        own = (one for subject in subjects for one in self._by_subject.get(subject, {}).values())
        return next((one for one in (*self._by_trait.values(), *own) if one.holds(case)), None)

    def risks(self) -> Callable[[Case], float]:
        """The chance that an unsuspected case fails, by the faults of its subject, and of any with its settings."""
        suspicions = (one for some in self._by_subject.values() for one in some.values())
        faults = Counter(key for one in suspicions for key in _likenesses(one.culprits[0]))
        cases = (case for some in self._cases.values() for case in some.values()) if faults else ()
        good = Counter(key for case in cases if self._survived(case) for key in _likenesses(case))
        shares = {
            key: count / (count + good[key] + (_GOOD_WITH_A_SETTING if key[0] else _GOOD_OF_A_SUBJECT))
            for key, count in faults.items()
        }
        return cache(lambda case: max(shares.get(key, 0.0) for key in _likenesses(case)))

    def is_of_a_hang(self, suspicion: Suspicion) -> bool:
        return any(self._measured[case.name].hung for case in suspicion.culprits)

    def is_confirmed(self, suspicion: Suspicion) -> bool:
        hangs = sum(self._measured[case.name].hung for case in suspicion.culprits)
        return suspicion.confirmed >= _CONFIRMATIONS or hangs >= _HANGS_PAID

    def forget(self, subject: str) -> None:
        """After verdicts were taken back."""
        self._by_subject.pop(subject, None)
        self._by_trait.clear()
        self.revise(subject)

    def revise(self, subject: str) -> None:
        """Learns the subject's suspicions anew, after a case has failed unsuspected or passed though suspected."""
        cases = list(self._cases[subject].values())
        culprits = {case.example: case for case in cases if self._failed(case)}
        survivors = [case.example for case in cases if self._survived(case)]
        earlier, self._by_subject[subject] = self._by_subject.get(subject, {}), {}
        for hypothesis in learn(list(culprits), survivors, few=0):
            if hypothesis.is_certain:
                key = (hypothesis.links, repr([(one.key, one.test, one.is_negated) for one in hypothesis.conditions]))
                holds, own = partial(Case.matches, hypothesis=hypothesis), [culprits[one] for one in hypothesis.failing]
                self._by_subject[subject][key] = earlier.get(key, Suspicion(holds, own))
        self._revise_traits()

    def refuted(self, suspicion: Suspicion, survivor: Case) -> None:
        if len(survivor.ops) > 1:  # fused, an operator may well pass that fails alone
            earlier = suspicion.holds
            suspicion.holds = lambda case: case.subject != survivor.subject and earlier(case)
        self.revise(survivor.subject)

    def _revise_traits(self) -> None:
        """Suspects each opset, type or rank with which several operators have failed and none has passed."""
        cases = [case for some in self._cases.values() for case in some.values()]
        culprits: dict[Hashable, list[Case]] = defaultdict(list)
        for case in filter(self._failed, cases):
            for trait in _traits(case):
                culprits[trait].append(case)
        earlier, self._by_trait = self._by_trait, {}
        for trait, some in culprits.items():
            is_broad = len({case.subject for case in some}) >= _SUBJECTS_FOR_A_TRAIT
            if is_broad and not any(self._survived(case) and trait in _traits(case) for case in cases):
                self._by_trait[trait] = earlier.get(trait) or Suspicion(partial(_has_trait, trait), some)

    def _failed(self, case: Case) -> bool:
        found = self._measured.get(case.name)
        return found is not None and found.kind == "crash" and not found.presumed

    def _survived(self, case: Case) -> bool:
        return case.name in self._measured and self._measured[case.name].kind != "crash"


def _likenesses(case: Case) -> list[tuple[str, str]]:
    """Its subject in its form, and each option in which it differs from the plain case."""
    return [("", f"{case.subject} {case.is_quantized}"), *case.changes]


def _has_trait(trait: Hashable, case: Case) -> bool:
    return trait in _traits(case)


def _traits(case: Case) -> set[Hashable]:
    return {(feature, str(reader(feature)(case.ops[0]))) for feature in _TRAITS}


def _distance(case: Case, other: Case) -> float:
    """How unlike two cases are. Sizes count little, since faults seldom depend on them. Groups come last."""
    if case.subject != other.subject:
        return 100.0 if len(case.ops) == 1 else -1.0
    theirs = other.example.values
    differing = (key for key, value in case.example.values.items() if theirs.get(key) != value)
    return sum(0.2 if cost_of(feature) >= SIZE else 1.0 for _, feature in differing)
