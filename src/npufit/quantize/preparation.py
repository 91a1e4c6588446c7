"""A raw export as a quantiser needs it: static, at an opset with scales per channel, and with its layers fused."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from npufit.errors import InputError
from npufit.graph import Array, Graph, Op, Patch, Weight
from npufit.graph.features.paths import model_reader
from npufit.rewrites.cleanup import drop_no_ops, make_static, toward_opset, with_ir_version
from npufit.rewrites.registry import Declined, all_rewrites, require
from npufit.rewrites.wiring import propose
from npufit.targets.target import Target

_OPSET_WITH_CHANNEL_SCALES = 13
_OPSET_WITH_QUANTIZE = 10


def refuse_unless_float(graph: Graph) -> None:
    if model_reader("model.quantized")(graph):
        raise InputError("This model is quantised already. `npufit fix --inputs DATA` closes the gaps that it has.")
    if any(node.op == "DynamicQuantizeLinear" for node in graph.nodes):
        raise InputError("This model is quantised dynamically, which no NPU takes. Give the float model instead.")
    for name, known in graph.inputs.items():
        if known.shape is None:
            raise InputError(
                f"Input {name!r} has a dynamic shape. Pin it, for example with --shape '{name}=1x3x224x224'."
            )
    dtypes = {str(tensor.type.dtype) for op in graph.ops() for tensor in (*op.variables, *op.outputs)}
    if "float32" not in dtypes and any(node.op != "If" for node in graph.nodes):
        raise InputError("This model computes nothing in float32, which is what is quantised. Export it in float32.")


def prepare(graph: Graph, target: Target, kept: Collection[str]) -> tuple[Graph, list[str]]:
    """The graph, and what was done in words."""
    graph, done = make_static(graph)
    graph, dropped = drop_no_ops(graph, kept)
    done += dropped
    release = target.release
    opset = max(graph.opset, _OPSET_WITH_CHANNEL_SCALES)
    opset = min(opset, release.newest_opset or opset) if release else opset
    graph, moved = toward_opset(graph, opset)
    done += moved
    if graph.opset < _OPSET_WITH_QUANTIZE:
        raise InputError(f"Opset {graph.opset} has no QuantizeLinear, and the model {moved[0]}. Export at opset 13.")
    if release and release.newest_ir:
        graph = with_ir_version(graph, release.newest_ir)
    if folded := fold_into_weights(graph := graph.copy(), kept):
        done.append(f"folded {folded:,} BatchNormalization, Mul and Add nodes into the weights before them")
    if fused := fuse_softmaxes(graph, kept):
        done.append(f"made {fused:,} Softmax nodes of the steps that spelt them out")
    return graph, done


def fuse_softmaxes(graph: Graph, kept: Collection[str]) -> int:
    """Rounded step by step, a Softmax keeps little of its signal. Changes `graph`."""
    fused = 0
    for node in [op.node for op in graph.ops() if op.type == "Exp"]:
        with suppress(Declined):
            require(node in graph.positions, "an earlier Softmax took it in")
            candidate = propose(all_rewrites()["fuse-softmax"], graph.op(node))
            if not any(op.name in kept for op in candidate.covered):
                graph.apply(candidate.patch)
                fused += 1
    return fused


def fold_into_weights(graph: Graph, kept: Collection[str]) -> int:
    """Each of these steps would otherwise be rounded by itself. Changes `graph`; the layer keeps its name."""
    folded = 0
    for node in [op.node for op in graph.ops() if op.type in ("BatchNormalization", "Mul", "Add")]:
        op = graph.op(node)
        layer = op.variables[0].producer if len(op.variables) == len(op.outputs) == 1 else None
        is_foldable = (
            layer and _is_foldable(layer) and layer.only_consumer is op and not {op.name, layer.name} & {*kept}
        )
        if layer and is_foldable and (affine := _per_channel(op)):
            graph.apply(_scaled(layer, op, *affine))
            folded += 1
    return folded


def _is_foldable(layer: Op) -> bool:
    if layer.type not in ("Conv", "ConvTranspose", "Gemm") or layer.variables != [layer.inputs[0]]:
        return False
    shape = layer.output.type.shape
    return (
        shape is not None and layer.attrs.get("beta", 1) == 1 and all(b.shape == shape[1:2] for b in layer.inputs[2:])
    )


def _per_channel(op: Op) -> tuple[Array, Array] | None:
    """(a, b) such that `op` is x * a + b along the channels."""
    shape = op.variables[0].shape
    constants = [tensor.value.astype(np.float64) for tensor in op.inputs if tensor.is_constant]
    if op.output.type.shape != shape or not op.output.is_float or not all(np.isfinite(one).all() for one in constants):
        return None
    if op.type == "BatchNormalization":
        if op.inputs[0].is_constant or any(one.shape != shape[1:2] for one in constants):
            return None
        scale, bias, mean, variance = constants
        gain = scale / np.sqrt(variance + op.attrs["epsilon"])
        return gain, bias - mean * gain
    aligned = constants[0].reshape((1,) * (len(shape) - constants[0].ndim) + constants[0].shape)
    if aligned.size != aligned.shape[1]:
        return None
    value = np.broadcast_to(aligned.reshape(-1), shape[1])
    return (value, np.zeros(shape[1])) if op.type == "Mul" else (np.ones(shape[1]), value)


def _scaled(layer: Op, op: Op, gain: Array, offset: Array) -> Patch:
    graph, weight = layer.graph, layer.inputs[1].value
    if layer.type == "ConvTranspose":
        groups = layer.attrs["group"]
        scaled = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1) * gain.reshape(groups, 1, -1, 1)
    elif layer.type == "Conv" or layer.attrs["transB"]:
        scaled = weight.reshape(len(weight), -1) * gain[:, None]
    else:
        scaled = weight * gain
    bias = offset + gain * sum(tensor.value for tensor in layer.inputs[2:])
    weights = {
        graph.fresh_name(f"{layer.name}_weight"): Weight(scaled.reshape(weight.shape).astype(weight.dtype)),
        graph.fresh_name(f"{layer.name}_bias"): Weight(bias.astype(weight.dtype)),
    }
    fused = replace(layer.node, inputs=(layer.node.inputs[0], *weights), outputs=op.node.outputs)
    return Patch((layer.node, op.node), {fused: graph.positions[layer.node]}, weights)
