"""Carries the state of a probe that release 0.2.0 began over to this release.

That release knew a run by one hash of its setup and of every array of its first cases, and its quantised cases had
other scales and constants than today's. So this module keeps a copy of how it wrote them. The copy must never change.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from npufit.graph import Array, Graph, Node, Op, QuantParams, Weight
from npufit.graph.fingerprint import array_digest
from npufit.graph.op_types import MOVES
from npufit.numerics.reference import Feeds
from npufit.probing.case import Case
from npufit.probing.families import FAMILIES
from npufit.probing.measuring import ProbeState
from npufit.probing.suite import CaseSelection, Suite, spelled_choice
from npufit.quantization.parameters import bias_parameters
from npufit.quantization.scheme import OPSET_WITH_CHANNEL_SCALES, QuantScheme
from npufit.rules.target import Target
from npufit.toolchain.journal import read_versioned, write_versioned

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "InstanceNormalization", "LayerNormalization")


def released_setup(toolchain: str, target: Target, selection: CaseSelection, command: object, label: str) -> str:
    """The text by which 0.2.0 knew a setup. `command` is the runner and the tool options."""
    setting = ("0.2.0", toolchain, target.name, target.tools, target.firmware, target.precision)
    chosen = ", ".join(f"{name}={value!r}" for name, value in vars(selection).items())
    return f"({setting!r}, Selection({chosen}), {repr(command)!r}, {label!r})"


def migrate_state(
    path: Path, run: str, setup: str, cases: Sequence[Case], suite: Suite | None, tell: Callable[[str], None]
) -> None:
    """Rewrites the file as the state of `run`, if 0.2.0 saved it with this `setup` and these first `cases`."""
    state = read_versioned(path, ProbeState, "Add --restart to begin again.")
    if state.run == run or state.run != _released_hash(setup, cases, suite):
        return
    # That release did not record which results show 8 bits, so these say nothing of the device's precision.
    kept = {
        name: structs.replace(verdict, shows_8_bits=None)
        for name, verdict in state.measured.items()
        if suite is None or _is_same_model(name, suite)
    }
    write_versioned(path, structs.replace(state, run=run, measured=kept))
    if changed := len(state.measured) - len(kept):
        tell(
            f"npufit 0.2.0 began this run. {changed:,} of its {len(state.measured):,} cases are quantised differently "
            "now, and will be measured again."
        )


def _released_hash(setup: str, cases: Sequence[Case], suite: Suite | None) -> str:
    digest = hashlib.sha256(setup.encode())
    for case in (case for case in cases if not case.repeats):  # it ran only the first sample
        released = _as_released(case, suite) if suite else case
        digest.update(case.name.encode(errors="replace"))
        for array in (*released.feeds.values(), *(weight.array for weight in released.graph.weights.values())):
            digest.update(array.tobytes())
    return digest.hexdigest()


def _as_released(case: Case, suite: Suite) -> Case:
    if not case.is_quantized:
        return case
    return suite.build(FAMILIES[case.family], case.choices, _quantized_as_released) or case


def _is_same_model(name: str, suite: Suite) -> bool:
    case = _case_named(name, suite)
    return case is not None and _computation(case) == _computation(_as_released(case, suite))


def _case_named(name: str, suite: Suite) -> Case | None:
    """Builds a case from its name, which is all that a state holds of those of the later rounds."""
    family_name, _, changes = name.partition(": ")
    if (family := FAMILIES.get(family_name)) is None:
        return None
    options, choices = suite.options(family), suite.plain(family) | {"form": "float"}
    for key, _, text in (change.partition("=") for change in changes.split(", ")):
        known = {spelled_choice(value): value for value in options.get(key, ())}
        if text in known:
            choices[key] = known[text]
        elif key in options and text.isdecimal():  # a size that was drawn
            choices[key] = int(text)
    case = suite.build(family, choices)
    return case if case and case.name == name else None


def _computation(case: Case) -> Hashable:
    """Equal for cases that differ only in the names of their tensors and in the order of their nodes."""
    graph = case.graph

    def formula(tensor: str) -> Hashable:
        if node := graph.producers.get(tensor):
            return node.op, node.attribute_key, node.outputs.index(tensor), *map(formula, node.inputs)
        return tensor and array_digest(case.feeds[tensor] if tensor in case.feeds else graph.value(tensor))

    return tuple(map(formula, graph.outputs))


def _quantized_as_released(graph: Graph, values: Feeds, scheme: QuantScheme) -> tuple[Graph, Feeds]:
    """The case between Q and DQ nodes, with its weights in the order in which 0.2.0 hashed them."""
    nodes: list[Node] = []
    weights, real_names = dict(graph.weights), {}
    quants: dict[str, QuantParams] = {}

    def covering(value: Array) -> QuantParams:
        return QuantParams.covering(float(value.min()), float(value.max()), scheme.activations)

    def add(name: str, quant: QuantParams) -> None:
        scale, zero, integers, real = (f"{name}_{suffix}" for suffix in ("scale", "zero", "q", "dq"))
        if name in graph.weights:
            weights[integers] = Weight(_integer_values(graph.value(name), quant))
        else:
            nodes.append(Node.make(f"{name}_Q", "QuantizeLinear", [name, scale, zero], [integers]))
        axis = {} if quant.axis is None else {"axis": quant.axis}
        nodes.append(Node.make(f"{name}_DQ", "DequantizeLinear", [integers, scale, zero], [real], axis))
        weights.update({scale: Weight(quant.scale), zero: Weight(quant.zero_point)})
        quants[name], real_names[name] = quant, real

    def of_constant(op: Op, slot: int, value: Array) -> QuantParams:
        if slot == 2 and op.type in _WITH_BIAS:
            return bias_parameters(quants[op.inputs[0].name], quants[op.inputs[1].name])
        if slot != 1 or op.type not in _PRODUCTS:
            return covering(value)
        has_channels = scheme.per_channel and graph.opset >= OPSET_WITH_CHANNEL_SCALES
        axis = 0 if op.type == "Conv" and has_channels and len(value) > 1 else None
        peak = np.abs(value).max() if axis is None else np.abs(value).reshape(len(value), -1).max(axis=1)
        scale = np.asarray(np.maximum(peak, 1e-2) / 127, np.float32)
        return QuantParams(scale, np.zeros(scale.shape, np.int8), axis)

    for name in (name for name in graph.inputs if values[name].dtype.kind == "f"):
        add(name, covering(values[name]))
    for op in graph.ops():
        for slot, tensor in enumerate(op.slots):
            if tensor and tensor.is_constant and tensor.is_float and (slot < 3 or op.type != "BatchNormalization"):
                add(tensor.name, of_constant(op, slot, tensor.value))
        nodes.append(replace(op.node, inputs=tuple(real_names.get(name, name) for name in op.node.inputs)))
        keeps = op.type in MOVES or op.type == "TopK" or (op.type == "Resize" and op.attrs["mode"] != "cubic")
        kept = quants.get(op.inputs[0].name) if keeps else None
        for name in (tensor.name for tensor in op.outputs if values[tensor.name].dtype.kind == "f"):
            add(name, kept or covering(values[name]))
    feeds = {name: values[name] for name in graph.inputs}
    feeds |= {name: quant.dequantize(quant.quantize(feeds[name])) for name, quant in quants.items() if name in feeds}
    outputs = [real_names.get(name, name) for name in graph.outputs]
    return Graph(nodes, graph.inputs, outputs, weights, graph.opsets), feeds


def _integer_values(value: Array, quant: QuantParams) -> Array:
    """0.2.0 divided in float32 even for int32, which shows in the last digits of a large bias."""
    if quant.dtype != np.int32:
        return quant.quantize(value)
    limits = np.iinfo(np.int32)
    return np.asarray(np.clip(np.rint(value / quant.scale).astype(np.float64), limits.min, limits.max), np.int32)
