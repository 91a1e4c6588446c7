"""Lays the toolchain's word over the prediction. What it does not speak of stays predicted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import UNSET, structs
from msgspec.structs import asdict

from npufit.confirmation import findings
from npufit.confirmation.result import ConfirmedNode, ConfirmedResult, Disagreement, Predicted
from npufit.confirmation.timing import use_measured_times
from npufit.graph import Graph, Node
from npufit.graph.bodies import is_decided
from npufit.graph.features import reader
from npufit.graph.op_types import COPIES
from npufit.numerics.data.names import TensorNames
from npufit.prediction.check import divide_compute, estimate_nodes
from npufit.prediction.conditions import Clause
from npufit.prediction.findings import memory_findings
from npufit.prediction.holders import onto_file_operators
from npufit.prediction.partitions import partition
from npufit.prediction.result import (
    CheckResult,
    Finding,
    NodeResult,
    Rightness,
    Wholeness,
    all_findings,
    rightness,
    set_answers,
    wholeness,
)
from npufit.rules.schema import Placement
from npufit.rules.target import Target
from npufit.toolchain.build import BuildReport, BuildStep, Located, Message, Placed

_WHERE = {"npu": "on the NPU", "cpu": "on the CPU", "gpu": "on the GPU", "hybrid": "hybrid", "folded": "folded away"}
# What a build that went well disproves. An emulator never clears a defect that was seen only on boards.
_DISPROVED_BY = {"compiler": ("compiler",)} | dict.fromkeys(
    ("simulator", "emulator", "board"), ("compiler", "emulator")
)
_TIDIED = "The toolchain got the model with its shapes pinned and stored, so findings about your own file still stand."
_MOST_ADDED_WORDS = 4


def predicted_placements(graph: Graph, predicted: CheckResult) -> dict[str, Placement]:
    return {node.name: result.placement for node, result in zip(graph.nodes, predicted.nodes)}


def _differ(predicted: Placement, real: Placement) -> bool:
    """Whether a node was fused away or ran on the accelerator makes no difference to the user."""
    both = {predicted, real}
    return len(both) > 1 and "unknown" not in both and ("cpu" in both or "folded" not in both)


class Merger:
    def __init__(
        self, graph: Graph, target: Target, predicted: CheckResult, build: BuildReport, located: Located
    ) -> None:
        self.graph, self.target, self.predicted, self.build, self.located = graph, target, predicted, build, located
        answers = Predicted(predicted.whole, predicted.right, predicted.partitions)
        self.result = ConfirmedResult(**asdict(predicted), predicted=answers, toolchain=build, disagreements=[])
        self.result.findings, self.result.notes = list(predicted.findings), [*build.notes, *predicted.notes]
        self._causes: dict[tuple[object, ...], Disagreement] = {}
        self._placed = {name: one for name, one in located.nodes.items() if one.placement != "unknown"}
        self._follow_file_operators()
        self._is_offloaded = self._shows_offloading()
        target = replace(target, precision=predicted.precision)
        self._seen_on = {
            rule.id: rule.seen_on or "anywhere" for rule in target.rules
        }  # the toolchain's own ids are not here
        self._npu_only = {rule.id for rule in target.rules if rule.only_on_npu}
        # A profile need not say so, since the toolchain's word on the placement is at hand.
        self._npu_only.update(one.id for one in target.profile_rules if one.kind != "crash" or one.seen_on == "board")
        self.nodes = {node.name: self._node(node, result) for node, result in zip(graph.nodes, predicted.nodes)}
        self.result.nodes = list(self.nodes.values())

    def merge(self, extra: Sequence[Finding] = (), *, was_tidied: bool = False) -> ConfirmedResult:
        """`was_tidied`: the toolchain saw the model with shapes that the user's file lacks."""
        result, build = self.result, self.build
        self._follow_qdq_nodes()
        self._add_costs()
        self._add_doubts()
        self._add_messages()
        result.findings += [*extra, *findings.from_accuracy(build), *findings.housekeeping(build)]
        self._drop_disproved(was_tidied)
        self._count_partitions()
        self._estimate_again()
        result.disagreements += self._causes.values()
        if self._placed or build.built or build.counts or build.accuracy or build.messages:
            result.claim = "confirmed"
        conclude(result)
        return onto_file_operators(self.graph, result)

    def _shows_offloading(self) -> bool:
        """A DMA that only moves data between operators on the CPU is no sign that the NPU took the model."""
        placed = [(self.graph.node(name), one.placement) for name, one in self._placed.items()]
        helped = [node for node, placement in placed if placement not in ("cpu", "folded")]
        only_moves = all(node and node.op in (*COPIES, "Concat", "Pad") for node in helped)
        if helped and only_moves and any(placement == "cpu" for _, placement in placed):
            return False
        return bool(helped or self.build.counts.get("npu"))

    def _follow_file_operators(self) -> None:
        """What the vendor says of one of our nodes holds for the others of the same operator in the user's file."""
        for operator in self.graph.shown_file.operators if self.graph.shown_file else ():
            stated = [self._placed[name] for name in operator.nodes if name in self._placed]
            if on_cpu := next((one for one in stated if one.placement == "cpu"), None):
                self._placed |= dict.fromkeys(operator.nodes, on_cpu)
            elif stated:
                self._placed |= {name: stated[0] for name in operator.nodes if name not in self._placed}

    def _node(self, node: Node, result: NodeResult) -> ConfirmedNode:
        placed = self._placed.get(node.name)
        # A model that is offloaded at all has not met the fault that would keep all of it on the CPU.
        expected = (result.placement_once_cured if self._is_offloaded else None) or result.placement
        merged = ConfirmedNode(
            **asdict(result),
            predicted=result.placement,
            confirmed=placed.placement if placed else None,
            basis=placed.basis if placed else None,
            reason=placed.reason if placed else "",
        )
        merged.placement, merged.findings = expected, list(result.findings)
        merged.placement_once_cured = None if self._is_offloaded else merged.placement_once_cured
        is_free = expected == "folded" or self.graph.is_constant(node)
        if placed and not (is_free and placed.placement == "npu" and expected != "cpu"):
            self._move(merged, placed, is_inlined=is_decided(self.graph, node))
        if merged.placement != "cpu":
            merged.findings, merged.findings_on_npu = merged.findings + merged.findings_on_npu, []
        return merged

    def _move(self, node: ConfirmedNode, placed: Placed, *, is_inlined: bool) -> None:
        """`is_inlined`: an If whose branch may be partly on the NPU, although the If counts as on the CPU."""
        expected, node.placement = node.placement, placed.placement
        if placed.placement == "cpu":
            # The NPU's defects do not touch a node that it never sees, but the importer's crashes may.
            spared = [
                one
                for one in node.findings
                if one.kind != "fallback"
                and (one.rule in self._npu_only or one.kind == "slow" if one.inner is UNSET else not is_inlined)
            ]
            node.findings = [one for one in node.findings if one not in spared]
            node.findings_on_npu = node.findings_on_npu + spared
            if not any(one.kind == "fallback" and one.fails for one in node.findings):
                node.findings = [one for one in node.findings if one.kind != "fallback"]
                node.findings.insert(0, findings.fallback(self.build, placed))
            node.units, refuted = {}, []
        else:
            refuted = [one for one in node.findings if one.kind == "fallback"]
            if expected in ("gpu", "hybrid") and placed.placement == "npu":
                refuted += [one for one in node.findings if one.kind == "slow"]
            node.findings = [one for one in node.findings if one not in refuted]
        if _differ(expected, placed.placement) and not node.wrapper:
            hedge = "probably " if placed.basis == "likely" else ""
            # Where nothing at all is offloaded, the cause is one and lies in no operator.
            subject = node.op if self._is_offloaded or self.build.partitions != 0 else "Nothing is offloaded"
            message = f"{subject}: predicted {_WHERE[expected]}, {hedge}really {_WHERE[placed.placement]}."
            self._disagree(node.name, message, [one.rule for one in refuted])

    def _follow_qdq_nodes(self) -> None:
        """A Q or DQ node that the vendor does not list leaves the CPU when its operator does."""
        needed = {part.name for op in self.graph.ops() if self.nodes[op.name].placement == "cpu" for part in op.nodes}
        for name, node in self.nodes.items():
            if node.wrapper and node.placement == "cpu" and name not in needed:
                if node.confirmed is None and any(one.kind == "fallback" for one in node.findings):
                    node.placement, node.findings = "folded", []
                elif node.confirmed == "cpu":
                    node.wrapper = False  # it is CPU work in its own right

    def _add_costs(self) -> None:
        steps: dict[str, list[BuildStep]] = defaultdict(list)
        for step in self.build.steps:
            for name in step.nodes[:1]:
                steps[name].append(step)
        for name, own in steps.items():
            node = self.nodes[name]
            node.steps = [step.label for step in own if step.label not in (step.name, f"a {step.op}")]
            times = [step.milliseconds for step in own if step.milliseconds is not None]
            node.milliseconds = round(sum(times), 6) if times else None
            node.cycles = sum(step.cycles or 0 for step in own) or None

    def _add_doubts(self) -> None:
        self.result.findings += findings.unnamed_fallback(self.build, self.located.doubts)
        for doubt in self.located.doubts if self.predicted.target else ():
            expected = sum(self.nodes[name].placement == doubt.placement for name in doubt.candidates)
            if expected != doubt.count:
                what = f"Unnamed {doubt.op or 'operators'} {_WHERE[doubt.placement]}"
                self._disagree(None, f"{what}: predicted {expected}, really {doubt.count}.")

    def _add_messages(self) -> None:
        if not self.build.messages:
            return
        names = TensorNames(self.graph)
        for message in self.build.messages:
            suspects = [] if message.setup else _blame(self.graph, message, self.nodes, names)
            if message.kind is None:
                continue
            is_refusal = message.kind == "fallback" and message.evidence != "inferred"  # it stays on the model
            finding = findings.from_message(message, suspects or (message.nodes if is_refusal else []))
            if not message.nodes or message.kind == "fallback":
                self.result.findings.append(finding)
                continue
            for node in map(self.nodes.__getitem__, message.nodes):
                if node.confirmed != "cpu" or message.kind == "crash":
                    node.findings.append(finding)
                    node.wrapper = False

    def _drop_disproved(self, was_tidied: bool) -> None:
        shown = (one for one in all_findings(self.result) if one.rule not in self._seen_on)
        has_failed = any(one.kind == "crash" and one.fails for one in shown) or self.build.blames_setup
        cleared = _DISPROVED_BY.get(self.build.platform, ()) if self.build.built and not has_failed else ()

        def is_disproved(finding: Finding) -> bool:
            return finding.kind == "crash" and self._seen_on.get(finding.rule) in cleared

        for node in self.nodes.values():
            self._drop(node.name, node.findings, [one for one in node.findings if is_disproved(one)])
        about_file = [
            one
            for one in self.predicted.findings
            if is_disproved(one) or (one.kind == "fallback" and self._is_offloaded)
        ]
        if was_tidied and about_file:
            self.result.notes.insert(0, _TIDIED)
        else:
            self._drop(None, self.result.findings, about_file)

    def _drop(self, node: str | None, held: list[Finding], disproved: list[Finding]) -> None:
        for finding in disproved:
            held.remove(finding)
            if finding.fails:
                self._disagree(node, f"A {finding.kind} was predicted, and did not happen.", [finding.rule])

    def _disagree(self, node: str | None, message: str, rules: Sequence[str] = ()) -> None:
        """Notes a disagreement. Those that say the same of several nodes become one."""
        rules = list(dict.fromkeys(rules))
        first = self._causes.setdefault((node is None, message, *rules), Disagreement(node, message, rules))
        first.nodes += [node] if node else []

    def _count_partitions(self) -> None:
        """Divides the compute again, now that the nodes have their real placement. The vendor's count outranks ours."""
        result, stated, groups = self.result, self.build.partitions, self._groups()
        result.partitions = len(groups) if stated is None else stated
        if result.target and stated not in (None, self.predicted.partitions):
            message = f"NPU partitions: predicted {self.predicted.partitions}, really {stated}."
            result.disagreements.append(Disagreement(None, message))
        groups = groups if len(groups) == result.partitions else []
        group_of = {node.name: index for index, group in enumerate(groups) for node in group}
        for name, node in self.nodes.items():
            node.partition = group_of.get(name)
        result.compute_share, result.subgraphs = divide_compute(self.graph, result.nodes, groups)
        if stated and stated > 1 and wholeness(result) != "fallback":
            result.findings.append(findings.split(self.build))

    def _estimate_again(self) -> None:
        """For the placement that was confirmed. Times from a board then take the estimate's place."""
        result, before = self.result, self.predicted
        target = replace(self.target, precision=before.precision)
        stated = memory_findings(before.estimate, target)
        is_moved = any(old.placement != new.placement for old, new in zip(before.nodes, result.nodes))
        if is_moved or result.partitions != before.partitions:
            result.estimate = estimate_nodes(self.graph, result.nodes, [[]] * result.partitions, target)
        if (
            result.estimate.fits is False and self.build.built and not self.build.shows_crash
        ):  # the board has other memories
            result.estimate = structs.replace(result.estimate, fits=None, excess_bytes=0)
        use_measured_times(result, target.performance.counter_ghz)
        result.findings = [one for one in result.findings if one not in stated]
        result.findings += memory_findings(result.estimate, target)

    def _groups(self) -> list[list[Node]]:
        """The subgraphs as the vendor lists them, or else as they follow from the placements."""
        graph, operators = self.graph, {op.name: op.node for op in self.graph.ops()}
        if self.located.groups is not None:
            return [[operators[name] for name in group if name in operators] for group in self.located.groups]
        judged = (node for node in graph.nodes if node.name in operators or graph.is_constant(node))
        on_cpu = {node for node in judged if self.nodes[node.name].placement == "cpu"}
        return partition(graph, on_cpu, self.target.partitioning_of(graph.format)).groups


