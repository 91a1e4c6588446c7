"""Writes a lesson down as rules."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from npufit.learning.examples import step_name
from npufit.learning.lessons import Lesson
from npufit.learning.literals import Literal, stated
from npufit.rules.schema import Conditions, Evidence, Kind, Limit, Rule, Step

_OUTCOMES = {"wrong-result": "gives a wrong result", "crash": "makes the toolchain fail", "fallback": "runs on the CPU"}


def rules_of(lesson: Lesson, prefix: str, kind: Kind | None, *, detail: str = "", **fields: Any) -> list[Rule]:
    """A measured rule as far as the evidence reaches, then an inferred one if the lesson reaches further.

    `detail` ends the message. `fields` are further keys of the rule, such as `source`.
    """

    def rule(evidence: Evidence, bounds: Sequence[Literal], remark: str = "", **more: Any) -> Rule:
        if kind:
            subject = "This {op}" if len(lesson.links) == 1 else " > ".join(link.op for link in lesson.links)
            more["message"] = f"{subject} {_OUTCOMES[kind]}{remark}. {detail}".strip()
        if kind == "fallback":
            more["placement"] = "cpu"
        return named(Rule(id="", kind=kind, evidence=evidence, **_conditions(lesson, bounds), **more, **fields), prefix)

    if not lesson.is_certain:
        return [rule("inferred", [], " at times")]
    bounds = lesson.evidence_bounds()
    if _conditions(lesson, bounds) == _conditions(lesson, []):
        return [rule("measured", [])]
    guess = rule("inferred", [], " at other sizes or settings, and perhaps at these")
    return [rule("measured", bounds, overrides=[guess.id]), guess]


def named(rule: Rule, prefix: str) -> Rule:
    """The rule with an id that follows from what it matches, so that learning it again gives the same id."""
    ops = [step.ops[0] for step in rule.pattern[:3]] or rule.ops[:1]
    substance = msgspec.json.encode([rule.ops, rule.pattern, rule.when, rule.unless, rule.overrides], order="sorted")
    words = [prefix, *ops, rule.kind or rule.placement or "cleared", hashlib.sha256(substance).hexdigest()[:6]]
    return replace(rule, id=re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower()))


def _conditions(lesson: Lesson, bounds: Sequence[Literal]) -> dict[str, Any]:
    """The keys of a rule that say what it matches. A bound takes the place of a looser test of its feature."""
    when: list[Conditions] = [{} for _ in lesson.links]
    unless: list[Conditions] = []
    for condition in lesson.conditions:
        (step, feature), test = condition.key, condition.test
        if condition.is_negated:
            unless.append({feature: test})
        elif isinstance(earlier := when[step].get(feature), Limit) and isinstance(test, Limit):
            when[step][feature] = replace(earlier, **stated(test))
        else:
            when[step][feature] = test
    for bound in bounds:
        step, feature = bound.key
        when[step][feature] = bound.test
    if len(lesson.links) == 1:
        return {"ops": [lesson.links[0].op], "when": when[0], "unless": unless}
    pattern = [
        Step(name=step_name(op, step), ops=[op], inputs=list(inputs), when=when[step], shared=shared)
        for step, (op, inputs, shared) in enumerate(lesson.links)
    ]
    return {"pattern": pattern, "unless": unless}
