"""Turns a prediction into the result of `check`: each node with its findings, the partitions and the two answers."""

from collections import Counter
from collections.abc import Sequence

from npufit.estimation import Costs, Estimate, estimate, itemize
from npufit.graph import Graph, Node
from npufit.graph.features.files import file_op
from npufit.graph.features.paths import model_reader
from npufit.graph.work import operations, stored_bytes
from npufit.prediction.findings import Explainer, memory_findings
from npufit.prediction.holders import onto_branch_holders, onto_file_operators
from npufit.prediction.judge import Judge
from npufit.prediction.per_tensor import has_channel_scales, with_single_scales
from npufit.prediction.prediction import Prediction, all_verdicts, as_imported, predict
from npufit.prediction.result import CheckResult, Crossing, Finding, NodeResult, Subgraph, UnitUse, set_answers
from npufit.prediction.verdict import Verdict
from npufit.rules.schema import Placement
from npufit.rules.target import Target

_WORTH_QUANTIZING_AGAIN = 1.1  # times as fast


def check(graph: Graph, target: Target) -> CheckResult:
    return onto_file_operators(graph, check_nodes(graph, target))


def check_nodes(graph: Graph, target: Target) -> CheckResult:
    """With an entry for each of the graph's nodes, also where the user's file has other operators."""
    graph = graph.as_in_file()
    judge = Judge(target, graph)
    imported = as_imported(graph, judge)
    result = _check(imported.graph, Judge(target, imported.graph) if imported.count else judge)
    if imported.count:
        onto_branch_holders(graph, imported, result)
    set_answers(result)
    on_gpu = (node for node, one in zip(graph.nodes, result.nodes) if one.placement == "gpu" and not one.wrapper)
    if not target.scheme.per_channel and any(has_channel_scales(graph.op(node)) for node in on_gpu):
        other, ms = estimate_of(with_single_scales(graph), target), result.estimate.ms
        if ms and other.ms and other.ms * _WORTH_QUANTIZING_AGAIN < ms:
            result.per_tensor_estimate = other
    return result


def estimate_of(graph: Graph, target: Target) -> Estimate:
    """The `estimate` of `check`, without the cost of explaining findings."""
    graph = as_imported(graph.as_in_file(), Judge(target, graph)).graph
    prediction = predict(graph, Judge(target, graph))
    return estimate_prediction(graph, prediction, Costs(target), all_on_cpu=_all_on_cpu(prediction))


def estimate_prediction(graph: Graph, prediction: Prediction, costs: Costs, *, all_on_cpu: bool) -> Estimate:
    verdicts = all_verdicts(graph, prediction, merges_duplicates=costs.target.partitioning.merges_duplicates)
    if all_on_cpu:
        return estimate(graph, dict.fromkeys(verdicts, "cpu"), [], costs)
    placements = {node: verdict.placement for node, verdict in verdicts.items()}
    return estimate(graph, placements, prediction.partitions, costs)


def estimate_nodes(graph: Graph, nodes: Sequence[NodeResult], groups: Sequence[list[Node]], target: Target) -> Estimate:
    """Estimates the model as `nodes` place it, and gives each of them its time."""
    placements = {node: one.placement for node, one in zip(graph.nodes, nodes)}
    whole, times = itemize(graph, placements, groups, Costs(target))
    for node, one in zip(graph.nodes, nodes):
        one.ms = times.get(node, 0.0)
    return whole


def _all_on_cpu(prediction: Prediction) -> bool:
    return any(rule.placement == "cpu" and rule.fails for rule in prediction.model_rules)


