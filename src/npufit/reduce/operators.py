"""The first step of a reduction: which operators stay. Suspects are tried by themselves, then the search takes over."""

from collections.abc import Collection

from npufit.reduce import trust
from npufit.reduce.device import DeviceFault
from npufit.reduce.locate import Locator
from npufit.reduce.parts import Parts
from npufit.reduce.priors import prior, rare
from npufit.reduce.search import Search
from npufit.reduce.suspects import Flagged, flagged
from npufit.reduce.synthetic import secrets, with_synthetic
from npufit.reduce.trials import Trials
from npufit.targets.target import Target

_GROUPS_TRIED_ALONE = 2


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

    def confirm(self, *, is_thrifty: bool) -> None:
        """A suspect that shows the fault by itself has been seen twice already. What the search found has not."""
        needed = self._searched
        if len(needed) == 1:
            allowed = trust.ALLOWED_FOR_RARE if needed[0] in rare(self._parts) else trust.ALLOWED_FOR_ONE
            trust.confirm(self._trials, 1, allowed if is_thrifty else None)
        elif needed:
            trust.confirm(self._trials, len(needed), trust.ALLOWED_FOR_TWO if is_thrifty and len(needed) == 2 else None)

    def find_masked_layer(self) -> bool:
        """A wrong layer can drown in the noise of a deep model's outputs, and still be plain to see by itself."""
        fault = self._trials.fault
        if not isinstance(fault, DeviceFault) or fault.kind not in (None, "wrong-result") or self._parts.run_error:
            return False
        layer = Locator(self._parts, self._trials, fault).wrong_layer()
        return bool(layer) and self.shows(layer)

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
        if (layer := locator.wrong_layer()) and self._shows_in_any_form(layer):
            return len(layer) == 1
        return bool(fusion := locator.wrong_fusion()) and self._shows_in_any_form(fusion)

    def _shows_in_any_form(self, operators: Collection[int]) -> bool:
        return self.shows_as_final(operators) or self.shows(operators)

    def go_back(self) -> bool:
        """After a flaky answer: return to the last set of operators that really shows the fault, if any does."""
        earlier, self._accepted = self._accepted, []
        return any(self.shows(operators) for operators in reversed(earlier))

    def shows(self, operators: Collection[int]) -> bool:
        is_shown = self._trials.shows(self._parts.candidate(operators), self._label(operators))
        if is_shown:
            self._accepted.append(list(operators))
        return is_shown

    def shows_as_final(self, operators: Collection[int]) -> bool:
        real = self._parts.candidate(operators)
        candidate = with_synthetic(real, secrets(real))
        is_shown = candidate is not None and self._trials.shows(
            candidate, f"{self._label(operators)}, synthetic values"
        )
        if is_shown:
            self._accepted.append(list(operators))
        return is_shown

    def repeat_last_success(self) -> None:
        self._trials.repeat_best()

    def is_irregular(self) -> bool:
        trials = self._trials
        assert trials.first
        return trials.is_flaky or trials.other_failures > 0 or trials.first.kind == "wrong-result"

    def _label(self, operators: Collection[int]) -> str:
        if len(operators) > 2:
            return f"{len(operators):,} of {len(self._parts.operators):,} operators"
        return " and ".join(f"{node.op} {node.name}" for node in map(self._parts.operators.__getitem__, operators))
