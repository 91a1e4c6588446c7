"""Finds how far along the order of widening the model must go, by running it."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from msgspec import Struct

from npufit.estimation import Costs
from npufit.graph import Graph, Node
from npufit.graph.op_types import WEIGHTED
from npufit.graph.work import operations
from npufit.numerics.loss import Loss, kept_db, measure_loss
from npufit.numerics.reference import Feeds
from npufit.quantization.parameters import QuantPlan
from npufit.quantizer.methods import Calibration, MeasuredPlan
from npufit.quantizer.widening.forms import ConvertingForm, ListedForm, incurable
from npufit.quantizer.widening.order import WideningStep, widening_order
from npufit.rules.schema import Scalar
from npufit.rules.target import Target

_MARGIN_DB = 0.75  # for samples that differ from those which choose, and for a device's own rounding
_SAME_DB = 0.25  # two results this close are equally good
_WORTH_WIDENING_DB = 1.0  # where the aim is out of reach
_SURPRISE_DB = 3.0  # between two runs in a row: the order is then made again, with those layers first
_MOST_ORDERS = 3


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
    original: Graph, calibration: Calibration, narrow: MeasuredPlan, target: Target, min_snr: float
) -> tuple[MeasuredPlan, Widened] | None:
    """None where `narrow`, which has 8 bits throughout, will do, or where widening is not possible or of no use."""
    mixing, samples, aim = target.mixed_widths, calibration.samples, _Quality(0, min_snr)
    if mixing is None or any(op.type in mixing.refused_with for op in calibration.graph.ops()):
        return None

    def on_held_out(outcome: MeasuredPlan) -> _Quality:
        is_known = samples.report is samples.choose
        return _Quality.of(outcome.loss if is_known else measure_loss(original, outcome.graph, samples.report))

    start, reported = _Quality.of(narrow.loss), on_held_out(narrow)
    if min(start, reported) >= aim:
        return None
    calibration.progress("Choosing the layers that get 16 bits", 0, 1)
    form = ListedForm(calibration, target, mixing) if mixing.form == "list" else ConvertingForm(calibration, target)
    steps, count, outcome = _steps(form, target), 0, narrow
    for _ in range(_MOST_ORDERS if start < aim else 0):
        ladder = _Ladder(original, calibration, form, order := _steps(form, target), samples.choose)
        reached, result = ladder.climb(aim, 0, narrow, start)
        if count and not 0 < _added_ms(order[:reached]) < _added_ms(steps[:count]):
            break
        steps, count, outcome = order, reached, result
        if not ladder.underrated:
            break
        share = sum(step.noise for step in steps) / len(ladder.underrated)
        form.own_noise.update(dict.fromkeys(ladder.underrated, share))
    # The samples that are set aside can show that those which choose are too kind. Then they have had a say.
    used_held_out = False
    if samples.report is not samples.choose and (kept := on_held_out(outcome) if count else reported) < aim:
        more, wider = _Ladder(original, calibration, form, steps, samples.report).climb(aim, count, outcome, kept)
        if used_held_out := more > count:
            count, outcome = more, replace(wider, loss=measure_loss(original, wider.graph, samples.choose))
    if not (wide := _nodes(steps, count)):
        return None
    return (
        outcome,
        Widened(
            form=mixing.form,
            nodes=[op.name for op in form.ops if op.node in wide and outcome.graph.node(op.name)],
            mac_share=_mac_share(calibration.graph, wide),
            added_ms=_added_ms(steps[:count]),
            narrow_snr_db=reported.db if math.isfinite(reported.db) else None,
            compile_options=form.options(wide) if isinstance(form, ListedForm) else {},
            used_held_out=used_held_out,
        ),
    )


def narrow_where_needed(original: Graph, calibration: Calibration, wide: MeasuredPlan, target: Target) -> MeasuredPlan:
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
    return MeasuredPlan("tuned", plan, graph, measure_loss(original, graph, calibration.samples.choose))


class _Ladder:
    """The models that the first so many steps of the order give, as some samples judge them."""

    def __init__(
        self,
        original: Graph,
        calibration: Calibration,
        form: ConvertingForm | ListedForm,
        steps: Sequence[WideningStep],
        samples: Sequence[Feeds],
    ) -> None:
        self._original, self._calibration, self._form = original, calibration, form
        self._steps, self._samples = steps, samples
        self.underrated: set[Node] = set()  # the last that a climb added, if they gained far more than was predicted

    def climb(self, aim: _Quality, count: int, outcome: MeasuredPlan, start: _Quality) -> tuple[int, MeasuredPlan]:
        """From `count` steps, which gave `outcome`, to the fewest that reach the aim or else do as well as all."""
        best = self._trial(top := len(self._steps))
        highest = _Quality.of(best.loss)
        if count == top or highest < min(aim, start.plus(_WORTH_WIDENING_DB)):
            return count, outcome
        goal = min(aim.plus(_MARGIN_DB), highest.plus(-_SAME_DB))
        goal = max(goal, aim) if highest >= aim else goal
        counts = [*self._distinct_counts(count, highest.db - start.db), top]
        low, high, below = 0, len(counts) - 1, None
        while low < high:
            trial = self._trial(counts[middle := (low + high) // 2])
            if _Quality.of(trial.loss) >= goal:
                high, best = middle, trial
            else:
                low, below = middle + 1, _Quality.of(trial.loss)
        if below and _Quality.of(best.loss) > below.plus(_SURPRISE_DB):
            self.underrated = _nodes(self._steps[counts[high - 1] :], counts[high] - counts[high - 1])
        if isinstance(self._form, ConvertingForm) and counts[high] < top:
            fitted = self._run(self._form.fitted(_nodes(self._steps, counts[high])))
            best = max(best, fitted, key=lambda one: _Quality.of(one.loss))
        return counts[high], best

    def _trial(self, count: int) -> MeasuredPlan:
        return self._run(self._form.trial(_nodes(self._steps, count)))

    def _run(self, plan: QuantPlan) -> MeasuredPlan:
        graph = self._calibration.write(plan)
        loss = measure_loss(self._original, graph, self._samples)
        return MeasuredPlan("min-max" if isinstance(self._form, ListedForm) else "tuned", plan, graph, loss)

    def _distinct_counts(self, done: int, gain_db: float) -> Iterator[int]:
        """Those that are worth a run: each is predicted to be noticeably better than the one before."""
        left, last = sum(step.noise for step in self._steps[done:]), math.inf
        floor = left / (10 ** (min(60.0, max(_WORTH_WIDENING_DB, gain_db)) / 10) - 1)  # what no widening removes
        for count in range(done + 1, len(self._steps)):
            left -= self._steps[count - 1].noise
            if self._steps[count].ms > 0 and left + floor < last * 10 ** (-_SAME_DB / 10):
                yield count
                last = left + floor


def _steps(form: ConvertingForm | ListedForm, target: Target) -> list[WideningStep]:
    narrow, wide = Costs(replace(target, precision="int8")), Costs(replace(target, precision="int16"))
    added_ms = {op.node: wide.operator_ms(op, "npu") - narrow.operator_ms(op, "npu") for op in form.ops}
    return list(widening_order(form.groups, added_ms, form.own_noise, form.usable()))


def _added_ms(steps: Sequence[WideningStep]) -> float:
    return max(0.0, sum(step.ms for step in steps))


def _nodes(steps: Sequence[WideningStep], count: int) -> set[Node]:
    return {node for step in steps[:count] for node in step.nodes}


def _mac_share(graph: Graph, wide: Collection[Node]) -> float:
    macs = {op.node: operations(op) for op in graph.ops() if op.type in WEIGHTED}
    return sum(count for node, count in macs.items() if node in wide) / (sum(macs.values()) or 1)
