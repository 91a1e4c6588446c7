"""What must be spelt out, or must hold, for an operator to mean at another opset what it means now."""

from typing import Any

import numpy as np
import onnx

from npufit.graph import Op
from npufit.graph.disputes import without_empty_windows
from npufit.graph.op_types import POOLS, REDUCTIONS, SOFTMAXES
from npufit.graph.versions import crosses
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import require

_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_WITHOUT_INFINITY = (onnx.TensorProto.FLOAT8E4M3FNUZ, onnx.TensorProto.FLOAT8E5M2FNUZ)


def restated(op: Op, opset: int) -> dict[str, Any]:
    """Settings to give the operator at `opset`; None drops one. Raises Declined when no setting keeps its meaning."""
    _require_shared_meaning(op, opset)
    old, kind = op.graph.opset, op.node.op
    if kind in SOFTMAXES:
        rank, axes = op.inputs[0].rank, op.attrs["axes"]
        if axes == (rank - 1,):
            return {"axis": rank - 1}
        long_axes = [axis for axis in range(axes[0], rank) if op.inputs[0].shape[axis] > 1]
        is_same = len(long_axes) <= 1 if opset >= 13 > old else opset >= 13 or {*long_axes} <= {*axes}
        require(is_same, f"{kind} spans other axes at opset {opset}")
        return {"axis": long_axes[0] if len(axes) > 1 and long_axes else axes[0]}
    if op.type == "Resize" and old < 11:
        modes = {key: op.attrs[key] for key in ("mode", "coordinate_transformation_mode", "nearest_mode")}
        return modes | ({"roi": ()} if opset < 13 else {})
    if kind == "Resize":
        return {key: () for key in ("roi", "scales") if opset < 13 and key not in op.parameter_inputs}
    if kind == "Pad":
        return {"value": op.given.get("value") or None}
    if kind == "Split" and not op.parameter_inputs:
        return {"split": op.attrs["split"], "num_outputs": None}
    if kind == "Reshape" and op.given.get("allowzero") and 0 not in op.attrs["shape"]:
        return {"allowzero": None}
    if kind in REDUCTIONS and op.given.get("axes"):
        return {"noop_with_empty_axes": None}
    if kind == "GridSample":
        modes = _GRID_MODES if opset >= 20 else {new: former for former, new in _GRID_MODES.items()}
        return {"mode": modes.get(op.attrs["mode"], op.attrs["mode"])}
    if kind == "RoiAlign" and crosses(16, old, opset):
        stated = op.attrs.get("coordinate_transformation_mode", "output_half_pixel")
        require(stated == "output_half_pixel", f"RoiAlign has no half_pixel at opset {opset}")
        return {"coordinate_transformation_mode": stated if opset >= 16 else None}
    if kind in ("QuantizeLinear", "DequantizeLinear") and opset < 13:
        require(op.graph.type(op.node.inputs[1]).size == 1, "per-channel scales need opset 13")
        return {"axis": None}
    if kind == "Dropout" and opset < 12:
        require(not np.any(op.given.get("training_mode")), "it is in training mode")
        return {"training_mode": None, "seed": None}
    if kind == "Constant" and opset < 12 and not op.given.keys() & {"value", "sparse_value"}:
        return dict.fromkeys(op.given) | {"value": op.output.value}
    if kind == "ConvTranspose" and old < 11 and ("output_shape" in op.given or "SAME" in op.given.get("auto_pad", "")):
        # Opset 11 moved an odd padding to the other side.
        return {"auto_pad": None, "output_shape": None} | {key: op.attrs[key] for key in ("pads", "output_padding")}
    if kind in POOLS and op.given.get("ceil_mode") and crosses(22, old, opset):
        if (settings := without_empty_windows(op)) is None:
            raise Declined(f"{kind} has one more window before opset 22")
        return settings
    return {}


def _require_shared_meaning(op: Op, opset: int) -> None:
    """These definitions agree only on some operands."""
    graph, node = op.graph, op.node

    def passes(step: int, *kinds: str) -> bool:
        return node.op in kinds and crosses(step, graph.opset, opset)

    if passes(12, "Dropout") or passes(14, "BatchNormalization"):
        is_same = not any(node.outputs[1:]) or (node.op == "Dropout" and not graph.is_used(node.outputs[1]))
        require(is_same, f"the further results of {node.op} differ at opset {opset}")
    if passes(24, "Cast", "CastLike", "QuantizeLinear"):
        is_same = graph.type(node.outputs[0]).element not in _WITHOUT_INFINITY
        require(is_same, f"{node.op} turns an infinity into another value at opset {opset}")
    if passes(28, "Mod"):
        is_same = op.attrs["fmod"] or op.output.dtype.kind in "iu"
        require(is_same, "Mod of floats rounds the quotient down only from opset 28")
    if passes(28, "BitShift"):
        is_same = op.inputs[1].is_constant and bool((op.inputs[1].value < 8 * op.output.dtype.itemsize).all())
        require(is_same, "a shift by the whole width is defined only from opset 28")
    if passes(29, "Gemm"):
        require(op.inputs[0].rank == 2, "Gemm takes more than matrices only from opset 29")
