"""Applies a target's rules to one operator at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice
from typing import Any

import onnx

from npufit.errors import InputError
from npufit.graph import Graph, Op
from npufit.graph.bodies import Body, live_bodies
from npufit.graph.features import reader
from npufit.graph.features.paths import model_reader
from npufit.graph.runtime import operator_names
from npufit.prediction.conditions import Clause, ReadFeature, RulePattern
from npufit.prediction.verdict import RuleSite, Verdict, judge_body, with_bodies, worst
from npufit.rules.schema import Precision, Rule
from npufit.rules.target import Target


class CompiledRule:
    def __init__(self, rule: Rule, is_users: bool) -> None:
        self.rule, self.is_users = rule, is_users
        self.reader: Callable[[str], ReadFeature] = model_reader if rule.scope == "model" else reader
        self._when = Clause(rule.when, self.reader, rule.id)
        self._unless = [Clause(conditions, self.reader, rule.id) for conditions in rule.unless]
        self.pattern = RulePattern(rule) if rule.pattern else None
        may_be_undecided = rule.fails and any(step.when for step in rule.pattern)
        self._lenient_pattern = RulePattern(rule, is_lenient=True) if may_be_undecided else None
        self.ops = frozenset(rule.ops or (op for step in rule.pattern for op in step.ops))
        is_typed = is_users and rule.origin != "learned"  # a learned rule names what a model held
        for op in self.ops if is_typed else ():
            _refuse_misspelt(op, rule.id)

    def subject(self, op: Op) -> Op | None:
        """The operator that the conditions are about: `op` itself, or the end of its pattern."""
        if self.pattern is None:
            return op
        members = self.pattern.around(op)
        return members[-1] if members else None

    def may_match(self, op: Op) -> bool:
        """Whether a failing rule could speak if the undecided conditions of its pattern's steps held."""
        members = self._lenient_pattern.around(op) if self._lenient_pattern else None
        return members is not None and self.speaks(members[-1]) is not False

    def speaks(self, subject: Any) -> bool | None:
        answer = subject is not None and self._when(subject)
        if answer is False:
            return False
        for clause in self._unless:
            exempt = clause(subject)
            if exempt:
                return False
            if exempt is None:
                answer = None
        return answer


def _refuse_misspelt(op: str, rule_id: str) -> None:
    """Its rule would never speak. A name that resembles no known operator may be a vendor's own."""
    if "." in op or onnx.defs.has(op):
        return
    known = {name.lower(): name for name in operator_names()}
    if op not in known.values() and (close := get_close_matches(op.lower(), known, 1, 0.75)):
        raise InputError(
            f"Rule {rule_id!r} has the unknown operator {op!r} in `ops`. Did you mean {known[close[0]]!r}?"
        )


_COMPILED: dict[int, CompiledRule] = {}


def _built_in(rule: Rule) -> CompiledRule:
    """Compiled once: looking for an upgrade sets up a judge for every later release, and most rules are common."""
    if id(rule) not in _COMPILED:
        _COMPILED[id(rule)] = CompiledRule(rule, is_users=False)  # it keeps the rule alive, and so its id unique
    return _COMPILED[id(rule)]


