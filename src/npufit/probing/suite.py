"""Chooses the cases: a broad first round, then near neighbours of whatever failed."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from npufit.errors import InputError
from npufit.graph import Graph, UnknownError
from npufit.graph.runtime import RunError
from npufit.numerics.reference import Feeds
from npufit.numerics.reference import run as run_reference
from npufit.probing.case import Case, CaseBuilder, ImpossibleError
from npufit.probing.exported import exported_forms
from npufit.probing.families import FAMILIES, CaseFamily, Sizes, usual, with_shape
from npufit.quantization.calibration import measured_ranges, with_natural_ranges
from npufit.quantization.mixing import mixed_plan
from npufit.quantization.parameters import plan_parameters
from npufit.quantization.scheme import OPSET_WITH_QUANTIZE, QuantScheme
from npufit.quantization.writer import write_qdq
from npufit.rules.schema import Scheme

Choices = Mapping[str, Any]
CaseQuantizer = Callable[[Graph, Feeds, QuantScheme], tuple[Graph, Feeds]]
_KEPT_PLAIN = 0.45  # the chance that a draw leaves an option alone, so that few causes are mixed in one case
_TRIES_A_DRAW = 8
_POINTS_A_GAP = 5
_CASES_A_CHANGE = 4  # failing cases in which one value is tried
_WIDE_FORMS = ("int16", "mixed")
_FEWER_IN_A_QUICK_RUN = 8
_LEFT_PLAIN_IN_A_QUICK_RUN = ("form", "opset", "rank", "batch", "channels", "height", "width")


@dataclass(frozen=True)
class CaseSelection:
    ops: Sequence[str] = ()  # empty for all
    forms: Sequence[str] = ()  # "float", "int8", "uint8", "int16" and "mixed"; empty for the first three
    is_quick: bool = False
    seed: int = 0


class Suite:
    """Builds the cases of the chosen families, and hands none out twice."""

    def __init__(self, selection: CaseSelection, scheme: Scheme, newest_opset: int | None = None) -> None:
        self._selection, self._scheme, self._newest_opset = selection, scheme, newest_opset
        own = scheme.activations
        # Listed as often as they are to be drawn: the other integer type is a sideline.
        forms = ("float", *[own] * 5, "int8" if own == "uint8" else "uint8")
        self._forms = [form for form in forms if not selection.forms or form in selection.forms]
        self._forms += [form for form in _WIDE_FORMS if form in selection.forms]
        self.families = _chosen(selection.ops)
        self._handed_out: set[str] = set()
        self._draws: Counter[str] = Counter()

    def first_round(self, family: CaseFamily) -> list[Case]:
        """The plain case in each form, then each value of each option alone, then random combinations."""
        options, plain, is_quick = self.options(family), self.plain(family), self._selection.is_quick
        forms = list(dict.fromkeys(options["form"]))
        if is_quick and len(family.ops) > 1:
            forms = forms[:1]
        elif is_quick or family.is_brief:
            forms = forms[:2]
        wanted = [plain | {"form": form} for form in forms]
        for name, values in () if family.is_brief else options.items():
            if not (is_quick and name in _LEFT_PLAIN_IN_A_QUICK_RUN):
                wanted += [plain | {name: value} for value in (values[-1:] if isinstance(values, Sizes) else values)]
        cases = list(self._new_cases(family, wanted))
        return cases + self.drawn(family, family.draws // _FEWER_IN_A_QUICK_RUN if is_quick else family.draws)

    def exported(self) -> list[Case]:
        """The usual combinations of the chosen families, in the first form. Ask for them after the first round."""
        chosen = {family.name: family for family in self.families if not self._selection.is_quick}
        wanted = ((chosen[name], changes) for name, changes in exported_forms() if name in chosen)
        return [case for family, changes in wanted for case in self._new_cases(family, [self.plain(family) | changes])]

    def drawn(self, family: CaseFamily, count: int) -> list[Case]:
        """Up to that many new cases, with random combinations of the options."""
        self._draws[family.name] += 1
        generator = self.generator(family.name, self._draws[family.name])
        options = self.options(family)

        def draw(values: Sequence[Any]) -> Any:
            if generator.random() < _KEPT_PLAIN and not isinstance(values, Sizes):
                return values[0]
            return generator.choice(usual(values) if isinstance(values, Sizes) else values[1:] or values)

        wanted = ({name: draw(values) for name, values in options.items()} for _ in range(count * _TRIES_A_DRAW))
        return list(islice(self._new_cases(family, wanted), count))

    def around(self, failing: Sequence[Case], healthy: Sequence[Case], count: int) -> list[Case]:
        """Cases of one family that differ from a failing one in a single option, to show which options matter."""
        family = FAMILIES[failing[0].family]
        generator = self.generator(family.name, len(failing), len(healthy))
        ranked: list[tuple[float, Choices]] = []
        for name, values in self.options(family).items():
            seen = {repr(case.choices[name]) for case in failing}
            for value in usual(values) if len(seen) > 2 else values:
                for turn, case in enumerate(generator.sample(failing, min(len(failing), _CASES_A_CHANGE))):
                    # A value that no failing case has yet is either harmless or the cure, so it goes first.
                    rank = (repr(value) in seen) + turn + generator.random()
                    ranked.append((rank, {**case.choices, name: value}))
        ranked.sort(key=lambda change: change[0])
        wanted = [*_between(family, failing, healthy), *(choices for _, choices in ranked)]
        return list(islice(self._new_cases(family, wanted), count))

    def generator(self, *occasion: object) -> random.Random:
        """A random generator that the occasion and the seed decide, so that an interrupted run can resume."""
        return random.Random(" ".join(map(str, (self._selection.seed, *occasion))))

    def options(self, family: CaseFamily) -> dict[str, Sequence[Any]]:
        forms = [form for form in self._forms if family.is_quantizable or form == "float"]
        return {**family.options, "form": forms or [""]}

    def plain(self, family: CaseFamily) -> dict[str, Any]:
        return {name: values[0] for name, values in self.options(family).items()}

    def build(self, family: CaseFamily, choices: Choices, quantize: CaseQuantizer | None = None) -> Case | None:
        """None when the choices do not go together, or when the reference has no finite answer."""
        name, options = _name(family, choices), with_shape(choices)
        form, opset = options.pop("form"), options.pop("opset")
        if not form or opset > (self._newest_opset or opset):
            return None
        builder = CaseBuilder(name, opset)
        try:
            made = family.build(builder, family.ops[0], **options)
            graph, feeds = builder.graph.copy(outputs=[made] if isinstance(made, str) else made), builder.feeds
            values = run_reference(graph, feeds, list(graph.producers))
        except (ImpossibleError, RunError, UnknownError, InputError):
            return None
        if any(array.shape != graph.type(key).shape or not np.isfinite(array).all() for key, array in values.items()):
            return None
        if form != "float":
            if opset < OPSET_WITH_QUANTIZE or any(array.dtype == np.float16 for array in values.values()):
                return None
            scheme = QuantScheme.of(self._scheme, 16 if form in _WIDE_FORMS else 8)
            scheme = scheme if form in _WIDE_FORMS else replace(scheme, activations=np.dtype(form))
            narrow = QuantScheme.of(self._scheme) if form == "mixed" else None
            graph, feeds = (quantize or partial(_quantized, narrow=narrow))(graph, feeds | values, scheme)
        case = Case(
            graph,
            feeds,
            name=name,
            has_rare_data=builder.has_rare_data,
            family=family.name,
            choices=choices,
            changes=_changes(family, choices),
        )
        return case if case.is_quantized == (form != "float") else None

    def hand_out(self, name: str) -> bool:
        """Notes that the case is handed out, and returns whether that is the first time."""
        is_new = name not in self._handed_out
        self._handed_out.add(name)
        return is_new

    def _new_cases(self, family: CaseFamily, wanted: Iterable[Choices]) -> Iterator[Case]:
        for choices in wanted:
            if self.hand_out(_name(family, choices)) and (case := self.build(family, choices)):
                yield case


def controls(scheme: Scheme) -> list[Case]:
    """Plain cases, of which any working toolchain runs at least one."""
    wanted = (("Relu", "float"), ("Conv", scheme.activations), ("Conv", "float"), ("Add", "float"))
    suite = Suite(CaseSelection(), scheme)
    cases = (suite.build(FAMILIES[op], suite.plain(FAMILIES[op]) | {"form": form}) for op, form in wanted)
    return [case for case in cases if case]


def _changes(family: CaseFamily, choices: Choices) -> tuple[tuple[str, str], ...]:
    plain = {name: values[0] for name, values in family.options.items()} | {"form": "float"}
    return tuple((key, spelled_choice(value)) for key, value in choices.items() if value != plain[key])


def _name(family: CaseFamily, choices: Choices) -> str:
    return f"{family.name}: {', '.join(map('='.join, _changes(family, choices))) or 'plain'}"


def _quantized(
    graph: Graph, values: Feeds, scheme: QuantScheme, narrow: QuantScheme | None = None
) -> tuple[Graph, Feeds]:
    """A float case as `quantize` writes it, and its inputs, rounded so that no Q meets a tie.

    No range is narrowed to what its readers need: a Relu would be left nothing to do, and its faults would not show.
    With `narrow`, the inputs and every second operator have that width, so that a conversion stands before each.
    """
    measured = measured_ranges((name, array) for name, array in values.items() if array.dtype == np.float32)
    ranges = with_natural_ranges(graph, measured)
    plan = plan_parameters(graph, ranges, scheme)
    if narrow:
        ops, coarse = list(graph.ops()), plan_parameters(graph, ranges, narrow)
        inputs = {name: one for name, one in coarse.activations.items() if name in graph.inputs}
        plan = mixed_plan(ops, coarse, plan, {op.node for op in ops[::2]}, inputs)
    feeds = {name: values[name] for name in graph.inputs}
    feeds |= {
        name: one.dequantize(one.quantize(feeds[name])) for name, one in plan.activations.items() if name in feeds
    }
    return write_qdq(graph, plan), feeds


def _chosen(ops: Sequence[str]) -> list[CaseFamily]:
    known = {op.lower(): op for family in FAMILIES.values() for op in family.ops}
    if unknown := [op for op in ops if op.lower() not in known]:
        raise InputError(f"The suite has no {unknown[0]!r}. It has {', '.join(sorted(known.values()))}.")
    wanted = {known[op.lower()] for op in ops}
    chosen = [family for family in FAMILIES.values() if not ops or wanted.issuperset(family.ops)]
    return sorted(chosen, key=lambda family: (len(family.ops) > 1, family.ops))


def _between(family: CaseFamily, failing: Sequence[Case], healthy: Sequence[Case]) -> Iterator[Choices]:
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


def spelled_choice(value: object) -> str:
    """The value of an option, as the name of a case has it."""
    if isinstance(value, dict):
        return "(" + " ".join(f"{key} {spelled_choice(item)}" for key, item in value.items()) + ")"
    if isinstance(value, tuple):
        return "(" + ",".join(map(spelled_choice, value)) + ")"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
