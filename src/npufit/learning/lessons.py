"""What a set of examples teaches, and how far that can be trusted."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from npufit.learning.examples import SIZE, Example, Link, cost_of
from npufit.learning.literals import Literal, spanning, spelled
from npufit.learning.search import cover
from npufit.rules.schema import Limit

FEW_EXAMPLES = 4
# Enough conditions fit any examples by chance. These are the most that conditions may cost and still be believed:
_PLAUSIBLE_COST = 4.5  # as they stand
_TESTABLE_COST = 8.5  # once they have foretold fresh cases
_ALWAYS_KEPT = ("quantized", "in0.static", "out0.static")
_FORMS = ("in0.rank", "in1.rank", "in0.constant", "in1.constant", "in0.dtype", "attr.mode")
_OPEN_ENDED = ("attr.coordinate_transformation_mode", "attr.equation")  # they have more values than any suite tries


@dataclass(frozen=True)
class Lesson:
    links: tuple[Link, ...]
    causes: tuple[Literal, ...]  # what tells the failing examples from the healthy
    traits: tuple[Literal, ...]  # what else is unusual about all the failing ones
    failing: tuple[Example, ...]  # those that it explains
    healthy: tuple[Example, ...]  # of the same operators
    is_certain: bool = True  # False when a healthy example looks the same, so that the data or chance decides
    is_tested: bool = False  # it has foretold fresh cases that were made to refute it
    is_local: bool = False  # the fault may depend on more than a rule can see, such as the rest of the model

    @property
    def conditions(self) -> tuple[Literal, ...]:
        return *self.causes, *self.traits

    @property
    def borders(self) -> list[Literal]:
        """Empty for a fault of the operator as such, or of its float or quantised form."""
        return [cause for cause in self.causes if cause.key[1] != "quantized"]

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

    def evidence_bounds(self) -> list[Literal]:
        """Further conditions, within which it counts as measured."""
        bounds = self._seen(_OPEN_ENDED) if self.healthy else []
        if self.is_guess or len(self.borders) > 1:
            # A form that only healthy examples have may be the real reason for their health.
            tested = {condition.key for condition in self.conditions}
            forms = (form for form in self._seen(_FORMS) if form.key not in tested)
            bounds += [form for form in forms if not all(map(form.holds, self.healthy))]
        if self.is_guess:
            ends = ((0, "in0.shape"), (len(self.links) - 1, "out0.shape"))
            bounds += filter(None, (spanning(key, self.failing) for key in ends))
        return bounds

    def _seen(self, features: Sequence[str]) -> list[Literal]:
        keys = product(range(len(self.links)), features)
        return [bound for key in keys if (bound := spanning(key, self.failing))]


def learn(failing: Sequence[Example], healthy: Sequence[Example], *, few: float = FEW_EXAMPLES) -> list[Lesson]:
    """Lessons that together explain every failing example.

    One with fewer than `few` examples keeps all that is unusual about them, since nothing shows which part matters.
    """
    by_links: dict[tuple[Link, ...], list[Example]] = defaultdict(list)
    for example in failing:
        by_links[example.links].append(example)
    lessons = []
    for links, bad in by_links.items():
        good = tuple(example for example in healthy if example.links == links)
        for found in cover(tuple(bad), good):
            covered = [example for index, example in enumerate(bad) if found.mask >> index & 1]
            traits = _shared_traits(covered, found.conditions, few) if few else []
            is_certain = not found.mask >> len(bad)
            lessons.append(Lesson(links, found.conditions, tuple(traits), tuple(covered), good, is_certain))
    return lessons


def _shared_traits(covered: list[Example], conditions: Sequence[Literal], few: float) -> list[Literal]:
    shared = set.intersection(*(example.traits for example in covered)) - {one.key for one in conditions}
    traits = []
    for key in sorted(key for key in shared if len(covered) < few or key[1] in _ALWAYS_KEPT):
        values = {example.values[key] for example in covered}
        if key[1] == "attr.group":  # which grows with the channels
            traits.append(Literal(key, Limit(min=2)))
        elif len(values) == 1 and (test := spelled(values.pop())) is not None:
            traits.append(Literal(key, test))
    return [trait for trait in traits if all(map(trait.holds, covered))]
