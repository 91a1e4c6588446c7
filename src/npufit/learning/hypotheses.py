"""Learns hypotheses from examples, judges how far each can be trusted, and writes them down as rules."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import msgspec
from msgspec.structs import replace

from npufit.learning.conditions import Condition, spanning, spelled, stated
from npufit.learning.examples import SIZE, Example, Link, cost_of, step_name
from npufit.learning.reach import reach
from npufit.learning.search import cover
from npufit.rules.schema import Conditions, Evidence, Kind, Limit, PatternStep, Rule

FEW_EXAMPLES = 4
# Enough conditions fit any examples by chance. These are the most that conditions may cost and still be believed:
_PLAUSIBLE_COST = 4.5  # as they stand
_TESTABLE_COST = 8.5  # once they have predicted fresh cases
_ALWAYS_KEPT = ("quantized", "in0.static", "out0.static")
_FORMS = ("in0.rank", "in1.rank", "in0.constant", "in1.constant", "in0.dtype", "attr.mode")
_OPEN_ENDED = ("attr.coordinate_transformation_mode", "attr.equation")  # they have more values than any suite tries
_OUTCOMES = {"wrong-result": "gives a wrong result", "crash": "makes the toolchain fail", "fallback": "runs on the CPU"}


@dataclass(frozen=True)
class Hypothesis:
    links: tuple[Link, ...]
    deciding: tuple[Condition, ...]  # what tells the failing examples from the healthy
    traits: tuple[Condition, ...]  # what else is unusual about all the failing ones
    failing: tuple[Example, ...]  # those that it explains
    healthy: tuple[Example, ...]  # of the same operators
    is_certain: bool = True  # False when a healthy example looks the same, so that the data or chance decides
    is_tested: bool = False  # it has predicted fresh cases that were made to refute it
    is_local: bool = False  # the fault may depend on more than a rule can see, such as the rest of the model
    is_confirmed: bool = True  # False while the company in a build, or an accident, may explain what was seen
    unreached: tuple[Example, ...] = ()  # that were still to be measured

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return *self.deciding, *self.traits

    @property
    def borders(self) -> list[Condition]:
        """The deciding conditions but `quantized`. None for a fault of the operator as such, or of one form of it."""
        return [one for one in self.deciding if one.key[1] != "quantized"]

    @property
    def cost(self) -> float:
        return sum(border.cost for border in self.borders)

    @property
    def is_testable(self) -> bool:
        return self.is_certain and self.cost <= _TESTABLE_COST

    @property
    def blames_size(self) -> bool:
        return any(cost_of(border.key[1]) >= SIZE for border in self.borders)

    @property
    def is_guess(self) -> bool:
        """Whether it may well fit its examples by chance."""
        is_thin = self.blames_size and len(self.failing) < FEW_EXAMPLES
        return not self.is_tested and (self.cost > _PLAUSIBLE_COST or is_thin or self.is_local)

    def holds(self, example: Example) -> bool:
        return example.links == self.links and all(condition.holds(example) for condition in self.conditions)

    def evidence_bounds(self) -> list[Condition]:
        """Further conditions, within which it counts as measured."""
        bounds = [*self._short_of_unreached(), *(self._seen(_OPEN_ENDED) if self.healthy else [])]
        if self.is_guess or len(self.borders) > 1:
            # A form that only healthy examples have may be the real reason for their health.
            tested = {condition.key for condition in self.conditions}
            forms = (form for form in self._seen(_FORMS) if form.key not in tested)
            bounds += [form for form in forms if not all(map(form.holds, self.healthy))]
        if self.is_guess:
            ends = ((0, "in0.shape"), (len(self.links) - 1, "out0.shape"))
            bounds += filter(None, (spanning(key, self.failing) for key in ends))
        return bounds

    def omissions(self, bounds: Sequence[Condition]) -> list[Condition]:
        """That each attribute in the conditions which all failing examples leave out is left out."""
        keys = {one.key for one in (*self.deciding, *bounds)}.intersection(*(one.omitted for one in self.failing))
        return [
            Condition((step, feature.replace("attr.", "given.")), Limit(present=False))
            for step, feature in sorted(keys)
        ]

    def _short_of_unreached(self) -> list[Condition]:
        """A bound takes the place of its feature's condition, so there it must allow nothing but what was seen."""
        keys = {condition.key for condition in self.conditions}
        bounds = reach(self.failing, list(filter(self.holds, self.unreached)))
        return list(filter(None, (spanning(one.key, self.failing) if one.key in keys else one for one in bounds)))

    def _seen(self, features: Sequence[str]) -> list[Condition]:
        keys = product(range(len(self.links)), features)
        return [bound for key in keys if (bound := spanning(key, self.failing))]


