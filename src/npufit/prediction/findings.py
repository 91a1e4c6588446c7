"""Turns a rule that spoke into a finding: the values seen, and the nearest upgrade that cures it."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from npufit.errors import InputError
from npufit.estimation import Estimate
from npufit.graph import Graph, Op, UnknownError
from npufit.graph.bodies import HOLDER
from npufit.graph.features import reader
from npufit.graph.features.files import file_axes, file_shape, file_tensor
from npufit.prediction.judge import Judge
from npufit.prediction.result import Finding, LearnedFinding
from npufit.prediction.verdict import RuleSite
from npufit.rules.describe import show_limit, show_value
from npufit.rules.schema import Rule
from npufit.rules.target import Target
from npufit.text import duration, size

_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")
_IN_FILE = {"shape": "file_shape", "op": "file_op", "onnx_op": "file_op"}
_AXES = ("attr.axis", "axes_from_end", "first_axis_from_end")


class _Upgrade(NamedTuple):
    label: str
    judge: Judge


def inside(finding: Finding, path: str, op: str) -> Finding:
    """The finding on the node at `path` in a body, as it stands on the body's holder."""
    if finding.inner is not UNSET:  # it is about a node deeper down, which its message names already
        return replace(finding, inner=f"{path}/{finding.inner}")
    return replace(finding, inner=path, message=f"In {path} ({op}): {finding.message}")


def _in_file_terms(feature: str, op: Op) -> str:
    """Rules count axes with the channels first. The user of an imported file sees its own operators and shapes."""
    path, dot, last = feature.rpartition(".")
    if last in _IN_FILE and path not in ("attr", "given"):
        return show_value(reader(f"{path}{dot}{_IN_FILE[last]}")(op))
    ours = show_value(reader(feature)(op))
    if feature in _AXES and reader("file_axes")(op) and file_shape(op.inputs[0]) != op.inputs[0].shape:
        return f"{ours} ({','.join(map(str, file_axes(op)))} in your file)"
    return ours


def _operator_name(op: Op) -> str:
    operator = op.graph.shown_file and op.graph.shown_file.operator_of.get(op.name)
    return operator.name if operator else op.name


def _input_name(op: Op) -> str:
    if not op.inputs:
        return ""
    file, held = op.graph.shown_file, file_tensor(op.inputs[0])
    return next(name for name, one in file.tensors.items() if one is held) if file and held else op.inputs[0].root


def memory_findings(estimate: Estimate, target: Target) -> list[Finding]:
    """That the model does not fit or spills, and by how much. A profile can switch either rule off."""
    if estimate.excess_bytes:
        rule_id = "exceeds-memory"
        held = f"{size(estimate.weight_bytes)} of weights and {size(estimate.activation_bytes)} of activations"
        figures = f"Its {held} are {size(estimate.excess_bytes)} too much for {estimate.board or 'the board'}."
    elif estimate.external_bytes:
        rule_id = "spills-to-external-ram"
        figures = f"{size(estimate.external_bytes)} of its activations find no room on the chip"
        figures += f", which costs about {duration(estimate.spill_ms)}." if estimate.ms else "."
    else:
        return []
    rules = (rule for rule in target.rules if rule.scope == "estimate" and rule.id.endswith(rule_id))
    return [
        Finding(rule.id, rule.kind, rule.evidence, f"{figures} {rule.message}", rule.source, advice=rule.advice)
        for rule in rules
        if rule.kind
    ]


class Explainer:
    def __init__(self, graph: Graph, judge: Judge) -> None:
        self._graph, self._judge = graph, judge
        self._upgrades: dict[tuple[object, ...], _Upgrade | None] = {}
        self._limits: dict[str, str] = {}

    def findings(self, sites: Iterable[RuleSite], op: Op) -> list[Finding]:
        """Those on an operator, its bodies included."""
        found = []
        for rule, inner, path in sites:
            finding = self.finding(rule, inner or op)
            if inner:  # no rewrite reaches into a body, but `fix` inlines a branch that is always taken
                is_reached = inner.graph.memo[HOLDER] is None
                finding = inside(replace(finding, rewrites=rule.rewrites * is_reached), path, inner.node.op)
            found.append(finding)
        return found

    def finding(self, rule: Rule, op: Op | None) -> Finding:
        """`op` is None for a rule about the model."""
        compiled = self._judge.by_id[rule.id]
        subject = self._graph if op is None else compiled.subject(op) or op

        def show(feature: str) -> str:
            try:
                if self._graph.shown_file and op:
                    return _in_file_terms(feature, compiled.subject(op) or op)
                return show_value(compiled.reader(feature)(subject))
            except UnknownError:
                return "unknown"
            except InputError:
                return f"{{{feature}}}"

        seen = {feature: show(feature) for conditions in (rule.when, *rule.unless) for feature in conditions}
        message, advice = (_PLACEHOLDER.sub(lambda found: show(found[1]), text) for text in (rule.message, rule.advice))
        if op is not None:
            advice = advice.replace("{node}", _operator_name(op)).replace("{input}", _input_name(op))
        if rule.id not in self._limits:
            self._limits[rule.id] = show_limit(rule)
        upgrade = self._upgrade(rule, op) if rule.fails and rule.scope not in ("partition", "estimate") else None
        assert rule.kind is not None
        return (LearnedFinding if rule.origin == "learned" else Finding)(
            rule=rule.id,
            kind=rule.kind,
            evidence=rule.evidence,
            message=message,
            source=rule.source,
            limit=self._limits[rule.id],
            seen=seen,
            rewrites=rule.rewrites,
            upgrade=upgrade.label if upgrade else None,
            needs_only_firmware=True if upgrade and upgrade.judge.target.tools == self._judge.target.tools else UNSET,
            advice=advice,
        )

    @cached_property
    def _known_upgrades(self) -> list[_Upgrade]:
        return [_Upgrade(label, Judge(target, self._graph)) for label, target in self._judge.target.upgrades()]

    def _upgrade(self, rule: Rule, op: Op | None) -> _Upgrade | None:
        key = (rule.id, op and (op.type, op.node.attribute_key, *map(op.graph.type, op.node.inputs)))
        if key not in self._upgrades:
            curing = (one for one in self._known_upgrades if self._is_cured(one.judge, rule, op))
            self._upgrades[key] = next(curing, None)
        return self._upgrades[key]

    def _is_cured(self, judge: Judge, rule: Rule, op: Op | None) -> bool:
        """A fault that later releases merely suspect, or refuse instead, is not cured."""
        if op is None:
            return not any(later.kind == rule.kind for later in judge.model_rules(self._graph))
        verdict = judge(op)
        is_suspected = any(later.kind == rule.kind for later in verdict.rules)
        return not verdict.fails and not is_suspected and verdict.placement != "unknown"
