"""A run of nodes with its inputs at hand, which can be replayed as written, disturbed or altered."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from npufit.graph import Array, Graph, Node, Op, QuantParams, TensorType
from npufit.graph.constants import run_node
from npufit.graph.cutting import ancestors
from npufit.graph.op_types import MOVES, RECURRENT, RELABELS, WEIGHTED
from npufit.graph.operators import is_qdq_node
from npufit.graph.runtime import CpuSession, RunError, ir_version_for
from npufit.numerics.precision import in_real_numbers, stated_params

Arguments = list[Array | None]  # a node's inputs, then the tensors that its bodies capture
Step = Callable[[Node, Arguments], list[Array]]

# Devices look these up in a table or approximate them.
TABLES = RECURRENT | {
    *("Sigmoid", "Tanh", "Erf", "Gelu", "Exp", "Log", "Sqrt", "Reciprocal", "Pow", "Sin", "Cos", "Tan", "Atan", "Elu"),
    *("Selu", "Celu", "Mish", "Softplus", "Softsign", "Swish", "HardSwish", "HardSigmoid", "Softmax", "LogSoftmax"),
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization", "LpNormalization"),
    *("LRN", "ReduceL2", "ReduceLogSumExp", "GridSample", "Attention"),
}
# What a compiler folds into the operator before.
FOLDED = frozenset({"Relu", "Clip", "LeakyRelu", "PRelu", "BatchNormalization", "Cast"})
MAY_BE_EXACT = MOVES | FOLDED | {"Concat", "Pad", "Resize"}  # in any precision, so they speak against none
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Neg"})
# A small change of the input can flip the result of these.
_JUMPS = frozenset(
    {
        *("ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression", "NonZero", "Unique", "Floor", "Ceil", "Round"),
        *("Sign", "Mod", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "ThresholdedRelu", "Shrink"),
        *("DynamicQuantizeLinear", "QuantizeLinear", "If", "Loop"),
    }
)


@dataclass(frozen=True)
class Run:
    """The nodes that compute `tensor` from `inputs`: one layer, a fused group, or a whole model."""

    graph: Graph
    nodes: list[Node]  # in running order
    inputs: Mapping[str, Array]
    tensor: str
    peaks: Mapping[str, float] = field(default_factory=dict)  # of the plain reference: a guess at calibrated ranges
    floors: Mapping[str, float] = field(default_factory=dict)  # its lowest values
    steps: Mapping[str, float] = field(default_factory=dict)  # of the tensors that the device holds on a known grid
    fitted: frozenset[str] = frozenset()  # inputs whose scale had to be estimated
    reads_shown: bool = True  # False when the device may compute on finer values than those that it shows

    @cached_property
    def ops(self) -> list[Op]:
        """Its operators. A lone Q or DQ counts as one."""
        nodes = [node for node in self.nodes if not is_qdq_node(self.graph, node)] or self.nodes
        return [self.graph.op(node) for node in nodes]

    @cached_property
    def quant(self) -> QuantParams | None:
        """The quantisation parameters that the model states for the result."""
        return stated_params(self.graph, self.tensor)

    @property
    def lead(self) -> Op:
        """The operator that a fused group is known by."""
        return max(self.ops, key=_prominence)

    def replay(self, step: Step | None = None) -> Array:
        """The result, with each node run by `step` if there is one. Raises RunError when a node cannot be run."""
        graph, values = self.graph, dict(self.inputs)
        last_reader = {name: node for node in self.nodes for name in node.reads}
        for node in self.nodes:
            arguments = arguments_of(graph, node, values)
            results = step(node, arguments) if step else execute(graph, node, arguments)
            for name, result in zip(filter(None, node.outputs), results):
                values.setdefault(name, result)
            for name in node.reads:
                if last_reader[name] is node:
                    values.pop(name, None)
        return values[self.tensor]

    def try_replay(self, shape: tuple[int, ...], step: Step | None = None) -> Array | None:
        """The result in real numbers, or None when the replay fails or does not give that `shape`."""
        try:
            result = in_real_numbers(self.replay(step), self.quant)
        except RunError:
            return None
        return result if result.shape == shape else None


def nodes_to(graph: Graph, tensor: str) -> list[Node]:
    """The nodes that compute `tensor` from the graph's inputs and its other constants."""
    return ancestors(graph, [tensor], graph.constants - {tensor})


def run_to(graph: Graph, tensor: str, feeds: Mapping[str, Array]) -> Run:
    nodes = nodes_to(graph, tensor)
    inputs = {name: np.asarray(feeds[name]) for node in nodes for name in node.reads if name in graph.inputs}
    return Run(graph, nodes, inputs, tensor)


def jumps(op: Op) -> bool:
    """Whether a small change of its input can flip its result."""
    if op.type == "Cast":
        source, result = op.inputs[0].type.dtype, op.output.type.dtype
        return source is not None and result is not None and source.kind == "f" and result.kind != "f"
    if op.type == "MaxPool":
        return len(op.outputs) > 1
    is_exact = not op.node.captures and all(tensor.type.dtype in ("int32", "int64", "bool") for tensor in op.inputs)
    return op.type in _JUMPS and not is_exact and not is_qdq_node(op.graph, op.node)


def arguments_of(graph: Graph, node: Node, values: Mapping[str, Array]) -> Arguments:
    return [
        None if not name else graph.value(name) if name in graph.constants else values[name]
        for name in node.inputs + node.captures
    ]


def execute(graph: Graph, node: Node, arguments: Arguments) -> list[Array]:
    """One node on ONNX Runtime. Raises RunError when it cannot."""
    has_sequences = "Sequence" in node.op or any(graph.type(name).container for name in node.reads + node.outputs)
    if not node.captures and not has_sequences:
        return run_node(node, arguments, graph.opsets)
    feeds = {name: value for name, value in zip(node.inputs + node.captures, arguments) if value is not None}
    return CpuSession(node_model(graph, node, feeds)).run(list(filter(None, node.outputs)), feeds)


def node_model(graph: Graph, node: Node, feeds: Mapping[str, Array]) -> onnx.ModelProto:
    inputs = [
        helper.make_value_info(
            name, (TensorType.of_array(value) if isinstance(value, np.ndarray) else graph.type(name)).to_proto()
        )
        for name, value in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    return onnx.ModelProto(
        graph=helper.make_graph([node.to_proto()], "node", inputs, outputs),
        opset_import=[helper.make_opsetid(*opset) for opset in graph.opsets.items()],
        ir_version=ir_version_for(graph.opset),
    )


def _prominence(op: Op) -> int:
    ranks = ((RELABELS, 0), (FOLDED, 1), ({"Pad", "Transpose"}, 2), (ARITHMETIC, 3), (MOVES, 4), (WEIGHTED, 6))
    return next((rank for types, rank in ranks if op.type in types), 5)
