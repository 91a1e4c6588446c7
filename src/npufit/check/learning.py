"""From failing and healthy examples to short rules that hold for the first and for none of the second.

    lessons = learn([Example(op)], [Example(other) for other in healthy])
    rules = [lesson.rule("learned", "wrong-result", source="our board") for lesson in lessons]

Conditions on settings are preferred to conditions on sizes, so that a rule holds at sizes that were never run. A rule
that rests on few examples also keeps all that is unusual about them, since nothing shows which part matters.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from typing import Any, NamedTuple

import msgspec

from npufit.check.examples import Example, Link, step_name
from npufit.check.literals import Literal, literals, spelled
from npufit.targets.schema import Conditions, Kind, Limit, Rule, Step

__all__ = ["Example", "Lesson", "learn", "named"]

FEW_EXAMPLES = 4
_BEAM = 10
_MOST_CONDITIONS = 6
_DISCOUNT = 0.9  # of a rule's worth, for each unit that its conditions cost
_OUTCOMES = {
    "wrong-result": "gives a wrong result",
    "crash": "makes the toolchain fail",
    "fallback": "runs on the CPU",
    "accuracy": "loses accuracy",
    "slow": "is slow",
}


@dataclass(frozen=True)
class Lesson:
    links: tuple[Link, ...]
    conditions: tuple[Literal, ...]
    covered: tuple[int, ...]  # the failing examples that it explains, by position
    is_certain: bool = True  # False when a healthy example looks the same, so that the data or chance decides

    def holds(self, example: Example) -> bool:
        return example.links == self.links and all(condition.holds(example) for condition in self.conditions)

    def message(self, kind: Kind) -> str:
        subject = "This {op}" if len(self.links) == 1 else " > ".join(link.op for link in self.links)
        return f"{subject} {_OUTCOMES[kind]}{'' if self.is_certain else ' at times'}."

    def rule(self, prefix: str, kind: Kind | None, *, source: str, **fields: Any) -> Rule:
        """`fields` are further keys of the rule, such as `message`, `seen_on` and `rewrites`."""
        when: list[Conditions] = [{} for _ in self.links]
        unless: list[Conditions] = []
        for condition in self.conditions:
            step, feature = condition.key
            if condition.is_negated:
                unless.append({feature: condition.test})
            else:
                when[step][feature] = _both(when[step].get(feature), condition.test)
        stated: dict[str, Any] = {"evidence": "measured" if self.is_certain else "inferred", "unless": unless}
        if len(self.links) == 1:
            stated |= {"ops": [self.links[0].op], "when": when[0]}
        else:
            stated["pattern"] = [
                Step(name=step_name(op, step), ops=[op], inputs=list(inputs), when=when[step], shared=shared)
                for step, (op, inputs, shared) in enumerate(self.links)
            ]
        if kind:
            stated["message"] = self.message(kind)
        if kind == "fallback":
            stated["placement"] = "cpu"
        return named(Rule(id="", kind=kind, source=source, **(stated | fields)), prefix)


def named(rule: Rule, prefix: str) -> Rule:
    """The rule with an id that follows from what it matches, so that learning it again gives the same id."""
    ops = [step.ops[0] for step in rule.pattern[:3]] or rule.ops[:1]
    substance = msgspec.json.encode([rule.ops, rule.pattern, rule.when, rule.unless, rule.overrides], order="sorted")
    words = [prefix, *ops, rule.kind or rule.placement or "cleared", hashlib.sha256(substance).hexdigest()[:6]]
    return msgspec.structs.replace(rule, id=re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower()))


def learn(failing: Sequence[Example], healthy: Sequence[Example], *, few: int = FEW_EXAMPLES) -> list[Lesson]:
    """Lessons that together explain every failing example. One with fewer than `few` examples is kept narrow."""
    positions: dict[tuple[Link, ...], list[int]] = defaultdict(list)
    for position, example in enumerate(failing):
        positions[example.links].append(position)
    lessons = []
    for links, chosen in positions.items():
        bad = [failing[position] for position in chosen]
        good = [example for example in healthy if example.links == links]
        for found in _cover(bad, good):
            covered = [index for index in range(len(bad)) if found.mask >> index & 1]
            conditions = _narrowed(found.conditions, [bad[index] for index in covered], few)
            is_certain = not found.mask >> len(bad)
            lessons.append(Lesson(links, conditions, tuple(chosen[index] for index in covered), is_certain))
    return lessons


class _Candidate(NamedTuple):
    mask: int
    cost: float = 0.0
    conditions: tuple[Literal, ...] = ()

    def plus(self, literal: Literal) -> "_Candidate":
        return _Candidate(self.mask & literal.mask, self.cost + literal.cost, (*self.conditions, literal))


def _cover(bad: list[Example], good: list[Example]) -> list[_Candidate]:
    failing, everything = (1 << len(bad)) - 1, (1 << len(bad) + len(good)) - 1
    offered = literals([*bad, *good], failing) if good else []
    found, left = [], failing
    while left:
        best = _search(offered, everything, failing, left) or _around_one(offered, everything, failing, left)
        found.append(best)
        left &= ~best.mask
    for one in sorted(found, key=lambda one: (one.mask.bit_count(), -one.cost)):
        others = 0
        for other in found:
            others |= 0 if other is one else other.mask
        if not one.mask & failing & ~others:
            found.remove(one)
    return found


def _search(offered: list[Literal], everything: int, failing: int, left: int) -> _Candidate | None:
    """The best conjunction that holds for some of those `left` to explain, and for no healthy example."""

    healthy, explained = everything & ~failing, failing & ~left

    def worth(mask: int, cost: float) -> float:
        return float(((mask & left).bit_count() + 0.3 * (mask & explained).bit_count()) * _DISCOUNT**cost)

    best = _Candidate(everything)
    if not healthy:
        return best
    beam, best_worth = [best], 0.0
    useful = [literal for literal in offered if literal.mask & left]
    for depth in range(_MOST_CONDITIONS):
        # By mask: how promising it is, its worth, and what it is made of.
        grown: dict[int, tuple[float, float, _Candidate, Literal]] = {}
        for parent in beam:
            remaining, admitted = parent.mask & left, parent.mask & healthy
            for literal in useful:
                if not literal.mask & remaining or literal.mask & admitted == admitted:
                    continue
                mask = parent.mask & literal.mask
                value = worth(mask, parent.cost + literal.cost)
                # More conditions only lower the worth.
                if value <= best_worth or (mask in grown and value <= grown[mask][1]) or not _fits(literal, parent):
                    continue
                if mask & healthy:
                    purity = (mask & failing).bit_count() / mask.bit_count()
                    # The fewer conditions remain, the more it counts to be nearly rid of the healthy.
                    grown[mask] = (value * purity ** (0.7 * 2**depth), value, parent, literal)
                else:
                    best, best_worth = parent.plus(literal), value
        hopeful = (entry for entry in grown.values() if entry[1] > best_worth)
        beam = [parent.plus(literal) for *_, parent, literal in nlargest(_BEAM, hopeful, key=lambda entry: entry[0])]
    return best if best_worth else None


def _around_one(offered: list[Literal], everything: int, failing: int, left: int) -> _Candidate:
    """Shuts out as many healthy examples as can be told from the first that is left to explain."""
    found, first = _Candidate(everything), left & -left
    while True:
        admitted = found.mask & ~failing
        useful = [one for one in offered if one.mask & first and admitted & ~one.mask and _fits(one, found)]
        if not useful:
            return found
        found = found.plus(max(useful, key=lambda one: (admitted & ~one.mask).bit_count() / one.cost))


def _fits(literal: Literal, parent: _Candidate) -> bool:
    """A rule has one test for each feature, which may hold several limits."""
    return literal.is_negated or all(
        isinstance(literal.test, Limit)
        and isinstance(other.test, Limit)
        and not _stated(literal.test).keys() & _stated(other.test).keys()
        for other in parent.conditions
        if other.key == literal.key and not other.is_negated
    )


def _stated(limit: Limit) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(limit).items() if value is not None}


def _both(first: Any, second: Any) -> Any:
    return second if first is None else msgspec.structs.replace(first, **_stated(second))


def _narrowed(conditions: tuple[Literal, ...], covered: list[Example], few: int) -> tuple[Literal, ...]:
    """Add the traits that all examples share. Many examples leave only float or quantised in doubt."""
    tested = {condition.key for condition in conditions}
    shared = set.intersection(*(example.traits for example in covered)) - tested
    added = []
    for key in sorted(shared if len(covered) < few else {key for key in shared if key[1] == "quantized" and few}):
        values = {example.values[key] for example in covered}
        if key[1] == "attr.group":  # which grows with the channels
            added.append(Literal(key, Limit(min=2)))
        elif len(values) == 1 and (test := spelled(values.pop())) is not None:
            added.append(Literal(key, test))
    return (*conditions, *(literal for literal in added if all(map(literal.holds, covered))))
