"""Evaluates a rule's conditions. The answer is True, False, or None when a feature cannot be known."""

import math
import re
from collections.abc import Callable
from typing import Any

from npufit.errors import InputError
from npufit.graph import UnknownError
from npufit.graph.features import AnyOf, FeatureValue
from npufit.rules.schema import Conditions, Limit, Scalar, Test

Predicate = Callable[[FeatureValue], bool]
Read = Callable[[Any], FeatureValue | AnyOf]
_NUMBER = r"-?\d+(?:\.\d+)?"
_NUMBER_LIST = re.compile(rf"{_NUMBER}(?:\s*[x,]\s*{_NUMBER})+")


class Clause:
    """Conditions that must all hold. `reader` finds the function behind a feature's name."""

    def __init__(self, conditions: Conditions, reader: Callable[[str], Read], rule_id: str) -> None:
        try:
            self._tests = [(reader(feature), predicate(test)) for feature, test in conditions.items()]
        except InputError as error:
            raise InputError(f"Rule {rule_id!r} has an {error}. docs/features.md lists the features.") from error

    def __call__(self, subject: Any) -> bool | None:
        answer: bool | None = True
        for read, holds in self._tests:
            try:
                value = read(subject)
            except UnknownError:
                answer = None
                continue
            if not (any(map(holds, value)) if isinstance(value, AnyOf) else holds(value)):
                return False
        return answer


def predicate(test: Test) -> Predicate:
    if not isinstance(test, Limit):
        return _one_of(test)
    is_excluded = _one_of(test.excluded) if test.excluded is not None else None
    is_numeric = (test.min, test.max, test.multiple_of) != (None, None, None)
    low, high = -math.inf if test.min is None else test.min, math.inf if test.max is None else test.max

    def within(number: object) -> bool:
        is_bounded = isinstance(number, int | float) and low <= number <= high
        return is_bounded and not (test.multiple_of and number % test.multiple_of)  # type: ignore[operator]

    def holds(value: FeatureValue) -> bool:
        if test.present is not None and test.present != (value is not None):
            return False
        if is_numeric and not (all(map(within, value)) if isinstance(value, tuple) else within(value)):
            return False
        return is_excluded is None or not is_excluded(value)

    return holds


def _one_of(wanted: Scalar | list[Scalar]) -> Predicate:
    """Text such as "3x3" or "0,2,1" equals a list of numbers; a lone number equals a list of just that number."""
    options: set[object] = set()
    for option in wanted if isinstance(wanted, list) else [wanted]:
        options.update((option, (option,)))
        if isinstance(option, str) and _NUMBER_LIST.fullmatch(option):
            options.add(tuple(map(float, re.findall(_NUMBER, option))))
    fractions = [option for option in options if isinstance(option, float)]
    if not fractions:
        return options.__contains__
    # Models hold float32, so 0.2 in a rule must equal 0.20000000298.
    return lambda value: (
        value in options or (isinstance(value, float) and any(math.isclose(value, f, rel_tol=1e-7) for f in fractions))
    )
