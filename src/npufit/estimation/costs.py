"""The time of one operator or boundary, which adds up and needs no view of the whole model."""

from statistics import geometric_mean

from npufit.estimation.pricing import BYTES, Task, task_ms
from npufit.estimation.workload import Workload, has_products, workload
from npufit.graph import Graph, Op, Tensor, UnknownError
from npufit.graph.features.paths import model_reader
from npufit.graph.op_types import COPIES, WINDOWED
from npufit.rules.schema import Placement, Precision
from npufit.rules.target import Target

ASSUMED_VALUES = 4096  # of a tensor whose shape is not known
_LONGEST_CHAIN = 3
_is_quantized = model_reader("model.quantized")


class Costs:
    def __init__(self, target: Target) -> None:
        self.target, self.chip, self.runs = target, target.performance, target.timed_runs
        self.npu_factor = geometric_mean([run.npu_factor for run in self.runs if run.npu_factor] or [1.0])
        self.cpu_factor = geometric_mean([run.cpu_factor for run in self.runs if run.cpu_factor] or [1.0])
        self.partition_ms = self.chip.partition_us / 1e3 * self.npu_factor
        self._fuses, self._usual = frozenset(self.chip.fuses), target.usual_precision or "float32"

    def operator_ms(self, op: Op, placement: Placement) -> float:
        """An unknown placement counts as the NPU, and an unknown shape as a small tensor."""
        try:
            return self.price(self.task(op, placement))
        except UnknownError:
            return self.guess_ms(ASSUMED_VALUES, placement)

    def guess_ms(self, values: int, placement: Placement) -> float:
        return self.price(Task(Workload("function", values), "cpu" if placement == "cpu" else "npu"))

    def boundary_ms(self, tensor: Tensor) -> float:
        """Of a tensor that crosses between the NPU and the CPU."""
        size = tensor.type.size
        return (ASSUMED_VALUES if size is None else size) * self.chip.boundary_ns / 1e6 * self.npu_factor

    def conversion_ms(self, tensor: Tensor) -> float:
        """Of moving a tensor between 8 and 16 bits on the NPU, as part of the layer beside it."""
        sizes = (tensor.type.size or ASSUMED_VALUES, 1)
        whole, launch = (self.price(Task(Workload("move", size), "npu", "int16")) for size in sizes)
        return whole - launch

    def price(self, task: Task) -> float:
        return task_ms(task, self.chip) * (self.cpu_factor if task.engine == "cpu" else self.npu_factor)

    def task(self, op: Op, placement: Placement) -> Task:
        """Raises UnknownError when a shape is not known."""
        if placement == "folded" or (placement != "cpu" and is_padding(op)):
            return Task(Workload("move", 0), "npu")
        work, precision = workload(op), self.precision(op, placement)
        if placement == "cpu":
            return Task(work, "cpu", precision, self.converted(op))
        if placement == "gpu" or placement == "hybrid":
            return Task(work, placement, precision)
        if self.is_fused(op):
            return Task(work, "npu", precision, share=0.0)
        return Task(work, "npu", precision, share=self.chip.chain_share if self.is_chained(op) else 1.0)

    def is_fused(self, op: Op, depth: int = _LONGEST_CHAIN) -> bool:
        """Whether the NPU applies it to the results of a product before it stores them."""
        if op.type not in self._fuses or not depth:
            return False
        sources = [source for one in op.variables[:2] if (source := one.producer)]
        if any(map(has_products, sources)):
            return True
        return len(op.variables) == 1 and bool(sources) and self.is_fused(sources[0], depth - 1)

    def is_chained(self, op: Op) -> bool:
        """Whether it can take its only operand straight from the unit that computes it."""
        if self.chip.chain_share == 1 or op.type not in self._fuses or len(op.variables) != 1:
            return False
        source = op.variables[0].producer
        return source is not None and source.type in self._fuses

    def converted(self, op: Op) -> int:
        """The values that an operator on the CPU takes through float."""
        if not _is_quantized(op.graph) or self._has_integer_kernel(op):
            return 0
        return sum(one.type.size or 0 for one in (*op.variables, *op.outputs) if one.in_integers)

    def converted_io(self, graph: Graph) -> dict[str, int]:
        """The float inputs and outputs that the CPU quantises or dequantises, each with its number of values."""
        if self.chip.integer_io and not graph.source.imported:
            return {}
        sizes = {}
        for name in graph.inputs:
            aliases = Tensor(graph, name).aliases
            if any(node.op == "QuantizeLinear" for alias in aliases for node in graph.consumers(alias)):
                sizes[name] = graph.type(name)
        for name in graph.outputs:
            source = Tensor(graph, name).producer
            if source and source.output.in_integers:
                sizes[name] = graph.type(name)
        return {name: one.size or 0 for name, one in sizes.items() if one.dtype is not None and one.dtype.kind == "f"}

    def precision(self, op: Op, placement: Placement) -> Precision:
        """What it computes in."""
        if placement == "cpu" and not self._has_integer_kernel(op):
            return "float32"
        return self._held_as(next(iter(op.variables), op.output), placement)

    def bytes_each(self, tensor: Tensor, placement: Placement) -> int:
        """Of a tensor that an operator in that place writes or reads."""
        return BYTES[self._held_as(tensor, placement)]

    def _has_integer_kernel(self, op: Op) -> bool:
        has_one = op.type in COPIES or op.type in self.chip.integer_kernels
        return has_one and bool(_is_quantized(op.graph)) and op.in_integers

    def _held_as(self, tensor: Tensor, placement: Placement) -> Precision:
        if tensor.in_integers:
            if not tensor.is_quantized and (planned := tensor.code_type) is not None:
                return "int16" if planned.itemsize > 1 else "int8"
            codes = tensor.qdq_node and (*tensor.qdq_node.inputs[2:], tensor.qdq_node.inputs[0])[0]
            is_wide = bool(codes) and tensor.graph.type(codes or "").dtype in ("int16", "uint16")
            return "int16" if is_wide else "int8"
        if (dtype := tensor.type.dtype) is not None and dtype.itemsize == 1:
            return "int8"
        if placement == "cpu":
            return "float32"
        if not _is_quantized(tensor.graph):
            return self.target.precision or self._usual
        # An NPU without floating point holds even the values between two fused operators as integers.
        return "int8" if self._usual == "float32" and placement != "gpu" else self._usual


def is_padding(op: Op) -> bool:
    """Whether it is a Pad that the window after it takes over."""
    if op.type != "Pad" or op.attrs.get("mode", "constant") != "constant":
        return False
    reader, before, after = op.only_consumer, op.inputs[0].type.dims, op.output.type.dims
    return reader is not None and reader.type in WINDOWED and (before or ())[:2] == (after or ())[:2]
