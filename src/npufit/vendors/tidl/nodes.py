"""From what TIDL says back to the user's nodes: by name, by index, by a layer's tensor or by operator."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from npufit.graph import Graph, Node
from npufit.graph.features.files import file_op
from npufit.graph.operators import is_qdq_node
from npufit.rules.schema import Placement
from npufit.toolchain.build import (
    Basis,
    BuildReport,
    BuildStep,
    Doubt,
    Located,
    NpuLayer,
    Placed,
    first_of_length,
    node_called,
    other_model,
)
from npufit.vendors.tidl.artifacts import NET_LOG_NAME_LENGTH, RENAMED, GraphvizNode, ListedLayer

_PASSIVE_LAYERS = ("Data", "DataConvert")  # they carry a tensor that another layer or the CPU computed
_LEAST_KNOWN_SHARE = 0.2  # ONNX Runtime renames the nodes that it fuses, but not this many


def reason_of(node: GraphvizNode) -> str:
    return node.diagnosis.partition(" --")[0].rpartition(": ")[2].strip()


class Finder:
    def __init__(self, graph: Graph, build: BuildReport, predicted: Mapping[str, Placement]) -> None:
        self.graph, self.build, self.predicted = graph, build, predicted
        self.located = Located()
        # ONNX Runtime turns Constant nodes into weights before TIDL sees the graph.
        self.seen = [node for node in graph.nodes if node.op != "Constant"]
        self.by_position: list[Node | None] | None = None  # an imported file's operators, each as its first node
        if file := graph.shown_file:
            self.by_position = [graph.node(one.nodes[0]) if one.nodes else None for one in file.operators]
            self.seen = list(filter(None, self.by_position))
        self.verdicts = [step for step in build.steps if not isinstance(step, NpuLayer)]
        self.is_listed = False

    def by_name(self) -> None:
        named = [(step, node_called(self.graph, step.name)) for step in self.verdicts if step.name]
        known = [(step, node) for step, node in named if node and step.op.lower() in ("", *self._types(node))]
        if named and len(known) < _LEAST_KNOWN_SHARE * len(named):
            raise other_model(f"this one has no {named[0][0].op} node called {named[0][0].name!r}")
        for step, node in known:
            self._place(node, step, "stated")

    def by_index(self, groups: list[list[int]], names: Mapping[int, GraphvizNode], count: int | None) -> None:
        """The indices count the nodes of the graph that ONNX Runtime handed over."""
        offloaded = {index for group in groups for index in group}
        listed: Sequence[Node | None] | None
        if self.by_position is not None:
            listed, is_sure = self.by_position, True
            if max(offloaded, default=-1) >= len(listed) or len(names) not in (0, len(listed)):
                raise other_model(f"it does not count this one's {len(listed)} operators")
        elif names:
            listed, is_sure = self._listed_by_name(names), True
        else:
            highest = max(offloaded, default=-1)
            if max(highest + 1, count or 0) > len(self.graph.nodes):
                raise other_model(f"it counts more nodes than this one's {len(self.graph.nodes)}")
            count = count or (sum(self.build.counts.values()) if self.build.built else None)
            listed, is_sure = self._listed_by_count(highest, count), bool(count)
        if listed is None:
            return
        basis: Basis = "stated" if is_sure else "likely"
        for index, node in enumerate(listed):
            if node and index in offloaded:
                self.located.nodes[node.name] = Placed("npu", basis)
            elif node and self.located.nodes.get(node.name, Placed("npu")).placement != "cpu":
                self.located.nodes[node.name] = Placed("cpu", basis)
        members = ([listed[index] for index in group if index < len(listed)] for group in groups)
        self.located.groups = [[name for node in group if node for name in self._parts(node)] for group in members]
        self.is_listed = True

    def _types(self, node: Node) -> tuple[str, str]:
        """How TIDL may spell its operator."""
        name = file_op(self.graph.op(node)).lower()
        return name, f"custom_{name}"

    def _parts(self, node: Node) -> Sequence[str]:
        return self.graph.shown_file.operator_of[node.name].nodes if self.graph.shown_file else [node.name]

    def _listed_by_name(self, names: Mapping[int, GraphvizNode]) -> list[Node | None]:
        listed = [node_called(self.graph, names[at].name) if at in names else None for at in range(len(names))]
        if len(names) == len(self.seen):  # then an unnamed node is the one at its place, if the operator fits
            for at, own in enumerate(self.seen):
                if listed[at] is None and own.op == names.get(at, own).op:
                    listed[at] = own
        if sum(node is not None for node in listed) < _LEAST_KNOWN_SHARE * len(names):
            raise other_model("the nodes of graphvizInfo.txt are not in this one")
        return listed

    def _listed_by_count(self, highest: int, count: int | None) -> Sequence[Node] | None:
        """The model's nodes with or without its Constants, whichever fits. None when neither does."""
        nodes = self.graph.nodes
        if count in (None, len(self.seen), len(nodes)):
            return nodes if count == len(nodes) or highest >= len(self.seen) else self.seen
        self.build.notes.append(
            f"TIDL saw {count} nodes and the model has {len(self.seen)}, so allowedNode.txt cannot be matched. "
            "Add tempDir/graphvizInfo.txt, or compile with ORT_DISABLE_ALL."
        )
        return None

    def by_layers(self, networks: Sequence[Mapping[int, ListedLayer]]) -> None:
        """A subgraph holds the nodes that lie between its layers' tensors, the fused ones included."""
        tensors = {name: name for name in self.graph.types}
        if file := self.graph.shown_file:
            tensors |= {key: one.ours for name, one in file.tensors.items() for key in (str(one.position), name)}
        tensors = {name[-NET_LOG_NAME_LENGTH:]: ours for name, ours in tensors.items()} | tensors
        for step in self.build.steps:
            tensor = _tensor(step.tensors[0], tensors) if step.tensors else None
            if tensor in self.graph.producers and step.op not in _PASSIVE_LAYERS:
                step.nodes = [self.graph.producers[tensor].name]
        for layers in networks:
            found = {tensor for layer in layers.values() if (tensor := _tensor(layer.tensor, tensors))}
            if not found and not self.located.nodes:
                raise other_model("none of its layers is named after a tensor of this one")
            computed = {_tensor(one.tensor, tensors) for one in layers.values() if one.kind not in _PASSIVE_LAYERS}
            for node in _between(self.graph, found, {name for name in computed if name}):
                self.located.nodes.setdefault(node.name, Placed("npu", "likely"))

    def by_operator(self) -> None:
        """Up to 9.2 a denial gives only the operator, while an acceptance also gives the name."""
        unnamed: dict[str, list[BuildStep]] = defaultdict(list)
        for step in self.verdicts:
            if step.placement != "cpu" or step.name:
                continue
            # The checker's reason starts with the name of the layer.
            node = node_called(self.graph, step.reason.partition(" ")[0].rstrip(":"))
            if node and step.op.lower() in self._types(node):
                self._place(node, step, "stated")
            else:
                unnamed[step.op.lower()].append(step)
        for op, steps in unnamed.items():
            alike = [node for node in self.seen if op in self._types(node)]
            if not alike and not self.located.nodes and len(unnamed) == 1:
                raise other_model(f"this one has no {steps[0].op} node")
            named = {name for step in self.verdicts for name in step.nodes}
            left = [node for node in alike if node.name not in named and self._may_be_on_cpu(node)]
            foreseen = [node for node in left if self.predicted.get(node.name) == "cpu"]
            chosen = first_of_length(len(steps), left, foreseen)
            for node, step in zip(chosen or (), steps):
                self._place(node, step, "stated" if chosen is left else "likely")
            if chosen is None and not self.is_listed:
                self.located.doubts.append(Doubt("cpu", steps[0].op, len(steps), [node.name for node in left]))

    def finish(self) -> Located:
        located, on_cpu = self.located, self.build.counts.get("cpu")
        strangers = Counter(
            step.op for step in self.verdicts if step.placement == "cpu" and step.name and not step.nodes
        )
        located.doubts += [Doubt("cpu", op, number) for op, number in strangers.items()]
        if self.is_listed or on_cpu is None:
            return located
        denied = [name for name, one in located.nodes.items() if one.placement == "cpu"]
        missing = on_cpu - len(denied) - sum(doubt.count for doubt in located.doubts)
        rest = [node for node in self.seen if node.name not in located.nodes]
        if missing > 0:
            self._explain(missing, rest)
            return located
        doubted = {name for doubt in located.doubts for name in doubt.candidates}
        is_unsure = strangers or any(located.nodes[name].basis == "likely" for name in denied)
        basis: Basis = "likely" if is_unsure else "stated"
        located.nodes |= {node.name: Placed("npu", basis) for node in rest if node.name not in doubted}
        return located

    def _explain(self, missing: int, rest: list[Node]) -> None:
        """The totals count more nodes on the CPU than the log names."""
        located = self.located
        foreseen = [node for node in rest if self.predicted.get(node.name) == "cpu"]
        chosen = None if located.doubts else first_of_length(missing, rest, foreseen)
        if chosen is not None:
            located.nodes |= {node.name: Placed("npu", "likely") for node in rest}
            located.nodes |= {node.name: Placed("cpu", "stated" if chosen is rest else "likely") for node in chosen}
            return
        if len(rest) < missing:  # some that passed on their own were dropped with their subgraph
            located.nodes = {name: one for name, one in located.nodes.items() if one.placement == "cpu"}
        open_nodes = [node.name for node in self.seen if node.name not in located.nodes]
        located.doubts.append(Doubt("cpu", "", missing, open_nodes))

    def _may_be_on_cpu(self, node: Node) -> bool:
        return self.located.nodes.get(node.name, Placed("cpu")).placement == "cpu"

    def _place(self, node: Node, step: BuildStep, basis: Basis) -> None:
        step.nodes = [node.name]
        self.located.nodes[node.name] = Placed(step.placement, basis, step.reason)


def _tensor(name: str, tensors: Mapping[str, str]) -> str | None:
    while name not in tensors and (renamed := RENAMED.fullmatch(name)):
        name = renamed[1]
    return tensors.get(name)


def _between(graph: Graph, listed: set[str], computed: set[str]) -> list[Node]:
    reachable, inside = set(listed), []
    for node in graph.nodes:
        variables = [name for name in node.reads if name not in graph.constants]
        if variables and reachable.issuperset(variables):
            reachable.update(node.outputs)
            inside.append(node)
    needed, nodes = set(computed), []
    for node in reversed(inside):
        if needed.intersection(node.outputs):
            needed.update(name for name in node.reads if name not in listed)
            nodes.append(node)
    return [node for node in nodes if not is_qdq_node(graph, node)]
