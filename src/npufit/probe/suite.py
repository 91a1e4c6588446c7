"""Chooses the cases: a broad first round, then near neighbours of whatever failed."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npufit.errors import InputError
from npufit.graph import UnknownError
from npufit.graph.runtime import RunError
from npufit.numerics.reference import run as run_reference
from npufit.probe.case import Case
from npufit.probe.draft import Draft, ImpossibleError
from npufit.probe.families import FAMILIES, Family, Sizes, with_shape
from npufit.probe.qdq import quantized
from npufit.targets.schema import Scheme

Choices = Mapping[str, Any]
_KEPT_PLAIN = 0.45  # the chance that a draw leaves an option alone, so that few causes are mixed in one case
_TRIES_A_DRAW = 8
_FIRST_QUANTIZED_OPSET = 10
_POINTS_A_GAP = 5


@dataclass(frozen=True)
class Selection:
    ops: Sequence[str] = ()  # empty for all
    forms: Sequence[str] = ()  # "float", "int8" and "uint8"; empty for all
    is_quick: bool = False
    seed: int = 0


class Suite:
    """It hands out no case twice."""

    def __init__(self, selection: Selection, scheme: Scheme, newest_opset: int | None = None) -> None:
        self._selection, self._scheme, self._newest_opset = selection, scheme, newest_opset
        own = scheme.activations
        # Listed as often as they are to be drawn: the other code type is a sideline.
        forms = ("float", *[own] * 5, "int8" if own == "uint8" else "uint8")
        self._forms = [form for form in forms if not selection.forms or form in selection.forms]
        self.families = _chosen(selection.ops)
        self._tried: set[str] = set()
        self._draws: Counter[str] = Counter()

    def first_round(self, family: Family) -> list[Case]:
        options, plain = self._options(family), self._plain(family)
        forms = list(dict.fromkeys(options["form"]))
        is_short = family.is_brief or self._selection.is_quick
        wanted = [plain | {"form": form} for form in (forms[:2] if is_short else forms)]
        if self._selection.is_quick and len(family.ops) > 1:
            wanted = wanted[:1]
        for name, values in () if family.is_brief else options.items():
            if not (
                self._selection.is_quick and name in ("form", "opset", "rank", "batch", "channels", "height", "width")
            ):
                wanted += [plain | {name: value} for value in (values[-1:] if isinstance(values, Sizes) else values)]
        cases = list(self._built(family, wanted))
        return cases + self.drawn(family, family.draws // 8 if self._selection.is_quick else family.draws)

    def drawn(self, family: Family, count: int) -> list[Case]:
        self._draws[family.name] += 1
        generator = random.Random(f"{self._selection.seed} {family.name} {self._draws[family.name]}")
        options = self._options(family)

        def draw(values: Sequence[Any]) -> Any:
            if generator.random() < _KEPT_PLAIN and not isinstance(values, Sizes):
                return values[0]
            return generator.choice(values[:-1] if isinstance(values, Sizes) else values[1:] or values)

        wanted = ({name: draw(values) for name, values in options.items()} for _ in range(count * _TRIES_A_DRAW))
        return [case for _, case in zip(range(count), self._built(family, wanted))]

    def around(self, failing: Sequence[Case], healthy: Sequence[Case], count: int) -> list[Case]:
        """Cases of one family that differ from a failing one in a single option, to show which options matter."""
        family = FAMILIES[failing[0].family]
        generator = random.Random(f"{self._selection.seed} {family.name} {len(failing)} {len(healthy)}")
        changes = []
        for name, values in self._options(family).items():
            seen = {repr(case.choices[name]) for case in failing}
            # A value that no failing case has yet is either harmless or the cure, and only a run can tell which.
            ranked = [
                (repr(value) in seen, index + generator.random(), case.choices, name, value)
                for value in (values[:-1] if isinstance(values, Sizes) and len(seen) > 2 else values)
                for index, case in enumerate(generator.sample(failing, min(len(failing), 4)))
            ]
            changes += ranked
        changes.sort(key=lambda change: change[0] + change[1])
        wanted = [*_between(family, failing, healthy), *({**old, name: value} for *_, old, name, value in changes)]
        return [case for _, case in zip(range(count), self._built(family, wanted))]

    def _options(self, family: Family) -> dict[str, Sequence[Any]]:
        options = dict(family.options)
        can_quantize = options.pop("quantizable", (True,))[0]
        return options | {"form": [form for form in self._forms if can_quantize or form == "float"] or [""]}

    def _plain(self, family: Family) -> dict[str, Any]:
        return {name: values[0] for name, values in self._options(family).items()}

    def _built(self, family: Family, wanted: Iterable[Choices]) -> Iterator[Case]:
        plain = {name: values[0] for name, values in family.options.items()} | {"form": "float"}
        for choices in wanted:
            changed = [f"{key}={_shown(value)}" for key, value in choices.items() if value != plain[key]]
            name = f"{family.name}: {', '.join(changed) or 'plain'}"
            if name not in self._tried and choices["form"] and choices["opset"] <= (self._newest_opset or 99):
                self._tried.add(name)
                if case := build_case(name, family, choices, per_channel=self._scheme.per_channel):
                    yield case


def controls(scheme: Scheme) -> list[Case]:
    """Plain cases, of which any working toolchain runs at least one."""
    wanted = (("Relu", "float"), ("Conv", scheme.activations), ("Conv", "float"), ("Add", "float"))
    suites = [(op, Suite(Selection([op], [form]), scheme)) for op, form in wanted]
    return [next(suite._built(FAMILIES[op], [suite._plain(FAMILIES[op])])) for op, suite in suites]


def build_case(name: str, family: Family, choices: Choices, *, per_channel: bool) -> Case | None:
    """None when the options do not go together, or when the reference has no finite answer."""
    options = with_shape(choices)
    form, draft = options.pop("form"), Draft(name, options.pop("opset"))
    try:
        made = family.build(draft, family.ops[0], **options)
        graph, feeds = draft.finished([made] if isinstance(made, str) else made), draft.feeds
        values = run_reference(graph, feeds, list(graph.producers))
    except (ImpossibleError, RunError, UnknownError, InputError):
        return None
    if any(array.shape != graph.type(key).shape or not np.isfinite(array).all() for key, array in values.items()):
        return None
    if form != "float":
        if graph.opset < _FIRST_QUANTIZED_OPSET or any(array.dtype == np.float16 for array in values.values()):
            return None
        graph, feeds = quantized(graph, feeds | values, form, per_channel=per_channel)
    case = Case(name, graph, feeds, draft.has_rare_data, family.name, choices)
    return case if case.is_quantized == (form != "float") else None


def _chosen(ops: Sequence[str]) -> list[Family]:
    known = {op.lower(): op for family in FAMILIES.values() for op in family.ops}
    if unknown := [op for op in ops if op.lower() not in known]:
        raise InputError(f"The suite has no {unknown[0]!r}. It has {', '.join(sorted(known.values()))}.")
    wanted = {known[op.lower()] for op in ops}
    chosen = [family for family in FAMILIES.values() if not ops or wanted.issuperset(family.ops)]
    return sorted(chosen, key=lambda family: (len(family.ops) > 1, family.ops))


def _between(family: Family, failing: Sequence[Case], healthy: Sequence[Case]) -> Iterator[Choices]:
    """Sizes in the gap between the largest that works and the smallest that fails, the usual limits first."""
    for name in (name for name, values in family.options.items() if isinstance(values, Sizes)):
        for case in sorted(failing, key=lambda case: case.choices[name]):
            twins = [
                one.choices[name] for one in healthy if {**one.choices, name: None} == {**case.choices, name: None}
            ]
            low, high = max((size for size in twins if size < case.choices[name]), default=None), case.choices[name]
            if low is not None and high > max(family.options[name][:-1]):
                round_sizes = [size + more for size in (2**power for power in range(16)) for more in (0, 1)]
                even_sizes = np.linspace(low, high, _POINTS_A_GAP + 2).astype(int).tolist()
                yield from ({**case.choices, name: size} for size in (*round_sizes, *even_sizes) if low < size < high)
                break


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return "(" + " ".join(f"{key} {_shown(item)}" for key, item in value.items()) + ")"
    if isinstance(value, tuple):
        return "(" + ",".join(map(_shown, value)) + ")"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
