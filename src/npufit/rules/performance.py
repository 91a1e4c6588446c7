"""The constants from which time and memory are estimated. docs/estimate.md explains each."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

EstimateBasis = Literal["measured", "fitted", "datasheet"]
Rate = Annotated[float, Meta(ge=1e-6, le=1e9)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Share = Annotated[float, Meta(ge=0, le=1)]
Factor = Annotated[float, Meta(ge=1, le=1e3)]
Count = Annotated[int, Meta(ge=1, le=1024)]


class Constants(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Engine(Constants, frozen=True):
    """An NPU, a GPU or a CPU. Rates are for 8-bit values, and the defaults are no chip's."""

    clock: Rate = 1.0  # its speed, over that of the engine whose constants these are
    launch_us: Amount = 10.0  # to start one layer or epoch
    gmacs: Rate = 500.0  # multiply-accumulates in a nanosecond, of a Conv with a window and with every lane busy
    pointwise_gmacs: Rate | None = None  # of a 1x1 Conv or a matrix product, where that differs
    depthwise_gmacs: Rate = 30.0
    stride_factor: Rate = 1.0  # how much longer each sum of a strided window takes
    unweighted_factor: Rate = 1.0  # and of a product of two run-time operands
    input_lanes: Count = 1  # channels are taken in multiples of these
    output_lanes: Count = 1
    units: Count = 1  # that share a product, each with an equal part of its input channels
    unit_channels: Count = 1  # the least that is worth a unit
    read_ns: Amount = 0.1  # for each value that a product reads
    write_ns: Amount = 0.1
    serial: Share = 0.0  # of computing, streaming and loading weights, the longest counts, and this share of the others
    move_ns: Amount = 0.2  # for each value that is only copied
    arithmetic_ns: Amount = 0.3
    function_ns: Amount = 0.6  # for each value of an exponential, a root or the like
    wide_factor: Rate = 3.0  # how much longer products take in 16 bits
    float_factor: Rate = 3.0  # and in float


class Memory(Constants, frozen=True):
    board: str = ""  # whose memories these are
    internal_kib: Amount | None = None  # on the chip, for activations. None: the rates include all their traffic
    external_kib: Amount | None = None  # None: not known
    flash_kib: Amount | None = None  # None: the weights lie in external RAM
    external_gbps: Rate = 4.0  # bytes in a nanosecond
    weights_gbps: Rate = 4.0
    bank_kib: Amount = 0.0  # activations that fit one bank are packed without gaps
    slack: Factor = 1.0  # beyond that: what the compiler allocates, over what is live
    # A depthwise Conv of at most so many channels shares its epoch with the 1x1 Conv after it. That leaves no unit to
    # rescale the results, which are first stored in 16 bits.
    streamed_channels: Amount = 0
    depthwise_copies: Count = 1  # a depthwise Conv is stored as groups of this many channels


class Performance(Constants, frozen=True):
    basis: Literal["fitted", "datasheet"] = "datasheet"
    source: str = ""
    note: str = (
        "Nothing is known of this device's speed, so the constants are those of a small NPU beside a Cortex-A core."
    )
    spread: Factor = 10.0  # the range reaches from the time divided by this to the time multiplied by it
    untested_spread: Factor = 3.0  # the least spread of work of a kind that the fit did not see
    tested_off_npu: bool = False  # whether it saw enough operators on the CPU, products aside
    npu: Engine = Engine()
    gpu: Engine = Engine(gmacs=10.0, depthwise_gmacs=3.0, move_ns=1.0, arithmetic_ns=1.0, function_ns=2.0)
    cpu: Engine = Engine(
        launch_us=5.0, gmacs=6.0, depthwise_gmacs=1.5, move_ns=1.0, arithmetic_ns=1.5, function_ns=8.0, float_factor=2.0
    )
    memory: Memory = Memory()
    fuses: list[str] = []  # operators that the NPU applies to a product's results on their way out
    chain_share: Share = 1.0  # of its own time, what one of those takes when it follows another
    partition_us: Amount = 200.0  # to hand one subgraph to the NPU and wait for it
    boundary_ns: Amount = 1.0  # for each value that crosses between the NPU and the CPU
    conversion_ns: Amount = 1.0  # for each value that the CPU quantises or dequantises
    counter_ghz: Rate | None = None  # of the cycles that a board's log gives for each layer
    integer_io: bool = False  # the toolchain drops the Q and DQ nodes at an ONNX model's inputs and outputs
    hybrid_us: Amount = 50.0  # to start an operator that the CPU steers and the NPU's DMA carries out
    hybrid_ns: Amount = 2.0
    integer_kernels: list[str] = []  # quantised operators that the CPU computes without a way through float


class TimedRun(Constants, frozen=True):
    """How much longer than estimated one model took on the user's board."""

    device: str
    model: str
    npu_factor: Rate | None = None  # for everything but operators on the CPU
    cpu_factor: Rate | None = None


def overlaid(base: Performance, changes: dict[str, Any]) -> Performance:
    """Raises msgspec.ValidationError for an unknown key or a value out of range."""
    merged = msgspec.to_builtins(base)
    for key, value in changes.items():
        is_table = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if is_table else value
    return msgspec.convert(merged, Performance)