def _blame(graph: Graph, message: Message, results: Mapping[str, NodeResult], names: TensorNames) -> list[str]:
    """Sets `message.nodes` where the message or our rules single them out. Otherwise returns the suspects."""
    named = (node for subject in message.subjects for node in _named(graph, names, subject))
    message.nodes = list(dict.fromkeys(named))
    if message.nodes:
        return []
    fits = Clause(message.when, reader, message.id)
    ops = [op for op in graph.ops() if op.type in message.ops or not message.ops]
    ops = [op for op in ops if message.kind != "wrong-result" or results[op.name].placement != "cpu"]
    suspects = [op.name for op in ops if fits(op) is not False]
    foreseen = [name for name in suspects if any(one.kind == message.kind for one in results[name].findings)]
    if not message.ops:
        return foreseen if message.kind == "crash" else []
    if foreseen or message.when or len(suspects) == 1:
        message.nodes = foreseen or suspects
        return []
    return suspects


def _named(graph: Graph, names: TensorNames, subject: str) -> list[str]:
    """A subject is a node, a tensor or an operator type. Importers add words to the names of what they derive."""
    if graph.node(subject):
        return [subject]
    stem = subject
    for _ in range(_MOST_ADDED_WORDS):
        if (tensor := names.find(stem)) and tensor in graph.producers:
            return [graph.producers[tensor].name]
        stem = stem.rpartition("_")[0] or stem
    return [node.name for node in graph.nodes if node.op == subject] if subject.isalpha() else []


def conclude(result: ConfirmedResult) -> None:
    """Sets `whole` and `right` from the findings, and from how far the toolchain got."""
    set_answers(result, _wholeness(result), _rightness(result))


def _wholeness(result: ConfirmedResult) -> Wholeness:
    placed, build = wholeness(result), result.toolchain
    if placed not in ("on-npu", "unknown"):
        return placed
    return "not-built" if build.shows_crash and not build.built else "partial-log" if build.gap else placed


def _rightness(result: ConfirmedResult) -> Rightness:
    predicted, build = rightness(result), result.toolchain
    if predicted in ("fault", "undecided"):
        return predicted
    if any(output.usable is None for output in result.outputs):
        return "not-compared"
    if build.gap or not (result.outputs or build.accuracy):
        return "not-run"
    is_doubted = any(one.kind == "wrong-result" and one.origin == "toolchain" for one in result.findings)
    is_doubted |= any(output.remark or not output.within_noise for output in result.outputs)
    return "outputs-noisy" if is_doubted else "outputs-agree"