def _check(graph: Graph, judge: Judge) -> CheckResult:
    target, prediction, explainer = judge.target, predict(graph, judge), Explainer(graph, judge)
    verdicts = all_verdicts(graph, prediction, merges_duplicates=target.partitioning.merges_duplicates)
    all_on_cpu = _all_on_cpu(prediction)
    # `fix` goes by the prediction, which keeps the defects that a node meets once the model is offloaded.
    shown = {node: verdict.on_cpu() for node, verdict in verdicts.items()} if all_on_cpu else verdicts
    groups = [] if all_on_cpu else prediction.partitions
    group_of = {node: index for index, group in enumerate(groups) for node in group}

    findings: dict[Node, list[Finding]] = {}
    for node in prediction.verdicts:
        findings[node] = explainer.findings(shown[node].sites, graph.op(node))
        for part in graph.op(node).nodes if verdicts[node].placement == "cpu" else ():
            if part is not node and verdicts[part].placement == "cpu":
                findings.setdefault(part, [one for one in findings[node] if one.kind == "fallback" and one.fails][:1])

    nodes = []
    for node, verdict in verdicts.items():
        is_moved = all_on_cpu and verdict.placement != "cpu" and not graph.is_constant(node)
        nodes.append(
            NodeResult(
                name=graph.source.given_names.get(node.name, node.name),
                op=file_op(graph.op(node)) if graph.shown_file else node.op,
                placement="cpu" if is_moved else verdict.placement,
                findings=findings.get(node, []),
                output=next(filter(None, node.outputs)),
                partition=group_of.get(node),
                wrapper=node not in prediction.verdicts and node.op != "Constant",
                placement_once_cured=verdict.placement if all_on_cpu else None,
                undecided=[rule.id for rule in shown[node].undecided],
                undecided_defect=any(rule.kind != "fallback" for rule in shown[node].undecided),
                units={} if is_moved else _units(verdict),
                findings_on_npu=explainer.findings(dormant, graph.op(node)) if (dormant := shown[node].dormant) else [],
            )
        )

    shares, subgraphs = divide_compute(graph, nodes, groups)
    model_findings = [explainer.finding(rule, None) for rule in prediction.model_rules if rule.kind]
    whole = estimate_nodes(graph, nodes, groups, target)
    model_findings += memory_findings(whole, target)
    uses = sum((Counter(node.units) for node in nodes if node.units), Counter[str]())
    on_chip = target.device.units if target.device else {}
    return CheckResult(
        target=target.name,
        sdk=target.sdk,
        firmware=target.firmware or None,
        precision=target.precision,
        partitions=len(groups),
        compute_share=shares,
        estimate=whole,
        findings=model_findings,
        nodes=nodes,
        subgraphs=subgraphs,
        units={unit: UnitUse(count, on_chip.get(unit)) for unit, count in uses.items()},
        notes=_notes(graph, target),
    )


def _units(verdict: Verdict) -> dict[str, int]:
    counted = [rule.units for rule in verdict.own if rule.units]
    return counted[0] if counted and verdict.placement in ("npu", "hybrid") else {}


def divide_compute(
    graph: Graph, nodes: Sequence[NodeResult], groups: Sequence[list[Node]]
) -> tuple[dict[Placement, float], list[Subgraph]]:
    """The share of the compute that each placement has, and each of the `groups` with its own share."""
    work = {op.node: operations(op) for op in graph.ops()}
    total = sum(work.values()) or 1
    by_placement: Counter[Placement] = Counter()
    for node, result in zip(graph.nodes, nodes):
        if node in work:
            by_placement[result.placement] += work[node]
    shares = {placement: amount / total for placement, amount in by_placement.most_common() if amount}
    return shares, [_subgraph(graph, group, sum(work.get(node, 0) for node in group) / total) for group in groups]


def _subgraph(graph: Graph, group: list[Node], share: float) -> Subgraph:
    inside = set(group)
    entering, leaving = {}, {}
    for op in map(graph.op, group):
        for tensor in op.variables:
            if graph.producers.get(root := tensor.root) not in inside:
                entering[root] = Crossing(root, stored_bytes(tensor))
        for tensor in op.outputs:
            if tensor.is_graph_output or any(reader.node not in inside for reader in tensor.consumers):
                leaving[tensor.name] = Crossing(tensor.name, stored_bytes(tensor))
    return Subgraph([node.name for node in group], share, list(entering.values()), list(leaving.values()))


def _notes(graph: Graph, target: Target) -> list[str]:
    notes = [*target.notes, *graph.source.notes]
    if any(profile.unfinished for profile in target.profiles):
        notes.append("A profile is of an unfinished probe, so faults may be missed. Run that probe again to go on.")
    for name in graph.source.dynamic_inputs:
        if graph.inputs[name].shape is None:
            notes.append(f"Input {name!r} has a dynamic shape, so many rules cannot be decided. Pin it with --shape.")
        else:
            notes.append(f"The symbolic batch of input {name!r} counts as 1.")
    if graph.source.pinned_inputs:
        notes.append("--shape pins the inputs for this prediction only; `npufit fix` writes a model that has them.")
    family, quantized, caveat = target.family, target.quantized_note, target.family.caveat
    if file := graph.shown_file:
        quantized = family.quantized_models.notes_by_format.get(file.format, "")
        caveat = family.caveats_by_format.get(file.format, caveat)
        if target.name and file.format not in family.formats:
            caveat = (
                f"The rules for {target.name} are those of a toolchain that reads no {file.title} file, so nothing is "
                "predicted. `npufit fix` writes the model as ONNX, and checks that."
            )
    if quantized and model_reader("model.quantized")(graph):
        notes.append(quantized)
    return [*notes, caveat] if caveat else notes
