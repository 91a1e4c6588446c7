"""Finds few and cheap sets of conditions that take in the failing examples and shut out the healthy ones.

A set of examples is an integer with a bit for each. The failing ones come first.
"""

from functools import lru_cache
from heapq import nlargest
from typing import NamedTuple

from npufit.learning.conditions import Condition, possible_conditions, stated
from npufit.learning.examples import Example
from npufit.rules.schema import Limit

_BEAM = 10
_MOST_CONDITIONS = 6
_DISCOUNT = 0.9  # of a rule's worth, for each unit that its conditions cost
_WORTH_OF_A_REPEAT = 0.3  # of a failing example that an earlier rule explains too
_WEIGHT_OF_PURITY = 0.7


class Conjunction(NamedTuple):
    mask: int  # the examples that it holds for
    cost: float = 0.0
    conditions: tuple[Condition, ...] = ()

    def plus(self, condition: Condition) -> "Conjunction":
        return Conjunction(self.mask & condition.mask, self.cost + condition.cost, (*self.conditions, condition))

    def admits(self, condition: Condition) -> bool:
        """Whether it can be added: a rule has one test for each feature, which may hold several limits."""
        return condition.is_negated or all(
            isinstance(condition.test, Limit)
            and isinstance(other.test, Limit)
            and not stated(condition.test).keys() & stated(other.test).keys()
            for other in self.conditions
            if other.key == condition.key and not other.is_negated
        )


class _Growth(NamedTuple):
    promise: float
    worth: float
    parent: Conjunction
    condition: Condition


@lru_cache(maxsize=256)  # from one round of a probe to the next, most operators keep their examples
def cover(bad: tuple[Example, ...], good: tuple[Example, ...]) -> list[Conjunction]:
    """Conjunctions that together hold for all of `bad`, and for those of `good` only that nothing tells apart."""
    failing, everything = (1 << len(bad)) - 1, (1 << len(bad) + len(good)) - 1
    offered = possible_conditions([*bad, *good], failing) if good else []
    found, left = [], failing
    while left:
        best = _best(offered, everything, failing, left) or _around_one(offered, everything, failing, left)
        found.append(best)
        left &= ~best.mask
    for one in sorted(found, key=lambda one: (one.mask.bit_count(), -one.cost)):
        explained_by_others = 0
        for other in found:
            explained_by_others |= 0 if other is one else other.mask
        if not one.mask & failing & ~explained_by_others:
            found.remove(one)
    return found


def _best(offered: list[Condition], everything: int, failing: int, left: int) -> Conjunction | None:
    """The best conjunction that holds for some of those `left` to explain, and for no healthy example."""
    healthy, explained = everything & ~failing, failing & ~left

    def worth_of(mask: int, cost: float) -> float:
        examples = (mask & left).bit_count() + _WORTH_OF_A_REPEAT * (mask & explained).bit_count()
        return float(examples * _DISCOUNT**cost)

    best = Conjunction(everything)
    if not healthy:
        return best
    beam, best_worth = [best], 0.0
    useful = [condition for condition in offered if condition.mask & left]
    for depth in range(_MOST_CONDITIONS):
        grown: dict[int, _Growth] = {}  # by mask
        for parent in beam:
            remaining, admitted = parent.mask & left, parent.mask & healthy
            tested = {condition.key for condition in parent.conditions}
            for condition in useful:
                if not condition.mask & remaining or condition.mask & admitted == admitted:
                    continue
                mask = parent.mask & condition.mask
                worth = worth_of(mask, parent.cost + condition.cost)
                # More conditions only lower the worth.
                if worth <= best_worth or (mask in grown and worth <= grown[mask].worth):
                    continue
                if condition.key in tested and not parent.admits(condition):
                    continue
                if mask & healthy:
                    purity = (mask & failing).bit_count() / mask.bit_count()
                    # The fewer conditions remain, the more it counts to be nearly rid of the healthy.
                    grown[mask] = _Growth(worth * purity ** (_WEIGHT_OF_PURITY * 2**depth), worth, parent, condition)
                else:
                    best, best_worth = parent.plus(condition), worth
        hopeful = (one for one in grown.values() if one.worth > best_worth)
        beam = [one.parent.plus(one.condition) for one in nlargest(_BEAM, hopeful, key=lambda one: one.promise)]
    return best if best_worth else None


def _around_one(offered: list[Condition], everything: int, failing: int, left: int) -> Conjunction:
    """Shuts out as many healthy examples as can be told from the first that is left to explain."""
    found, first = Conjunction(everything), left & -left
    while True:
        admitted = found.mask & ~failing
        useful = [one for one in offered if one.mask & first and admitted & ~one.mask and found.admits(one)]
        if not useful:
            return found
        found = found.plus(max(useful, key=lambda one: (admitted & ~one.mask).bit_count() / one.cost))
