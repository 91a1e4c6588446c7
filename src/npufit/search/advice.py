"""Why operators were left as they are, and what to do about them."""

import shlex

from npufit.prediction.cut_choice import PayingCut, paying_cut
from npufit.prediction.cut_options import cut_options
from npufit.prediction.cut_time import CutTimes
from npufit.rewrites.reasons import Reason
from npufit.rewrites.registry import all_rewrites, rewrites_for
from npufit.search.result import ALL_REWRITES, LeftOver, ToPaste
from npufit.search.selection import CureSelection
from npufit.text import duration

_NAMES_SHOWN = 4
_SMALLEST_USEFUL_HEAD = 0.1


def left_over(selection: CureSelection) -> list[LeftOver]:
    """Each operator that still fails, with the reason against each of its rewrites."""
    # A rewrite for every operator says something only when an option would let it help, or it nearly worked.
    general = {one.id for one in all_rewrites().values() if not one.ops}
    left = []
    for node, verdict in selection.prediction.verdicts.items():
        if not verdict.fails:
            continue
        refusals = selection.reasons(node.name) or selection.reasons(selection.root(node))
        ranked = sorted(refusals.items(), key=lambda pair: pair[1].reason)
        reasons = {name: str(why) for name, why in ranked if name not in general or why.reason < Reason.NO_BETTER}
        if any(rule.scope == "partition" for rule in verdict.rules):
            reasons = {ALL_REWRITES: "the toolchain accepts it, but not the partition that it is in"}
        elif not reasons and not any(rewrite.ops for rewrite in rewrites_for(selection.graph.op(node).type)):
            reasons = {ALL_REWRITES: f"no rewrite is known for {node.op}"}
        entry = LeftOver(node.name, node.op, [rule.id for rule in verdict.rules if rule.fails], reasons)
        if shown := [why for name, why in ranked if name in reasons]:
            entry.because = shown[0].reason.name.lower().replace("_", "-")
            entry.cure_ms, entry.fallback_ms = min((why.ms for why in shown if why.ms), default=(None, None))
        left.append(entry)
    return left


def advise(selection: CureSelection) -> list[str]:
    """Where to cut the new model, if that pays, and the vendor's options that do the same."""
    graph, judge = selection.graph, selection.judge
    found = paying_cut(graph, judge, selection.prediction)
    if found is None:
        return []
    boundary = found.boundary
    if boundary is None or found.times is None or boundary.share < _SMALLEST_USEFUL_HEAD:
        early = "The fault comes so early that `npufit split` would leave the NPU little or nothing to do."
        return [early] if found.faults else []
    names = ", ".join(boundary.tensors[:_NAMES_SHOWN]) + (" and others" if boundary.tensors[_NAMES_SHOWN:] else "")
    share = "over 99%" if boundary.share > 0.99 else f"{boundary.share:.0%}"
    command = "`npufit split` with the same target" + ("" if found.is_default else " and these options")
    cut = f"cuts the new model at {names}: an NPU head with {share} of the compute, and a CPU tail"
    lines = [f"{command} {cut}. {_gain(found)} {_times(found.times)}"]
    if not found.is_default:
        lines.append(ToPaste("  " + shlex.join(f"--at={name}" for name in boundary.tensors)))
    for option in cut_options(graph, boundary, judge.target):
        lines.append(f"{option.purpose}:")
        if option.text:
            lines.append(ToPaste(f"  {option.text}"))
        if option.caveat:
            lines.append(option.caveat)
    return lines


def _gain(found: PayingCut) -> str:
    gains = [f"avoids {', '.join(found.faults[:_NAMES_SHOWN])}"] * bool(found.faults)
    gains += [f"saves an output's accuracy ({', '.join(found.losses[:_NAMES_SHOWN])})"] * bool(found.losses)
    if not gains:
        gains = ["saves time" if found.times and found.times.added_ms else "gives the NPU a head with static shapes"]
    return f"That {' and '.join(gains)}."


def _times(times: CutTimes) -> str:
    if times.together is None or times.uncut is None:
        head = "" if times.head is None else f"The head is estimated at {duration(times.head)}. "
        return f"{head}The time of the whole depends on shapes that are known only at run time."
    return f"Estimated: {duration(times.together)} when cut, {duration(times.uncut)} uncut."
