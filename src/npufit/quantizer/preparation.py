"""A raw export as a quantiser needs it: static, at an opset with scales per channel, and with its layers fused."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from npufit.errors import InputError
from npufit.graph import Graph, Op, Patch, UnknownError
from npufit.graph.features.folding import neutral_operand
from npufit.graph.features.paths import model_reader
from npufit.graph.imported import OPAQUE_DOMAIN
from npufit.quantization.scheme import OPSET_WITH_CHANNEL_SCALES, OPSET_WITH_QUANTIZE
from npufit.rewrites.candidate import Candidate, propose
from npufit.rewrites.cleanup import drop_no_ops, make_static, toward_opset
from npufit.rewrites.cleanup.folding import bypass
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import all_rewrites, require
from npufit.rules.target import Target


def refuse_unless_float(graph: Graph) -> None:
    if opaque := next((node for node in graph.nodes if node.domain == OPAQUE_DOMAIN), None):
        raise InputError(f"ONNX cannot express {opaque.op}. Cut it off with `npufit split`, and quantise the head.")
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
    """Cleans the graph up as `fix` does, and fuses what is better rounded once. Also says what was done."""
    graph, done = make_static(graph, kept)
    graph, dropped = drop_no_ops(graph, kept)
    graph, moved = toward_opset(graph, max(graph.opset, OPSET_WITH_CHANNEL_SCALES), target.release)
    done += dropped + moved
    if graph.opset < OPSET_WITH_QUANTIZE:
        raise InputError(f"Opset {graph.opset} has no QuantizeLinear, and the model {moved[0]}. Export at opset 13.")
    if unfused := unfuse_layers(graph := graph.copy(), kept):
        done.append(f"made standard operators of {unfused:,} layers that ONNX Runtime's optimiser had fused")
    if folded := fold_into_weights(graph, kept):
        done.append(f"folded {folded:,} BatchNormalization, Mul and Add nodes into the weights before them")
    if idle := drop_neutral_steps(graph, kept):
        done.append(f"removed {idle:,} nodes that add 0 or multiply by 1")
    if fused := fuse_softmaxes(graph, kept):
        done.append(f"made {fused:,} Softmax nodes of the steps that spelt them out")
    return graph, done


def unfuse_layers(graph: Graph, kept: Collection[str]) -> int:
    """ONNX Runtime's own layers have no quantised form. Changes `graph`, and counts them."""
    unfused = 0
    for rewrite in ("unfuse-conv", "unfuse-gemm", "unfuse-matmul"):
        for candidate in candidates(graph, rewrite, all_rewrites()[rewrite].ops, kept):
            graph.apply(candidate.patch)
            unfused += 1
    return unfused


def drop_neutral_steps(graph: Graph, kept: Collection[str]) -> int:
    """Removes x + 0 and x * 1, which would only round x again to another scale. Changes `graph`, and counts them."""
    steps = [op for op in graph.ops() if op.type in ("Add", "Sub", "Mul", "Div") and op.name not in kept]
    dropped = 0
    for name in [op.name for op in steps if _is_neutral(op)]:
        if (node := graph.node(name)) and (patch := bypass(graph, node)):
            graph.apply(patch)
            dropped += 1
    return dropped


def _is_neutral(op: Op) -> bool:
    with suppress(UnknownError):
        return not op.inputs[0].is_constant and neutral_operand(op)
    return False


def fuse_softmaxes(graph: Graph, kept: Collection[str]) -> int:
    """Makes one node of each spelt-out Softmax, which keeps little of its signal otherwise. Changes `graph`."""
    fused = 0
    for candidate in candidates(graph, "fuse-softmax", ("Exp",), kept):
        graph.apply(candidate.patch)
        fused += 1
    return fused


def fold_into_weights(graph: Graph, kept: Collection[str]) -> int:
    """Folds steps per channel into the layer before, which keeps its name. Changes `graph`, and counts the steps."""
    folded = 0
    for candidate in candidates(graph, "affine-into-producer", ("BatchNormalization", "Mul", "Add"), kept):
        layer, patch = candidate.covered[0].node, candidate.patch
        added = {replace(node, name=layer.name, origin=layer.origin): at for node, at in patch.added.items()}
        graph.apply(Patch(tuple(op.node for op in candidate.covered), added, patch.weights))
        folded += len(candidate.covered) - 1
    return folded


def candidates(graph: Graph, rewrite: str, types: Collection[str], kept: Collection[str]) -> Iterator[Candidate]:
    """A rewrite's candidate for each operator of these types that is still there when its turn comes."""
    for node in [op.node for op in graph.ops() if op.type in types]:
        with suppress(Declined):
            require(node in graph.positions, "an earlier candidate took it in")
            candidate = propose(all_rewrites()[rewrite], graph.op(node))
            require(not any(op.name in kept for op in candidate.covered), "it is to stay as it is")
            yield candidate