class Judge:
    def __init__(self, target: Target, graph: Graph) -> None:
        """`graph` only settles the precision, when the target leaves it open."""
        self.target = target if target.precision else replace(target, precision=infer_precision(graph, target))
        users = len(self.target.profile_rules)
        self.rules = [CompiledRule(rule, is_users=True) for rule in self.target.rules[:users]]
        self.rules += map(_built_in, self.target.rules[users:])
        self.by_id = {compiled.rule.id: compiled for compiled in self.rules}
        self._index: dict[tuple[str, bool, str], list[CompiledRule]] = {}
        self._bodies: dict[Graph | None, Verdict] = {}

    def model_rules(self, graph: Graph) -> list[Rule]:
        fitting = (one for one in self.rules if one.rule.scope == "model" and self._is_for(one, graph.format))
        spoken = [one.rule for one in fitting if one.speaks(graph)]
        silenced = {rule_id for rule in spoken for rule_id in rule.overrides}
        return [rule for rule in spoken if rule.id not in silenced]

    def __call__(self, op: Op) -> Verdict:
        verdict = self.without_bodies(op)
        if not op.node.has_bodies:
            return verdict
        return with_bodies(verdict, list(map(self._body, live_bodies(op.graph, op.node))))

    def _body(self, body: Body) -> Verdict:
        if body.graph not in self._bodies:
            self._bodies[body.graph] = judge_body(body, self)
        return self._bodies[body.graph]

    def without_bodies(self, op: Op) -> Verdict:
        is_constant = op.graph.is_constant(op.node)
        spoken, undecided, defaults = [], [], []
        for compiled in self._rules_for(op.type, is_constant, op.graph.format):
            if compiled.rule.otherwise:
                defaults.append(compiled)
            elif answer := compiled.speaks(compiled.subject(op)):
                spoken.append(compiled)
            elif answer is None or compiled.may_match(op):
                undecided.append(compiled)
        may_accept = any(one.rule.placement and not one.rule.kind for one in undecided)
        lifted = {rule_id for one in spoken if one.is_users for rule_id in one.rule.overrides}
        if not may_accept and not any(one.rule.placement and one.rule.id not in lifted for one in spoken):
            spoken += islice((one for one in defaults if one.speaks(op)), 1)
        rules = _prevailing(spoken)
        dormant: tuple[RuleSite, ...] = ()
        if any(rule.placement == "folded" or (rule.placement == "cpu" and rule.fails) for rule in rules):
            dormant = tuple(RuleSite(rule) for rule in rules if rule.only_on_npu and rule.kind)
            rules = tuple(rule for rule in rules if not rule.only_on_npu)
            undecided = [one for one in undecided if not one.rule.only_on_npu]
        silenced = {rule_id for rule in rules for rule_id in rule.overrides} if undecided else ()
        open_rules = tuple(one.rule for one in undecided if one.rule.fails and one.rule.id not in silenced)
        # A fallback that is only suspected is not a prediction of the CPU.
        placements = {"unknown" if rule.placement == "cpu" and not rule.fails else rule.placement for rule in rules}
        if any(rule.placement for rule in open_rules):
            placements.add("unknown")
        placement = worst(placements, "folded" if is_constant else "unknown")
        return Verdict(placement, rules, open_rules, dormant=dormant if placement == "cpu" else ())

    def _rules_for(self, op_type: str, is_constant: bool, file_format: str) -> list[CompiledRule]:
        key, scope = (op_type, is_constant, file_format), "constant" if is_constant else "op"
        if key not in self._index:
            fitting = [one for one in self.rules if one.rule.scope == scope and (not one.ops or op_type in one.ops)]
            fitting = [one for one in fitting if self._is_for(one, file_format)]
            self._index[key] = sorted(fitting, key=lambda one: (not one.is_users, not one.ops))
        return self._index[key]

    def _is_for(self, compiled: CompiledRule, file_format: str) -> bool:
        formats = compiled.rule.formats or (() if compiled.is_users else self.target.family.formats)
        return not formats or file_format in formats


def infer_precision(graph: Graph, target: Target) -> Precision:
    quants = (tensor.quant for op in graph.ops() for tensor in op.outputs if tensor.is_quantized)
    if model_reader("model.quantized")(graph) and (quant := next(quants, None)):
        return "int16" if quant.dtype.itemsize == 2 else "int8"
    return target.usual_precision or "float32"


def _prevailing(spoken: list[CompiledRule]) -> tuple[Rule, ...]:
    """Drop what is overridden by name, by a user's placement or by a fusion."""
    if len(spoken) > 1:
        silenced = {rule_id for one in spoken for rule_id in one.rule.overrides}
        spoken = [one for one in spoken if one.rule.id not in silenced]
        placing = [one for one in spoken if one.rule.placement]
        placing = [one for one in placing if one.is_users] or placing
        placing = [one for one in placing if one.pattern] or placing
        spoken = [one for one in spoken if one in placing or not one.rule.placement]
    return tuple(one.rule for one in spoken)
