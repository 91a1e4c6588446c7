"""The time of a piece of work on one engine. These are the formulas whose constants are fitted."""

from typing import Literal, NamedTuple

from npufit.estimation.workload import PRODUCT_KERNELS, Workload
from npufit.rules.performance import Engine, Performance
from npufit.rules.schema import Precision

BYTES: dict[Precision, int] = {"int8": 1, "int16": 2, "float16": 2, "float32": 4}


class Task(NamedTuple):
    """A workload as one chip carries it out."""

    work: Workload
    engine: Literal["npu", "gpu", "cpu", "hybrid"]
    precision: Precision = "int8"
    converted: int = 0  # values that the CPU quantises or dequantises around it
    share: float = 1.0  # less than 1 when it streams along with the operator before it


def task_ms(task: Task, chip: Performance) -> float:
    work = task.work
    if not work.steps or not task.share:
        return 0.0
    if task.engine == "hybrid":
        each = chip.cpu.move_ns if work.kernel == "interleave" else chip.hybrid_ns  # DMA gains nothing on short rows
        if work.kernel not in PRODUCT_KERNELS:
            return chip.hybrid_us / 1e3 + work.steps * each / 1e6
        # The NPU computes, between one rearrangement of the operands and one of the results.
        # Zeros go between an operand's values in three passes: copies side by side, a shuffle and a border.
        around = 2 * chip.hybrid_us / 1e3 + (3 * work.enlarged or work.read + work.written) * each / 1e6
        return around + task_ms(task._replace(engine="npu"), chip)
    engine: Engine = getattr(chip, task.engine)
    if work.kernel in PRODUCT_KERNELS:
        busy = _product_ns(task, engine, chip)
    else:
        each = {"arithmetic": engine.arithmetic_ns, "function": engine.function_ns}.get(work.kernel, engine.move_ns)
        busy = work.steps * each * (1 if task.engine == "cpu" else BYTES[task.precision])
    ns = engine.launch_us * 1e3 * work.launches + busy + task.converted * chip.conversion_ns
    return ns * task.share / engine.clock / 1e6


def stored_weights(values: int, channels: int, chip: Performance) -> int:
    """Of a depthwise Conv on the NPU."""
    copies = chip.memory.depthwise_copies
    return values if channels % copies else values * copies


def _product_ns(task: Task, engine: Engine, chip: Performance) -> float:
    work, width = task.work, BYTES[task.precision]
    weights, written = work.weights, work.written
    if work.kernel == "depthwise":
        compute = work.steps / engine.depthwise_gmacs
        if task.engine == "npu":  # its window passes over every input, whatever the stride
            weights, written = stored_weights(weights, work.outputs, chip), max(work.read, written)
    else:
        rate = (work.kernel == "pointwise" and engine.pointwise_gmacs) or engine.gmacs
        compute = work.steps / (rate * _utilisation(work, engine)) * (engine.stride_factor if work.is_strided else 1)
        compute *= 1 if weights else engine.unweighted_factor
    compute *= 1.0 if width == 1 else engine.wide_factor if task.precision == "int16" else engine.float_factor
    streaming = max(work.read * engine.read_ns, written * engine.write_ns) * width
    parts = (compute, streaming, weights * width / chip.memory.weights_gbps)
    return max(parts) + engine.serial * (sum(parts) - max(parts))


def _utilisation(work: Workload, engine: Engine) -> float:
    """The share of the multipliers that these channel counts keep busy."""
    inputs, outputs = max(work.inputs, 1), max(work.outputs, 1)
    busy_units = min(engine.units, max(1, inputs // engine.unit_channels))
    while inputs % busy_units:
        busy_units -= 1
    lanes = inputs / (inputs + -inputs % engine.input_lanes) * outputs / (outputs + -outputs % engine.output_lanes)
    return lanes * busy_units / engine.units
