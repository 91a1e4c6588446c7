"""check --run and check --runner: one call of the toolchain."""

from collections.abc import Mapping
from dataclasses import replace

from npufit.check.result import CheckResult, Finding
from npufit.check.summary import check
from npufit.confirm import findings
from npufit.confirm.merge import Merger, predicted_placements
from npufit.confirm.result import ConfirmedResult, OutputCheck
from npufit.graph import Array, Graph
from npufit.graph.runtime import RunError
from npufit.numerics.noise import judge_outputs
from npufit.numerics.samples import random_inputs
from npufit.targets.schema import Precision
from npufit.targets.target import Target
from npufit.toolchains.account import Account, Located, Message, Placed
from npufit.toolchains.matching import node_called
from npufit.toolchains.messages import known_messages
from npufit.toolchains.seam import Outcome, Toolchain
from npufit.toolchains.steps import ReadOutcome

_FAILURES = {
    "refused": "The toolchain refuses the model.",
    "crash": "The toolchain crashed on the model.",
    "timeout": "The toolchain did not finish: it hangs on the model, or needs a longer --timeout.",
}
# End to end, a deep network's noise has long tails, so only an error well beyond it is proof.
_DEEP_FROM_OPERATORS, _SURE_FROM_SCORE = 12, 3
_MOST_OUTPUTS = 8


def confirm_by_run(
    graph: Graph, target: Target, toolchain: Toolchain, feeds: Mapping[str, Array] | None = None
) -> ConfirmedResult:
    """Without `feeds` the model is only built. A runner always runs it, and then gets seeded random inputs."""
    predicted = check(graph, target)
    if feeds is None and toolchain.platform == "runner":
        feeds = random_inputs(graph)
    is_run = feeds is not None and toolchain.platform != "compiler"
    outcome = toolchain(graph, feeds if is_run else None)
    account, located = _read(graph, target, predicted, outcome)
    account.tool, account.version = toolchain.name, toolchain.version
    account.platform = toolchain.platform if is_run else "compiler"
    account.built, account.files = outcome.status == "ok", []
    checks: list[OutputCheck] = []
    extra: list[Finding] = []
    if outcome.status != "ok":
        _add_failure(account, outcome)
    elif feeds is not None and is_run:
        checks, extra = _judge(graph, feeds, outcome, target.precision or toolchain.float_precision, account)
    else:
        account.notes.append("The model was built but not run. `npufit compare --run` checks its results.")
    if outcome.status == "ok" and not located.nodes:
        account.notes.append("The toolchain does not say where nodes run, so their placement is only predicted.")
    merger = Merger(graph, replace(target, precision=predicted.precision), predicted, account, located)
    result = merger.merge(extra, was_tidied=_was_tidied(graph))
    result.outputs = checks
    return result


def _read(graph: Graph, target: Target, predicted: CheckResult, outcome: Outcome) -> tuple[Account, Located]:
    if isinstance(outcome, ReadOutcome) and outcome.reading:
        account = outcome.reading.account
        located = outcome.reading.locate(graph, predicted_placements(graph, predicted))
    else:
        account, located, strangers = Account(tool="", partitions=outcome.partitions), Located(), []
        for name, placement in (outcome.placement or {}).items():
            if node := node_called(graph, name):
                located.nodes[node.name] = Placed(placement, reason=outcome.reasons.get(name, ""))
            else:
                strangers.append(name)
        if strangers:
            account.notes.append(
                f"The placement names {len(strangers)} nodes that the model lacks, such as {strangers[0]!r}."
            )
    account.messages = known_messages(outcome.log, target.family.toolchain)
    return account, located


def _add_failure(account: Account, outcome: Outcome) -> None:
    """A known message says more than the bare failure, and takes its place."""
    if not any(message.kind == "crash" and message.evidence != "inferred" for message in account.messages):
        advice = "`npufit reduce` with the same --run or --runner finds the nodes that cause it."
        meaning, source = _FAILURES[outcome.status], findings.witness(account)
        account.messages.append(
            Message(f"toolchain-{outcome.status}", outcome.message, meaning, "measured", source, "crash", advice)
        )


def _judge(
    graph: Graph, feeds: Mapping[str, Array], outcome: Outcome, precision: Precision | None, account: Account
) -> tuple[list[OutputCheck], list[Finding]]:
    try:
        verdicts = list(judge_outputs(graph, feeds, outcome.outputs, precision).values())
    except RunError as error:
        account.notes.append(f"The outputs could not be checked. {error}")
        return [], []
    checks = [OutputCheck(one.name, one.error, not one.is_wrong) for one in verdicts]
    wrong = [one for one in verdicts if one.is_wrong]
    if not wrong:
        return checks, []
    is_sure = sum(1 for _ in graph.ops()) < _DEEP_FROM_OPERATORS or any(one.score > _SURE_FROM_SCORE for one in wrong)
    message = f"Outputs differ from ONNX Runtime's by more than {wrong[0].precision} explains."
    seen = {one.name: _describe(outcome.outputs[one.name], one.error) for one in wrong[:_MOST_OUTPUTS]}
    advice = "`npufit compare` with the same --run or --runner names the first wrong node."
    return checks, [findings.wrong_output(account, message, seen, advice, is_sure=is_sure)]


def _describe(values: Array, error: float) -> str:
    if values.size > 1 and values.dtype.kind in "biuf" and values.min() == values.max():
        return f"is {values.flat[0]:g} everywhere" if values.any() else "is all zeros"
    return f"is {error:.1%} off" if error < float("inf") else "has another shape, or is not finite"


def _was_tidied(graph: Graph) -> bool:
    source = graph.source
    inner = (name for node in graph.nodes if not graph.is_constant(node) for name in node.outputs if name)
    lacks_shapes = source.stored_shapes is not None and not source.stored_shapes.issuperset(inner)
    return lacks_shapes or bool(source.pinned_inputs or source.dynamic_inputs)
