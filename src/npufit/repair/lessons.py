"""The rules that `--learn` saves."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, get_args

from npufit.graph import Graph
from npufit.learning import Example, learn, rules_of
from npufit.repair.faults import Fault, FaultKind, ops_at
from npufit.repair.forms import Change
from npufit.repair.measuring import Measurement
from npufit.rules.schema import Rule


def learned_rules(
    start: Graph, faults: Sequence[Fault], changes: Sequence[Change], best: Measurement, **fields: Any
) -> list[Rule]:
    """Rules for each fault that name its cure. What ran well in `best` keeps them from saying too much."""
    rules: dict[str, Rule] = {}
    for kind in get_args(FaultKind):
        sites = [(fault, site) for fault in faults if fault.kind == kind for site in fault.sites]
        failing = {Example(*ops_at(start, site)): (fault, site) for fault, site in sites}
        healthy = _ran_well(best, {link.op for example in failing for link in example.links})
        for hypothesis in learn(list(failing), healthy):
            covered = [failing[example] for example in hypothesis.failing]
            own = list(dict.fromkeys(fault for fault, _ in covered))
            cures = _cures(own, [change for change in changes if (change.fault, change.site) in covered])
            is_local = not all(fault.is_shown_in_small for fault in own)
            learned = rules_of(replace(hypothesis, is_local=is_local), "learned", kind, rewrites=cures, **fields)
            rules |= {rule.id: rule for rule in learned}
    return list(rules.values())


def _ran_well(best: Measurement, types: Collection[str]) -> list[Example]:
    """The healthy operators of these types, alone and with each healthy producer."""
    if best.has_crashed:
        return []
    spoiled = {name for symptom in best.symptoms for name in symptom.site}
    ops = [op for op in best.graph.ops() if op.type in types and op.name not in spoiled]
    pairs = [(before, op) for op in ops for before in op.producers if before.name not in spoiled]
    return [*map(Example, ops), *(Example(*pair) for pair in pairs)]


def _cures(faults: Sequence[Fault], changes: Sequence[Change]) -> list[str]:
    names = [name for change in changes for name in change.cure.chain.rewrite_ids]
    # `fix` may start at any operator of a pattern, so each gets a form that was right in small.
    for fault in faults if changes else ():
        names += {form.anchor: form.rewrite for form in reversed(fault.forms) if not form.is_on_cpu}.values()
    return list(dict.fromkeys(names))
