"""Evaluates a rule's conditions and finds its pattern around an operator."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from npufit.errors import InputError
from npufit.graph import Op, Tensor, UnknownError
from npufit.graph.features import AnyOf, FeatureValue, reader
from npufit.rules.schema import Conditions, Limit, Rule, Scalar, Test

Predicate = Callable[[FeatureValue], bool]
ReadFeature = Callable[[Any], FeatureValue | AnyOf]
_NUMBER = r"-?\d+(?:\.\d+)?"
_NUMBER_LIST = re.compile(rf"{_NUMBER}(?:\s*[x,]\s*{_NUMBER})+")
COMMUTATIVE = frozenset({"Add", "Mul", "Sum", "Max", "Min", "And", "Or", "Equal"})
Bindings = dict[str, Op | str]  # a step's operator, or a label's tensor


class Clause:
    """Conditions that must all hold. The answer is None when a feature cannot be known.

    `reader` finds the function behind a feature's name.
    """

    def __init__(self, conditions: Conditions, reader: Callable[[str], ReadFeature], rule_id: str) -> None:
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


class RulePattern:
    """Finds the occurrence that a given operator is part of, looking only at its neighbourhood."""

    def __init__(self, rule: Rule, *, is_lenient: bool = False) -> None:
        """With `is_lenient`, a step matches also when its conditions cannot be decided."""
        self._matching_answers = (True, None) if is_lenient else (True,)
        self._steps = {step.name: step for step in rule.pattern}
        self._clauses = {step.name: Clause(step.when, reader, rule.id) for step in rule.pattern}
        self._next = {label: step.name for step in rule.pattern for label in step.inputs if label in self._steps}
        self._last = rule.pattern[-1].name
        self._is_consecutive = rule.consecutive

    def around(self, op: Op) -> list[Op] | None:
        """The operators of an occurrence that includes `op`, in the order of the steps."""
        for name, step in self._steps.items():
            if op.type in step.ops:
                for last in self._ends(op, name):
                    for bindings in self._match(self._last, last, {}):
                        members = {key: found for key in self._steps if isinstance(found := bindings[key], Op)}
                        if members[name].node is op.node and self._is_sealed(members):
                            return list(members.values())
        return None

    def _ends(self, op: Op, name: str) -> list[Op]:
        reached = [op]
        while name != self._last:
            name = self._next[name]
            reached = [after for one in reached for after in one.consumers if after.type in self._steps[name].ops]
        return reached

    def _match(self, name: str, op: Op, bindings: Bindings) -> Iterator[Bindings]:
        step, bound = self._steps[name], bindings.get(name)
        if bound is not None:
            if isinstance(bound, Op) and bound.node is op.node:
                yield bindings
        elif op.type in step.ops and op not in bindings.values() and self._clauses[name](op) in self._matching_answers:
            is_swappable = op.type in COMMUTATIVE and len(op.inputs) == 2
            for operands in (op.inputs, op.inputs[::-1]) if is_swappable else (op.inputs,):
                if len(operands) >= len(step.inputs):
                    yield from self._match_operands(list(zip(step.inputs, operands)), bindings | {name: op})

    def _match_operands(self, pairs: list[tuple[str, Tensor]], bindings: Bindings) -> Iterator[Bindings]:
        if not pairs:
            yield bindings
            return
        (label, tensor), rest = pairs[0], pairs[1:]
        if label in self._steps:
            for extended in self._match(label, producer, bindings) if (producer := tensor.producer) else ():
                yield from self._match_operands(rest, extended)
        elif label == "_" or bindings.get(label, tensor.root) == tensor.root:
            yield from self._match_operands(rest, bindings | {label: tensor.root})

    def _is_sealed(self, members: dict[str, Op]) -> bool:
        """Whether no inner result leaks out, and the nodes stand together where the vendor needs that."""
        nodes = {op.node for op in members.values()}
        for name, op in members.items():
            is_private = name != self._last and not self._steps[name].shared
            if is_private and (op.output.is_graph_output or not nodes.issuperset(after.node for after in op.consumers)):
                return False
        if not self._is_consecutive:
            return True
        graph = members[self._last].graph
        ordered = sorted(nodes, key=graph.positions.__getitem__)
        return all(graph.next_operator(before) is after for before, after in pairwise(ordered))
