"""Finds how far along the order of widening the model must go, by running it."""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from msgspec import Struct

from npufit.estimation import Costs
from npufit.graph import Graph, Node
from npufit.graph.op_types import WEIGHTED
from npufit.graph.work import operations
from npufit.numerics.loss import Loss, kept_db, measure_loss
from npufit.quantization.parameters import QuantPlan
from npufit.quantizer.methods import Calibration, Outcome
from npufit.quantizer.widening.forms import ConvertingForm, ListedForm, incurable
from npufit.quantizer.widening.order import WideningStep, widening_order
from npufit.rules.schema import Scalar
from npufit.rules.target import Target

_MARGIN_DB = 0.75  # for samples that differ from those which choose, and for a device's own rounding
_SAME_DB = 0.25  # two results this close are equally good
_WORTH_WIDENING_DB = 1.0  # where the aim is out of reach


class Widened(Struct, kw_only=True):
    form: Literal["conversions", "list"]  # with a list, the model is in float and its loss is simulated
    nodes: list[str]
    mac_share: float  # of the multiply-accumulates, those of these nodes
    added_ms: float  # estimated
    narrow_snr_db: float | None  # what 8 bits alone keep, on the same samples as the result
    compile_options: dict[str, Scalar]  # that the toolchain must be given
    used_held_out: bool  # the widths that the choosing samples gave fell short on those set aside, so more were added


class _Quality(NamedTuple):
    """Higher is better."""

    minus_ruined: int
    db: float

    @classmethod
    def of(cls, losses: Sequence[Loss]) -> "_Quality":
        return cls(-sum(loss.usability.grade == "ruined" for loss in losses), kept_db(losses))

    def plus(self, db: float) -> "_Quality":
        return self._replace(db=self.db + db)


def widen(
    original: Graph, calibration: Calibration, narrow: Outcome, target: Target, min_snr: float
) -> tuple[Outcome, Widened] | None:
    """None where `narrow`, which has 8 bits throughout, will do, or where widening is not possible or of no use."""
    mixing, samples, aim = target.mixed_widths, calibration.samples, _Quality(0, min_snr)
    if mixing is None or any(op.type in mixing.refused_with for op in calibration.graph.ops()):
        return None

    def on_held_out(outcome: Outcome) -> _Quality:
        is_known = samples.report is samples.choose
        return _Quality.of(outcome.loss if is_known else measure_loss(original, outcome.graph, samples.report))

    start, reported = _Quality.of(narrow.loss), on_held_out(narrow)
    if min(start, reported) >= aim:
        return None
    calibration.progress("Choosing the layers that get 16 bits", 0, 1)
    form = ListedForm(calibration, target, mixing) if mixing.form == "list" else ConvertingForm(calibration, target)
    ladder = _Ladder(original, calibration, target, form, start)
    best = ladder.quality(ladder.top)
    if best < min(aim, start.plus(_WORTH_WIDENING_DB)):
        return None

    # The samples that are set aside can show that those which choose are too kind. Then they have had a say.
    used_held_out = start >= aim
    count = ladder.first_reaching((start.plus(min_snr - reported.db) if used_held_out else aim).plus(_MARGIN_DB))
    while (kept := on_held_out(outcome := ladder.finished(count))) < aim:
        shortfall = max(0.0, min_snr - kept.db) + _SAME_DB
        if (more := ladder.first_reaching(ladder.quality(count).plus(shortfall))) <= count:
            break
        count, used_held_out = more, True
    if _Quality.of(outcome.loss) <= start or not (wide := ladder.nodes(count)):
        return None
    return (
        outcome,
        Widened(
            form=mixing.form,
            nodes=[op.name for op in form.ops if op.node in wide],
            mac_share=_mac_share(calibration.graph, wide),
            added_ms=max(0.0, sum(step.ms for step in ladder.steps[:count])),
            narrow_snr_db=reported.db if math.isfinite(reported.db) else None,
            compile_options=form.options(wide) if isinstance(form, ListedForm) else {},
            used_held_out=used_held_out,
        ),
    )


