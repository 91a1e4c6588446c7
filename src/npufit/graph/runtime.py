"""The one place that starts ONNX Runtime."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import onnx

from npufit.graph.node import all_nodes
from npufit.graph.op_types import RECURRENT
from npufit.graph.versions import change_of_meaning, defined_since

# Telemetry is on by default, and this is read when the library loads. Child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# The lowest IR version that can hold each opset; vendors' importers refuse newer ones than they know.
_IR_SINCE_OPSET = ((25, 13), (24, 12), (23, 11), (21, 10), (19, 9), (15, 8), (12, 7), (11, 6), (10, 5), (0, 4))
NEWEST_RUNNABLE_OPSET = 28
NEWEST_RUNNABLE_IR = 14


class RunError(Exception):
    """ONNX Runtime cannot load or run a graph."""

    def __init__(self, message: str) -> None:
        super().__init__("there is not enough memory" if "bad_alloc" in message else message)


class NoKernelError(RunError):
    """The graph may be valid, but this ONNX Runtime does not know one of its operators as it is defined."""


def ir_version_for(opset: int) -> int:
    return next(version for since, version in _IR_SINCE_OPSET if opset >= since)


def newest_opset_for(ir_version: int) -> int:
    return max(opset for opset in range(NEWEST_RUNNABLE_OPSET + 1) if ir_version_for(opset) <= ir_version)


@cache
def operator_names(domain: str | None = None) -> set[str]:
    """ONNX's operators and ONNX Runtime's own."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return {schema.name for schema in get_all_operator_schema() if domain in (None, schema.domain)}


class CpuSession:
    """A model on the CPU exactly as written: the optimiser merges Q/DQ pairs and so changes results."""

    def __init__(self, model: onnx.ModelProto, *, threads: int = 1) -> None:
        import onnxruntime

        onnxruntime.set_default_logger_severity(4)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model = _at_runnable_opset(model)
        model.ir_version = min(model.ir_version, NEWEST_RUNNABLE_IR)
        if any(map(_is_batch_first, model.graph.node)):
            _put_steps_first(model.graph)
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # its exceptions share no base class
            raise RunError(str(error)) from error

    def run(self, outputs: list[str], feeds: dict[str, Any]) -> list[Any]:
        try:
            return list(self._session.run(outputs, feeds))
        except Exception as error:
            raise RunError(str(error)) from error


def _at_runnable_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with each operator that is newer than ONNX Runtime spelt out, by ONNX's own function for it."""
    opset = next((one.version for one in model.opset_import if not one.domain), 0)
    if opset <= NEWEST_RUNNABLE_OPSET:
        return model
    import onnx.inliner

    def newer(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
        standard = (node for node in all_nodes(nodes) if not node.domain)
        return [node for node in standard if (defined_since(node.op_type, "", opset) or 0) > NEWEST_RUNNABLE_OPSET]

    if names := {("", node.op_type) for node in newer(model.graph.node)}:
        # A function may depend on its operands' types, and the inliner does not look at the weights for them.
        model.graph.value_info.extend(
            onnx.helper.make_tensor_value_info(one.name, one.data_type, one.dims) for one in model.graph.initializer
        )
        with suppress(RuntimeError, onnx.checker.ValidationError):  # what is left is judged below
            model = onnx.inliner.inline_selected_functions(model, sorted(names), inline_schema_functions=True)
    for node in newer([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        if not onnx.defs.has(node.op_type, NEWEST_RUNNABLE_OPSET):
            raise NoKernelError(f"ONNX Runtime has no {node.op_type}")
        if change := change_of_meaning(node, opset, NEWEST_RUNNABLE_OPSET):
            raise NoKernelError(f"ONNX Runtime runs no opset above {NEWEST_RUNNABLE_OPSET}, and {change}")
    for entry in (*model.opset_import, *(one for function in model.functions for one in function.opset_import)):
        if not entry.domain:
            entry.version = min(entry.version, NEWEST_RUNNABLE_OPSET)
    return model


def _is_batch_first(node: onnx.NodeProto) -> bool:
    return node.op_type in RECURRENT and any(one.name == "layout" and one.i for one in node.attribute)


def _put_steps_first(graph: onnx.GraphProto) -> None:
    """Restates each recurrent layer with layout 1, which ONNX Runtime refuses, as layout 0 between Transposes."""
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        if not _is_batch_first(node):
            continue
        next(one for one in node.attribute if one.name == "layout").i = 0
        before, after = [], []
        for slot, name in enumerate(node.input):
            if name and slot in (0, 5, 6):  # the sequence and the initial states
                node.input[slot] = f"npufit/steps_first/{place}/in{slot}"
                before.append(onnx.helper.make_node("Transpose", [name], [node.input[slot]], perm=(1, 0, 2)))
        for slot, name in enumerate(node.output):
            if name:
                node.output[slot] = f"npufit/steps_first/{place}/out{slot}"
                perm = (1, 0, 2) if slot else (2, 0, 1, 3)
                after.append(onnx.helper.make_node("Transpose", [node.output[slot]], [name], perm=perm))
        for transpose in after:
            graph.node.insert(place + 1, transpose)
        for transpose in before:
            graph.node.insert(place, transpose)
