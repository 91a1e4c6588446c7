"""Runs the alternatives of all faults side by side, with the originals as controls, and ranks those that cure."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest

from npufit.device.cutter import Cutter
from npufit.device.fault import Reproduction, kind_of
from npufit.device.packing import run_packed
from npufit.device.piece import Piece
from npufit.device.windows import WindowSearch
from npufit.graph.op_types import MOVES
from npufit.numerics.noise import judge_outputs
from npufit.numerics.precision import is_above
from npufit.numerics.reference import Feeds
from npufit.numerics.tolerances import CLEARLY_MORE, FAR_MORE
from npufit.numerics.usability import UsabilityGrade, grade_of
from npufit.reduction.synthetic import with_synthetic
from npufit.repair.alternatives import Alternative, Rewriter
from npufit.repair.faults import FaultGroup, ops_at, passed_kinds, types_at
from npufit.repair.hints import is_same_failure, named_operators, named_types
from npufit.repair.measuring import ModelTester
from npufit.repair.overflow import leaves_range, quieting_factor, scaled
from npufit.rewrites.registry import Role
from npufit.toolchain.interface import Outcome

CALLS_OF_A_MEASUREMENT = 2  # of the whole model; they are always kept back
_MOST_CALLS = 7  # for one round of alternatives
_MOST_BLIND_CHOICES = 2
_MOST_TURNS = 10  # of alternatives to one crashing pattern, in one round
_LAST_NAMED = 4  # operators; a verbose log has named all the others before
_BARRIERS_FIRST = 2  # before any replacement that costs more than they do
_MOST_CURES_ON_CPU = 3  # then the search for one on the NPU ends
_FIRST_WAVE_OPERATORS = 200  # for each fault
_FIRST_WAVE_ALTERNATIVES = 3  # at least
_FAR_CHEAPER = 3
_CRASHING_KIND = 100  # the risk of an alternative that keeps an operator just like one that crashes
_OUT_OF_RANGE = "on this input the true values are beyond float16; if it is not typical, give data with --inputs"


@dataclass(frozen=True)
class _PieceVerdict:
    outcome: Outcome
    on_cpu: frozenset[str] = frozenset()  # operator types
    is_wrong: bool = False
    error: float = 0.0  # of the worst output
    grade: UsabilityGrade = "close"  # of the worst output


@dataclass(eq=False)
class _Experiment:
    group: FaultGroup
    alternatives: list[Alternative]
    control: Piece | None  # the site as it is. That of a crash would take the whole call down
    made_up: Piece | None  # the control with synthetic values, for the reproducer


class AlternativeTester:
    def __init__(self, rewriter: Rewriter, whole: ModelTester) -> None:
        self._rewriter, self._graph, self._whole, self._session = rewriter, rewriter.graph, whole, whole.session
        self._verdicts: dict[Piece | None, _PieceVerdict] = {}
        self._distrusted: set[str] = set()  # operator types that have failed in any way
        self._distrusted_then: dict[FaultGroup, set[str]] = {}
        self._crashes: dict[FaultGroup, _Experiment] = {}

    @property
    def _spare_calls(self) -> float:
        return self._session.left - CALLS_OF_A_MEASUREMENT

    def test(self, groups: Sequence[FaultGroup], feeds: Feeds) -> None:
        """Fills in each group's choices, what was tried, and its reproduction. `feeds` show the faults."""
        lone = (group.sites[0] for group in groups if len(group.sites[0]) == 1)
        self._distrusted.update(name for site in lone for name in types_at(self._graph, site))
        if groups and self._spare_calls > 0:
            cutter = Cutter(self._graph, feeds, records_all=True)
            experiments = [self._experiment(group, cutter) for group in groups if self._can_be_cut_out(group, cutter)]
            self._crashes |= {one.group: one for one in experiments if one.group.kind == "crash"}
            self._settle(experiments)

    def go_on(self, groups: Sequence[FaultGroup]) -> None:
        """Runs more alternatives to crashes whose cures are used up. The search for them stops at the first."""
        experiments = [self._crashes[group] for group in groups if group in self._crashes]
        for one in experiments:
            one.alternatives = [other for other in one.alternatives if other.piece not in self._verdicts]
        self._settle([one for one in experiments if one.alternatives])

    def _settle(self, experiments: Sequence[_Experiment]) -> None:
        patterns = [one for one in experiments if one.group.kind == "crash" and len(one.group.sites[0]) > 1]
        for experiment in patterns:
            self._run_in_turn(experiment)
        self._run([one for one in experiments if one not in patterns])
        for experiment in experiments:
            self._conclude(experiment)

    def _run_in_turn(self, experiment: _Experiment) -> None:
        """Alternatives to a pattern that crashes. Each may still do so, and would take a whole pack down.

        Replacements are cheaper to run and barriers are surer, so they take turns. After each failure another member
        of the pattern is tried: first those that the log names, and last its ends, which may only be the context.
        Once the crash has outlived a cure in the whole model, a sibling branch may be completing the pattern. Its
        members are then tried in running order, since the first ones lie before any fork.
        """
        group, left, failed = experiment.group, list(experiment.alternatives), Counter[object]()
        ops = ops_at(self._graph, group.sites[0])
        named: list[str] = []
        if shown := group.reproduction:
            types = named_types(shown.piece.graph, shown.outcome)
            named = named_operators(shown.piece.graph, shown.outcome)[:_LAST_NAMED]
            named = named or [op.name for op in ops if op.type in types]

        outlived = {ops[choice.anchor] for choice in group.rejected}
        barrier_cost = max((one.cost for one in left if one.choice.role.is_barrier), default=math.inf)

        def rank(one: Alternative) -> tuple[int, ...]:
            op, is_barrier = ops[one.choice.anchor], one.choice.role.is_barrier
            is_late = one.choice.role is Role.RESCALES or (one.cost > barrier_cost and failed[True] < _BARRIERS_FIRST)
            doubts = failed[op, is_barrier] + failed[one.choice.rewrite] + one.choice.is_on_cpu
            if is_barrier:
                doubts += one.types - {op.type, "Concat"} <= MOVES  # an optimiser may cancel those
            else:
                is_end = set(op.producers).isdisjoint(ops) or set(op.consumers).isdisjoint(ops)
                doubts += (op.type in one.types) + (is_end and op.name not in named)
            if group.failures:
                return is_late, failed[op, is_barrier] + (op in outlived), one.choice.anchor, doubts
            return is_late, failed[is_barrier], doubts, op.name not in named

        for _ in range(_MOST_TURNS):
            cures = self._cures(experiment)
            is_done = len(cures) >= _MOST_CURES_ON_CPU or not all(map(self._is_on_cpu, cures))
            if is_done or not left or self._spare_calls <= 0:
                return
            left.remove(tried := min(left, key=rank))  # of equals, the cheapest
            outcome = self._session.try_piece(tried.piece, f"the culprits with {tried.label}")
            verdict = self._judge(tried.piece, outcome)  # other members may be on the CPU whatever is tried
            self._verdicts[tried.piece] = replace(verdict, on_cpu=verdict.on_cpu & tried.types)
            is_barrier = tried.choice.role.is_barrier
            failed.update([is_barrier, tried.choice.rewrite, (ops[tried.choice.anchor], is_barrier)])

    def widen(self, groups: Sequence[FaultGroup], feeds: Feeds) -> None:
        """Tests uncured groups again: with their neighbours if they were right alone, or else avoiding more types."""
        hidden = [one for one in groups if one.kind == "wrong-result" and not one.shows_alone]
        again = [one for one in groups if self._distrusted - self._distrusted_then.get(one, self._distrusted)]
        for group in groups:
            group.is_widened = True
        if hidden and self._spare_calls > 1:
            around = {name for group in hidden for site in group.sites for name in site}
            search = WindowSearch(
                self._session, self._graph, feeds, self._whole.precision, lambda site: not around.isdisjoint(site)
            )
            windows = [one.fault.site for one in search.wrong_kinds(self._spare_calls - 1)]
            for group in hidden:
                own = {name for site in group.sites for name in site}
                if sites := [site for site in windows if not own.isdisjoint(site)]:
                    first = types_at(self._graph, sites[0])
                    group.sites = [site for site in sites if types_at(self._graph, site) == first]
                    group.unflagged = []
        self.test([*hidden, *(group for group in again if group.shows_alone)], feeds)

    def _can_be_cut_out(self, group: FaultGroup, cutter: Cutter) -> bool:
        """False also for a fallback with dynamic shapes, which a piece would clear by having fixed ones."""
        ops = ops_at(self._graph, group.sites[0])
        is_static = all(tensor.type.shape is not None for op in ops for tensor in (*op.inputs, *op.outputs))
        return (is_static or group.kind != "fallback") and all(op.name in cutter.numbers for op in ops)

    def _experiment(self, group: FaultGroup, cutter: Cutter) -> _Experiment:
        self._distrusted_then[group] = set(self._distrusted)
        alternatives = self._rewriter.alternatives(group, cutter, self._distrusted)
        control = cutter.piece(cutter.numbers[name] for name in group.sites[0])
        if group.kind == "crash":  # an overflow did not cause it, and shows later, in the whole model
            inner = [name for name in control.graph.producers if name not in control.graph.constants]
            is_float = not any(op.is_quantized for op in control.graph.ops())
            if is_float and (factor := quieting_factor(control.graph, control.feeds, inner)) < 1:
                alternatives = [replace(one, piece=_quieter(one.piece, factor)) for one in alternatives]
            return _Experiment(group, alternatives, None, None)
        if group.is_overflow:
            alternatives, listed = [one for one in alternatives if not leaves_range(one.piece)], alternatives
            if listed and not alternatives:
                group.tried["any other form"], group.is_widened = _OUT_OF_RANGE, True
        made_up = with_synthetic(control)
        return _Experiment(group, alternatives, control, None if made_up is control else made_up)

    def _run(self, experiments: Sequence[_Experiment]) -> None:
        """Runs the controls and the alternatives in waves: the safest first, and of those the most promising."""
        owners = {one.piece: (experiment, one) for experiment in experiments for one in experiment.alternatives}
        turns = zip_longest(*(experiment.alternatives for experiment in experiments))
        in_turns = [one.piece for turn in turns for one in turn if one]
        early = {one for experiment in experiments for one in _first_wave(experiment.alternatives)}
        waves = {piece: (self._risk(one, experiments), one not in early) for piece, (_, one) in owners.items()}
        order = sorted({(0, False), *waves.values()})
        by_wave = [[piece for piece in in_turns if waves[piece] == wave] for wave in order]
        by_wave[0][:0] = [piece for one in experiments for piece in (one.control, one.made_up) if piece]
        session, failures_before = self._session, self._session.failures

        def is_wanted(piece: Piece) -> bool:
            """Once a fault has a cure on the NPU, only a far cheaper one is worth a call, and none after a crash."""
            if piece not in owners:
                return True
            experiment, alternative = owners[piece]
            best = next((one for one in self._cures(experiment) if not self._is_on_cpu(one)), None)
            return best is None or (session.failures == failures_before and alternative.cost * _FAR_CHEAPER < best.cost)

        task, calls = "alternatives to the culprits", min(_MOST_CALLS, self._spare_calls)
        for piece, outcome in run_packed(session, by_wave, task, most_calls=calls, is_wanted=is_wanted):
            self._verdicts[piece] = self._judge(piece, outcome)

    def _risk(self, alternative: Alternative, experiments: Sequence[_Experiment]) -> int:
        """0 for one without an operator that may crash, and the more the closer it comes to one that does."""
        sites = [one.group.sites[0] for one in experiments if one.group.kind == "crash"]
        if not sites:
            return 0
        crashing = [kind_of(op) for site in sites for op in ops_at(self._graph, site)]
        passed = passed_kinds(self._session, {kind.type for kind in crashing})
        doubtful = [kind for kind in map(kind_of, alternative.piece.graph.ops()) if kind not in passed]
        pairs = [(kind, other) for kind in doubtful for other in crashing if kind.type == other.type]
        return max(
            (_CRASHING_KIND if one == other else 1 + len(one.traits & other.traits) for one, other in pairs), default=0
        )

    def _judge(self, piece: Piece, outcome: Outcome) -> _PieceVerdict:
        placement, ops = outcome.placement or {}, piece.graph.ops()
        on_cpu = frozenset(op.type for op in ops if "cpu" in map(placement.get, (op.name, op.node.outputs[0])))
        if outcome.status != "ok" or not self._session.runs_models or piece.expected is None:
            return _PieceVerdict(outcome, on_cpu)
        outputs = judge_outputs(piece.graph, piece.feeds, outcome.outputs, *self._whole.precision).values()
        error, grade = max(one.error for one in outputs), grade_of(max(one.usability.error for one in outputs))
        return _PieceVerdict(outcome, on_cpu, any(one.is_wrong for one in outputs), error, grade)

    def _is_on_cpu(self, alternative: Alternative) -> bool:
        verdict = self._verdicts[alternative.piece]
        return bool(verdict.on_cpu) if verdict.outcome.placement else alternative.choice.is_on_cpu

    def _objection(self, experiment: _Experiment, alternative: Alternative) -> str | None:
        """Why an alternative that was run is no cure."""
        group, verdict = experiment.group, self._verdicts[alternative.piece]
        control = self._verdicts.get(experiment.control)
        if verdict.outcome.status != "ok":
            return f"{verdict.outcome.status}: {verdict.outcome.message}"
        if verdict.is_wrong:
            is_half = self._whole.precision.stated == "float16"
            return _OUT_OF_RANGE if is_half and leaves_range(alternative.piece) else "its result is wrong"
        if group.kind == "fallback" and self._is_on_cpu(alternative):
            return f"its {', '.join(sorted(verdict.on_cpu)) or 'operator'} runs on the CPU"
        if control and control.is_wrong:
            # More operators are allowed more noise, which can cover the very same fault.
            is_another = alternative.types.isdisjoint(types_at(self._graph, group.sites[0]))
            is_fine = CLEARLY_MORE * verdict.error <= control.error or (is_another and verdict.grade == "close")
        else:  # a crash leaves no original to compare with
            is_fine = verdict.grade == "close" or control is None or not _is_far_above(verdict.error, control.error)
        return None if is_fine and verdict.grade != "ruined" else f"it is {verdict.error:.1%} off"

    def _cures(self, experiment: _Experiment) -> list[Alternative]:
        """The best first: on the NPU, then about as accurate as any, then cheap."""
        ran = (one for one in experiment.alternatives if one.piece in self._verdicts)
        errors = {one: self._verdicts[one.piece].error for one in ran if not self._objection(experiment, one)}
        least = min((error for one, error in errors.items() if not self._is_on_cpu(one)), default=0.0)
        return sorted(errors, key=lambda one: (self._is_on_cpu(one), _is_far_above(errors[one], least)))

    def _conclude(self, experiment: _Experiment) -> None:
        group, verdicts, cures = experiment.group, self._verdicts, self._cures(experiment)
        for alternative in (one for one in experiment.alternatives if one.piece in verdicts):
            self._distrusted |= verdicts[alternative.piece].on_cpu
            passed = "right, but on the CPU" if self._is_on_cpu(alternative) else "right when run alone"
            group.tried[alternative.label] = self._objection(experiment, alternative) or passed
        for piece in filter(None, (experiment.control, experiment.made_up)):
            if (verdict := verdicts.get(piece)) and (verdict.on_cpu if group.kind == "fallback" else verdict.is_wrong):
                group.reproduction = Reproduction(piece, verdict.outcome)
        control, least = verdicts.get(experiment.control), min((verdicts[one.piece].error for one in cures), default=1)
        stands_out = group.kind == "wrong-result" and control is not None and _is_far_above(control.error, least)
        group.shows_alone = group.kind == "crash" or group.reproduction is not None or stands_out
        if not group.shows_alone:
            # Then only the whole model can tell the cures apart. The less of the original they keep, the better.
            own = set(types_at(self._graph, group.sites[0]))
            is_last_resort = group.is_widened and group.kind == "wrong-result"
            cures = sorted(cures, key=lambda one: bool(one.types & own))[: _MOST_BLIND_CHOICES * is_last_resort]
        if not cures and group.kind == "crash":
            cures = self._past_the_crash(experiment)[:_MOST_BLIND_CHOICES]
        group.choices = [replace(one.choice, is_on_cpu=self._is_on_cpu(one)) for one in cures]

    def _past_the_crash(self, experiment: _Experiment) -> list[Alternative]:
        """The alternatives to a pattern that fail in another way, which may be a second fault, or due to the cut."""
        if (shown := experiment.group.reproduction) is None or len(experiment.group.sites[0]) == 1:
            return []
        ran = {one: self._verdicts[one.piece].outcome for one in experiment.alternatives if one.piece in self._verdicts}
        failed = (one for one, outcome in ran.items() if outcome.status != "ok")
        return [one for one in failed if not is_same_failure(self._graph, ran[one], shown.outcome)]


def _first_wave(alternatives: Sequence[Alternative]) -> list[Alternative]:
    """The cheapest of each make-up, as far as there is room, since a compiler's time grows with the nodes."""
    cheapest = {(one.types, one.choice.anchor, one.choice.role is Role.RESCALES): one for one in reversed(alternatives)}
    ranked = sorted(
        alternatives,
        key=lambda one: (one.choice.is_on_cpu, one not in cheapest.values(), not one.choice.role.is_barrier),
    )
    totals = accumulate(sum(1 for _ in one.piece.graph.ops()) for one in ranked)
    fitting = sum(total <= _FIRST_WAVE_OPERATORS for total in totals)
    return ranked[: max(_FIRST_WAVE_ALTERNATIVES, fitting)]


def _quieter(piece: Piece, factor: float) -> Piece:
    return replace(piece, feeds=scaled(piece.feeds, factor))


def _is_far_above(error: float, other: float) -> bool:
    return is_above(error, other, "float16", FAR_MORE)
