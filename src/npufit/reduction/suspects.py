"""The operators that the target's rules flag, which are tried first."""

from dataclasses import dataclass

from npufit.device.parts import Parts
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import is_judged
from npufit.reduction.journal import FaultKind
from npufit.rules.target import Target

_RULE_KINDS: dict[FaultKind, tuple[str, ...]] = {
    "check": ("wrong-result", "crash", "fallback"),
    "wrong-result": ("wrong-result",),
    "crash": ("crash",),
    "hang": ("crash",),
    "fallback": ("fallback",),
}


@dataclass(frozen=True)
class Flagged:
    rule: str
    operators: tuple[int, ...]  # several for a rule about a pattern


def flagged(parts: Parts, target: Target, kind: FaultKind) -> list[Flagged]:
    """One occurrence of every rule, then their second ones, and so on; within that, observed defects first."""
    if not target.rules:
        return []
    graph = parts.graph
    judge = Judge(target, graph)
    found: dict[Flagged, tuple[int, bool]] = {}
    occurrences: dict[str, int] = {}
    for node in parts.operators:
        for rule in judge(graph.op(node)).findings if is_judged(graph, node) else ():
            if rule.kind not in _RULE_KINDS[kind]:
                continue
            pattern = judge.by_id[rule.id].pattern
            members = (pattern and pattern.around(graph.op(node))) or [graph.op(node)]
            group = Flagged(rule.id, tuple(sorted(parts.numbers[op.name] for op in members)))
            if group not in found:
                occurrences[rule.id] = occurrences.get(rule.id, 0) + 1
                found[group] = (occurrences[rule.id], not rule.fails)
    return sorted(found, key=found.__getitem__)
