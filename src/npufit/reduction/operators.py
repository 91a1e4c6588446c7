"""The first step of a reduction: which operators stay. Suspects are tried by themselves, then the search takes over."""

from collections.abc import Collection

from npufit.device.minimize import Search
from npufit.device.parts import Parts
from npufit.device.piece import Piece
from npufit.device.priors import prior
from npufit.reduction.device import DeviceFault
from npufit.reduction.locate import Locator
from npufit.reduction.stored import secrets
from npufit.reduction.suspects import Flagged, flagged
from npufit.reduction.synthetic import with_synthetic
from npufit.reduction.trials import FlakyError, Trials
from npufit.rules.target import Target

_GROUPS_TRIED_ALONE = 2
_MOST_DOUBTED = 4  # in a larger result, asking about each operator again costs too much


class OperatorSearch:
    """Leaves its result in `trials.best`."""

    def __init__(self, parts: Parts, trials: Trials, target: Target) -> None:
        self._parts, self._trials, self._target = parts, trials, target
        self._accepted: list[Collection[int]] = [range(len(parts.operators))]
        self._searched: list[int] = []  # the search's result; empty when the suspects settled it
        self.notes: list[str] = []

    def run(self) -> None:
        trials, parts = self._trials, self._parts
        assert trials.first
        self.notes, self._searched = [], []
        groups = flagged(parts, self._target, trials.first.kind)
        suspects = [*trials.first.operators, *(number for group in groups for number in group.operators)]
        is_unsearched = len(self._accepted[-1]) == len(parts.operators) > 1
        if isinstance(trials.fault, DeviceFault) and is_unsearched and self._try_suspects(trials.fault, groups):
            return
        needed = Search(prior(parts, dict.fromkeys(suspects)), parts.neighbours(), self).run(set(self._accepted[-1]))
        self._shows_in_any_form(needed)
        self._searched = needed

    def doubted(self) -> list[Piece]:
        """The result without each of its operators. One missed fault there makes an operator look needed."""
        needed = self._searched if 1 < len(self._searched) <= _MOST_DOUBTED else []
        return [self._parts.candidate(other for other in needed if other != number) for number in needed]

    def _try_suspects(self, fault: DeviceFault, groups: list[Flagged]) -> bool:
        """Whether they settle the matter. If they only narrow it down, the search goes on from there."""
        first = self._trials.first
        assert first
        if first.kind == "fallback":
            return self._shows_in_any_form(first.operators)
        for group in groups[:_GROUPS_TRIED_ALONE]:
            if self.shows(group.operators):
                if len(group.operators) > 1:
                    self.notes.append(f"The operators were kept together as the pattern of rule {group.rule}.")
                return True
        if first.kind != "wrong-result":
            return False
        locator = Locator(self._parts, self._trials, fault)
        if (layer := locator.wrong_layer([self._parts.whole()]).operators) and self._shows_in_any_form(layer):
            return len(layer) == 1
        return bool(fusion := locator.wrong_fusion()) and self._shows_in_any_form(fusion)

    def _shows_in_any_form(self, operators: Collection[int]) -> bool:
        return self.shows_as_final(operators) or self.shows(operators)

    def go_back(self) -> bool:
        """After a flaky answer: return to the last set of operators that really shows the fault, if any does."""
        earlier, self._accepted = self._accepted, self._accepted[:1]
        return any(self.shows(operators) for operators in reversed(earlier))

    def shows(self, operators: Collection[int]) -> bool:
        return self._ask(operators, self._parts.candidate(operators), self._label(operators))

    def shows_as_final(self, operators: Collection[int]) -> bool:
        real = self._parts.candidate(operators)
        candidate = with_synthetic(real, secrets(real))
        return candidate is not None and self._ask(operators, candidate, f"{self._label(operators)}, synthetic values")

    def _ask(self, operators: Collection[int], candidate: Piece, label: str) -> bool:
        if is_shown := self._trials.shows(candidate, label):
            self._accepted.append(list(operators))
        return is_shown

    def repeat_last_success(self) -> None:
        if self._trials.tries == 1 and not self._trials.shows_again():
            raise FlakyError

    def is_irregular(self) -> bool:
        trials = self._trials
        assert trials.first
        return trials.is_flaky or trials.other_failures > 0 or trials.first.kind == "wrong-result"

    def _label(self, operators: Collection[int]) -> str:
        if len(operators) > 2:
            return f"{len(operators):,} of {len(self._parts.operators):,} operators"
        return " and ".join(f"{node.op} {node.name}" for node in map(self._parts.operators.__getitem__, operators))
