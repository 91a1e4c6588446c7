"""The time of one operator or boundary, which adds up and needs no view of the whole model."""

from npufit.estimation.workload import Workload, workload
from npufit.graph import Graph, Op, Tensor
from npufit.graph.features.paths import model_reader
from npufit.graph.node import UnknownError
from npufit.graph.op_types import WEIGHTED
from npufit.rules.performance import Engine
from npufit.rules.schema import Placement, Precision
from npufit.rules.target import Target

_BYTES: dict[Precision, int] = {"int8": 1, "int16": 2, "float16": 2, "float32": 4}
_ASSUMED_VALUES = 4096  # of a tensor whose shape is not known


class Costs:
    def __init__(self, target: Target) -> None:
        self.target, self.chip = target, target.performance
        self.partition_ms = self.chip.partition_us / 1e3

    def operator_ms(self, op: Op, placement: Placement) -> float:
        """An unknown placement counts as the NPU, and an unknown shape as a small tensor."""
        ms = self.known_ms(op, placement)
        if ms is not None:
            return ms
        guess = Workload("arithmetic", _ASSUMED_VALUES, _ASSUMED_VALUES, _ASSUMED_VALUES, 0)
        return self._ns(guess, self.chip.cpu if placement == "cpu" else self.chip.npu, "int8") / 1e6

    def known_ms(self, op: Op, placement: Placement) -> float | None:
        """None when a shape is not known."""
        if placement == "folded":
            return 0.0
        try:
            return self._operator_ns(op, placement) / 1e6
        except UnknownError:
            return None

    def boundary_ms(self, tensor: Tensor) -> float:
        """Of a tensor that crosses between the NPU and the CPU."""
        size = tensor.type.size
        return (_ASSUMED_VALUES if size is None else size) * self.chip.boundary_ns / 1e6

    def precision(self, tensor: Tensor, placement: Placement) -> Precision:
        """How a tensor is held by an operator in that place."""
        if tensor.is_quantized or tensor.type.dtype in ("int8", "uint8", "bool"):
            return "int16" if tensor.quant and tensor.quant.dtype.itemsize > 1 else "int8"
        return "float32" if placement == "cpu" else self._float_precision(tensor.graph)

    def bytes_each(self, tensor: Tensor, placement: Placement) -> int:
        return _BYTES[self.precision(tensor, placement)]

    def _float_precision(self, graph: Graph) -> Precision:
        usual = self.target.family.float_precision
        return usual if model_reader("model.quantized")(graph) else self.target.precision or usual

    def _operator_ns(self, op: Op, placement: Placement) -> float:
        chip, work = self.chip, workload(op)
        if not work.steps:
            return 0.0
        precision = self.precision(next(iter(op.variables), op.output), placement)
        if placement == "cpu":
            if op.is_quantized and op.type in chip.integer_kernels:
                return self._ns(work, chip.cpu, precision)
            converted = sum(one.size for one in (*op.variables, *op.outputs) if one.is_quantized)
            return self._ns(work, chip.cpu, "float32") + converted * chip.conversion_ns
        if placement == "hybrid":
            return chip.hybrid_us * 1e3 + work.written * chip.hybrid_ns
        if placement == "gpu" or (chip.per_channel_on_gpu and _is_per_channel(op)):
            return self._ns(work, chip.gpu, precision)
        if op.type in chip.npu.fuses and any(one.type in WEIGHTED for one in op.producers):
            return 0.0
        return self._ns(work, chip.npu, precision)

    def _ns(self, work: Workload, engine: Engine, precision: Precision) -> float:
        width = _BYTES[precision]
        if work.kernel in ("product", "depthwise"):
            factor = 1.0 if width == 1 else engine.wide_factor if precision == "int16" else engine.float_factor
            if work.kernel == "depthwise":
                busy = work.steps / engine.depthwise_gmacs
            else:
                busy = work.steps / engine.gmacs / _use(work.inputs, engine.input_lanes)
                busy /= _use(work.outputs, engine.output_lanes)
            traffic = max(work.read, work.written) * width * engine.move_ns
            busy = max(busy * factor, traffic, work.weights * width / self.chip.memory.weights_gbps)
        else:
            each = {"move": engine.move_ns, "arithmetic": engine.arithmetic_ns, "function": engine.function_ns}
            busy = work.steps * each[work.kernel] * (1 if engine is self.chip.cpu else width)
        return engine.launch_us * 1e3 + busy


def _use(channels: int, lanes: int) -> float:
    return channels / (channels + -channels % lanes)


def _is_per_channel(op: Op) -> bool:
    weights = op.input(1) if op.type in WEIGHTED else None
    return weights is not None and weights.quant is not None and weights.quant.scale.size > 1