def learn(failing: Sequence[Example], healthy: Sequence[Example], *, few: float = FEW_EXAMPLES) -> list[Hypothesis]:
    """Hypotheses that together explain every failing example.

    One with fewer than `few` examples keeps all that is unusual about them, since nothing shows which part matters.
    """
    by_links: dict[tuple[Link, ...], list[Example]] = defaultdict(list)
    for example in failing:
        by_links[example.links].append(example)
    hypotheses = []
    for links, bad in by_links.items():
        good = tuple(example for example in healthy if example.links == links)
        for found in cover(tuple(bad), good):
            covered = [example for index, example in enumerate(bad) if found.mask >> index & 1]
            traits = _shared_traits(covered, found.conditions, few) if few else []
            is_certain = not found.mask >> len(bad)
            hypotheses.append(Hypothesis(links, found.conditions, tuple(traits), tuple(covered), good, is_certain))
    return hypotheses


def _shared_traits(covered: list[Example], conditions: Sequence[Condition], few: float) -> list[Condition]:
    shared = set.intersection(*(example.traits for example in covered)) - {one.key for one in conditions}
    traits = []
    for key in sorted(key for key in shared if len(covered) < few or key[1] in _ALWAYS_KEPT):
        values = {example.values[key] for example in covered}
        if key[1] == "attr.group":  # which grows with the channels
            traits.append(Condition(key, Limit(min=2)))
        elif len(values) == 1 and (test := spelled(values.pop())) is not None:
            traits.append(Condition(key, test))
    return [trait for trait in traits if all(map(trait.holds, covered))]


def rules_of(hypothesis: Hypothesis, prefix: str, kind: Kind | None, *, detail: str = "", **fields: Any) -> list[Rule]:
    """A measured rule as far as the evidence reaches, then an inferred one if the hypothesis reaches further.

    `detail` ends the message. `fields` are further keys of the rule, such as `source`.
    """

    def rule(evidence: Evidence, bounds: Sequence[Condition], remark: str = "", **more: Any) -> Rule:
        if kind:
            subject = "This {op}" if len(hypothesis.links) == 1 else " > ".join(link.op for link in hypothesis.links)
            more["message"] = f"{subject} {_OUTCOMES[kind]}{remark}. {detail}".strip()
        if kind == "fallback":
            more["placement"] = "cpu"
        return named(
            Rule(id="", kind=kind, evidence=evidence, **_conditions(hypothesis, bounds), **more, **fields), prefix
        )

    if not hypothesis.is_certain:
        return [rule("inferred", [], " at times")]
    if not hypothesis.is_confirmed:
        return [rule("inferred", [], ", which was not confirmed")]
    bounds = hypothesis.evidence_bounds()
    if kind == "crash":  # an importer can fail for want of an attribute, and take the same value when it is stated
        bounds += hypothesis.omissions(bounds)
    if _conditions(hypothesis, bounds) == _conditions(hypothesis, []):
        return [rule("measured", [])]
    guess = rule("inferred", [], " at other sizes or settings, and perhaps at these")
    return [rule("measured", bounds, overrides=[guess.id]), guess]


def named(rule: Rule, prefix: str) -> Rule:
    """The rule with an id that follows from what it matches, so that learning it again gives the same id."""
    ops = [step.ops[0] for step in rule.pattern[:3]] or rule.ops[:1]
    substance = msgspec.json.encode([rule.ops, rule.pattern, rule.when, rule.unless, rule.overrides], order="sorted")
    words = [prefix, *ops, rule.kind or rule.placement or "cleared", hashlib.sha256(substance).hexdigest()[:6]]
    return replace(rule, id=re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower()))


def _conditions(hypothesis: Hypothesis, bounds: Sequence[Condition]) -> dict[str, Any]:
    """The keys of a rule that say what it matches. A bound takes the place of a looser test of its feature."""
    when: list[Conditions] = [{} for _ in hypothesis.links]
    unless: list[Conditions] = []
    for condition in hypothesis.conditions:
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
    if len(hypothesis.links) == 1:
        return {"ops": [hypothesis.links[0].op], "when": when[0], "unless": unless}
    pattern = [
        PatternStep(name=step_name(op, step), ops=[op], inputs=list(inputs), when=when[step], shared=shared)
        for step, (op, inputs, shared) in enumerate(hypothesis.links)
    ]
    return {"pattern": pattern, "unless": unless}
