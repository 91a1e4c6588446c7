"""Keeps a rule away from the settings that were still to be measured."""

from collections.abc import Sequence

from npufit.graph.features import FeatureValue
from npufit.learning.conditions import Condition, numbers_in, outward, spelled
from npufit.learning.examples import FORM, Example, cost_of
from npufit.rules.schema import Limit, Test

# Only their range is bounded. In other settings, such as an order of axes, a value between two says nothing of either.
_AMOUNTS = frozenset({"attr.pads", "attr.starts", "attr.repeats", "attr.kernel_shape", "ratios", "attr.scales"})


def reach(seen: Sequence[Example], unreached: Sequence[Example]) -> list[Condition]:
    """Conditions that hold for all of `seen`, and shut out each setting or form that only `unreached` examples have."""
    bounds = []
    for key in sorted({key for one in unreached for key in one.values if cost_of(key[1]) <= FORM}):
        if key[1] == "attr.group" or any(key not in one.values for one in seen):  # groups grow with the channels
            continue
        known = {one.values[key] for one in seen}
        new = {one.values[key] for one in unreached if key in one.values} - known
        if new and (test := _without(new, known, is_amount=key[1] in _AMOUNTS)) is not None:
            bounds.append(Condition(key, test))
    return [bound for bound in bounds if all(map(bound.holds, seen))]


def _without(new: set[FeatureValue], known: set[FeatureValue], *, is_amount: bool) -> Test | None:
    if known == {None}:
        return Limit(present=False)
    if len(known) == 1 and isinstance(only := next(iter(known)), bool | str):
        return only
    low = high = None
    if all(map(numbers_in, known)):  # what lies beyond an unreached value is shut out with it
        numbers = [number for value in known for number in numbers_in(value)]
        below = {value for value in new if any(number < min(numbers) for number in numbers_in(value))}
        above = {value for value in new if any(number > max(numbers) for number in numbers_in(value))}
        low, high = outward(min(numbers), -1) if below else None, outward(max(numbers), 1) if above else None
        new = set() if is_amount else new - below - above
    taken = set(map(spelled, known))
    excluded = sorted({text for value in new if (text := spelled(value)) is not None} - taken, key=str)
    present = True if None in new else None
    if (low, high, present) == (None, None, None) and not excluded:
        return None
    return Limit(min=low, max=high, excluded=excluded or None, present=present)
