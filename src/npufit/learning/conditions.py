"""The single conditions that a learned rule can be made of, each with the examples that it holds for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict

from npufit.graph.features import FeatureValue
from npufit.learning.examples import SHAPES, SIZE, Example, Key, cost_of, is_neutral
from npufit.prediction.conditions import Predicate, predicate
from npufit.rules.schema import Limit, Scalar, Test

_MOST_LISTED = 8
_MOST_TRIED = 16  # values or bounds of one feature


class _Offer(NamedTuple):
    test: Test
    surcharge: float  # what it costs beyond its feature
    is_negated: bool = False


@dataclass(frozen=True, eq=False)
class Condition:
    key: Key
    test: Test
    is_negated: bool = False  # it goes under `unless`
    cost: float = 0.0
    mask: int = 0  # a bit for each example that it holds for

    def holds(self, example: Example) -> bool:
        """Whether the example passes the test. False also when its feature cannot be known."""
        return self.key in example.values and self._predicate(example.values[self.key]) != self.is_negated

    @cached_property
    def _predicate(self) -> Predicate:
        return predicate(self.test)


def possible_conditions(examples: Sequence[Example], failing: int) -> list[Condition]:
    """The cheapest condition for each way to divide `examples`. `failing` has a bit for each that fails."""
    masks: dict[Key, dict[FeatureValue, int]] = defaultdict(lambda: defaultdict(int))
    for index, example in enumerate(examples):
        for key, value in example.values.items():
            masks[key][value] |= 1 << index
    links, everything = examples[0].links, (1 << len(examples)) - 1
    cheapest: dict[int, Condition] = {}
    for (step, feature), by_value in masks.items():
        if len(by_value) == 1 or feature in SHAPES:
            continue
        bad = [value for value, mask in by_value.items() if mask & failing]
        good = [value for value, mask in by_value.items() if mask & ~failing]
        for test, surcharge, is_negated in _offers(links[step].op, feature, bad, good):
            if is_negated and step < len(links) - 1:  # only a pattern's last step has an `unless`
                continue
            holds, cost = predicate(test), cost_of(feature) + surcharge
            mask = sum(mask for value, mask in by_value.items() if holds(value) != is_negated)
            if mask & failing and mask != everything and (mask not in cheapest or cost < cheapest[mask].cost):
                cheapest[mask] = Condition((step, feature), test, is_negated, cost, mask)
    return list(cheapest.values())


def spanning(key: Key, examples: Sequence[Example]) -> Condition | None:
    """A condition that the feature stays among its values in `examples`, or None when no rule can say so."""
    test = condition_for([example.values.get(key) for example in examples])
    return None if test is None else Condition(key, test)


def condition_for(values: Sequence[FeatureValue]) -> Test | None:
    """The test for just these values: a range for whole numbers, or else a list. None when no rule can spell them."""
    texts = _spell(values)
    if not texts or any(spelled(value) is None for value in values):
        return None
    if len(texts) == 1:
        return texts[0]
    numbers = [value for value in values if type(value) is int]
    return Limit(min=min(numbers), max=max(numbers)) if len(numbers) == len(values) else texts


def stated(limit: Limit) -> dict[str, Any]:
    return {name: value for name, value in asdict(limit).items() if value is not None}


def spelled(value: FeatureValue) -> Scalar | None:
    """A value as a rule writes it, or None when no rule can."""
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**53 else _short(value)
    if not isinstance(value, tuple):
        return value
    if len(value) == 1:
        return value[0]
    numbers = numbers_in(value)
    if not numbers:
        return None
    texts = [np.format_float_positional(number, trim="-") for number in map(float, numbers)]
    return ("x" if min(numbers) > 0 else ",").join(texts)


def _offers(op_type: str, feature: str, bad: list[FeatureValue], good: list[FeatureValue]) -> Iterator[_Offer]:
    """The tests worth trying on a feature. One value among many says less than a bound or a default, and costs more."""
    if None in bad or None in good:
        yield from (_Offer(Limit(present=present), 0.0) for present in (True, False))
    is_choice = all(value in (None, 0, 1) or isinstance(value, str) for value in (*bad, *good))
    is_size = cost_of(feature) >= SIZE and not is_choice
    if len(bad) <= _MOST_TRIED:
        yield from (_Offer(one, 0.0 if is_choice else 2.0 if is_size else 0.4) for one in _spell(bad))
    neutral = _spell(value for value in good if is_neutral(op_type, feature, value))
    if neutral and not any(isinstance(value, tuple) for value in good):
        yield _Offer(Limit(excluded=neutral[0]), 0.1)
    if not is_size:
        yield from _lists(bad, good, is_choice)
    if is_size and 1 in good and 1 not in bad:  # along an axis of size 1, many a mistake changes nothing
        yield _Offer(Limit(min=2), -1.5)
    if not is_choice:
        yield from _bounds(op_type, feature, bad, good, is_size)


def _lists(bad: list[FeatureValue], good: list[FeatureValue], is_choice: bool) -> Iterator[_Offer]:
    yield from (_Offer(Limit(excluded=one), 0.3 if is_choice else 0.7) for one in _spell(good)[:_MOST_TRIED])
    only_bad, only_good = _spell(set(bad) - set(good)), _spell(set(good) - set(bad))
    each = 0.2 if is_choice else 0.7
    pairs = combinations(_spell(bad)[:_MOST_LISTED], 2) if is_choice else ()
    for listed in (only_bad, _spell(bad), *map(list, pairs)):
        if 1 < len(listed) <= _MOST_LISTED:
            yield _Offer(listed, each * len(listed))
    if 1 < len(only_good) <= _MOST_LISTED:
        yield _Offer(Limit(excluded=only_good), 0.3 + each * len(only_good))


def _bounds(
    op_type: str, feature: str, bad: list[FeatureValue], good: list[FeatureValue], is_size: bool
) -> Iterator[_Offer]:
    """Upper and lower bounds. Each stands at the last failing value, so that the gap beyond it is not claimed."""
    lists = [numbers for value in bad if (numbers := numbers_in(value))]
    lows, highs = sorted({min(numbers) for numbers in lists}), sorted({max(numbers) for numbers in lists})
    has_lists = any(isinstance(value, tuple) and len(value) > 1 for value in (*bad, *good))
    yield from (_Offer(Limit(min=outward(low, -1)), 0.25) for low in _spread(lows))
    yield from (_Offer(Limit(max=outward(high, 1)), 0.3) for high in _spread(highs))
    if has_lists:  # "some element is beyond"
        spans = {(min(numbers), max(numbers)) for value in good if (numbers := numbers_in(value))}
        for low, high in sorted(spans)[:_MOST_TRIED]:
            surcharge = 0.1 if is_neutral(op_type, feature, (low, high)) else 0.35
            yield _Offer(Limit(max=outward(high, 1)), surcharge, is_negated=True)
            yield _Offer(Limit(min=outward(low, -1)), surcharge + 0.1, is_negated=True)
            yield _Offer(Limit(min=outward(low, -1), max=outward(high, 1)), surcharge + 0.15, is_negated=True)
    if all(isinstance(number, int) for numbers in lists for number in numbers) and len(lists) > 1:
        for factor in (2, 4, 8, 16) if is_size else (2,):
            yield from (_Offer(Limit(multiple_of=factor), 0.9, is_negated) for is_negated in (False, True))


def _spread(bounds: list[float]) -> list[float]:
    """Both ends, and a few of those between."""
    return [*bounds[: -1 : 1 + len(bounds) // _MOST_TRIED], *bounds[-1:]]


def _spell(values: Iterable[FeatureValue]) -> list[Scalar]:
    return sorted({one for value in values if (one := spelled(value)) is not None}, key=str)


def numbers_in(value: FeatureValue) -> list[float]:
    items = value if isinstance(value, tuple) else (value,)
    numbers = [item for item in items if isinstance(item, int | float) and math.isfinite(item)]
    return numbers if len(numbers) == len(items) else []


def _short(number: float) -> float:
    """The shortest number that is the same in float32, in which a model holds 0.2 as 0.20000000298."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(number))) if np.float32(number) == number else number


def outward(number: float, direction: int) -> float:
    """A readable bound that still takes in `number`."""
    if float(number).is_integer():
        return int(number)
    short = _short(number)
    return short if (short - number) * direction >= 0 else float(f"{number + direction * abs(number) * 1e-4:.5g}")