def narrow_where_needed(original: Graph, calibration: Calibration, wide: Outcome, target: Target) -> Outcome:
    """For a model that is to have 16 bits throughout: leaves at 8 the operators that fail in 16."""
    mixing = target.mixed_widths
    if mixing is None or mixing.form != "conversions" or not (failing := incurable(wide.graph, target)):
        return wide
    form = ConvertingForm(calibration, target)
    usable = form.usable()
    narrow = {op.node for op in form.ops if op.name in failing and op.node not in usable}
    if not narrow:
        return wide
    graph = calibration.write(plan := form.trial({op.node for op in form.ops} - narrow))
    return Outcome("tuned", plan, graph, measure_loss(original, graph, calibration.samples.choose))


class _Ladder:
    """The models that the first so many steps of the order give."""

    def __init__(
        self,
        original: Graph,
        calibration: Calibration,
        target: Target,
        form: ConvertingForm | ListedForm,
        start: _Quality,
    ) -> None:
        self._original, self._calibration, self._form, self._start = original, calibration, form, start
        narrow, wide = Costs(replace(target, precision="int8")), Costs(replace(target, precision="int16"))
        added_ms = {op.node: wide.operator_ms(op, "npu") - narrow.operator_ms(op, "npu") for op in form.ops}
        self.steps: list[WideningStep] = list(widening_order(form.groups, added_ms, form.own_noise, form.usable()))
        self.top = len(self.steps)
        self._losses: dict[int, list[Loss]] = {}

    def nodes(self, count: int) -> set[Node]:
        return {node for step in self.steps[:count] for node in step.nodes}

    def outcome(self, count: int) -> Outcome:
        outcome = self.run(self._form.trial(self.nodes(count)), self._losses.get(count))
        self._losses[count] = outcome.loss
        return outcome

    def finished(self, count: int) -> Outcome:
        """With weights that are fitted to these very widths, where that is better."""
        trial = self.outcome(count)
        if isinstance(self._form, ListedForm) or count == self.top:
            return trial
        fitted = self.run(self._form.fitted(self.nodes(count)))
        return max(trial, fitted, key=lambda one: _Quality.of(one.loss))

    def run(self, plan: QuantPlan, known: list[Loss] | None = None) -> Outcome:
        graph = self._calibration.write(plan)
        loss = known or measure_loss(self._original, graph, self._calibration.samples.choose)
        return Outcome("min-max" if isinstance(self._form, ListedForm) else "tuned", plan, graph, loss)

    def first_reaching(self, goal: _Quality) -> int:
        """The fewest steps that reach the goal, or else that do as well as all."""
        goal, counts = min(goal, self.quality(self.top).plus(-_SAME_DB)), self._distinct_counts()
        return counts[bisect_left(counts, True, hi=len(counts) - 1, key=lambda count: self.quality(count) >= goal)]

    def quality(self, count: int) -> _Quality:
        return _Quality.of(self._losses.get(count) or self.outcome(count).loss)

    def _distinct_counts(self) -> list[int]:
        """Those that are worth a run: each is predicted to be noticeably better than the one before."""
        left = total = sum(step.noise for step in self.steps)
        gain = min(60.0, max(_WORTH_WIDENING_DB, self.quality(self.top).db - self._start.db))
        floor = total / (10 ** (gain / 10) - 1)  # the noise that no widening removes
        counts, last = [], math.inf
        for count, step in enumerate(self.steps[:-1], 1):
            left -= step.noise
            if self.steps[count].ms > 0 and left + floor < last * 10 ** (-_SAME_DB / 10):
                counts.append(count)
                last = left + floor
        return [*counts, self.top]


def _mac_share(graph: Graph, wide: Collection[Node]) -> float:
    macs = {op.node: operations(op) for op in graph.ops() if op.type in WEIGHTED}
    return sum(count for node, count in macs.items() if node in wide) / (sum(macs.values()) or 1)
