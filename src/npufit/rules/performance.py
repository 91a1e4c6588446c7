"""The constants from which time and memory are estimated. docs/estimate.md explains each."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

EstimateBasis = Literal["measured", "fitted", "datasheet"]
Rate = Annotated[float, Meta(ge=1e-6, le=1e9)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Factor = Annotated[float, Meta(ge=1, le=1e3)]
Count = Annotated[int, Meta(ge=1, le=1 << 16)]


class Constants(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Engine(Constants, frozen=True):
    """An NPU, a GPU or a CPU. Rates are for 8-bit values, and the defaults are no chip's."""

    launch_us: Amount = 10.0  # to start one layer or epoch
    gmacs: Rate = 500.0  # multiply-accumulates in a nanosecond, with every lane busy
    depthwise_gmacs: Rate = 30.0
    input_lanes: Count = 1  # input channels are taken in multiples of this
    output_lanes: Count = 1
    move_ns: Amount = 0.2  # for each value that is only copied
    arithmetic_ns: Amount = 0.3
    function_ns: Amount = 0.6  # for each value of an exponential, a root or the like
    wide_factor: Rate = 3.0  # how much longer products take in 16 bits
    float_factor: Rate = 3.0  # and in float
    fuses: list[str] = []  # operators that it applies to a product's results on their way out


class Memory(Constants, frozen=True):
    board: str = ""  # whose memories these are
    internal_kib: Amount | None = None  # on the chip, for activations. None: the rates include the traffic
    external_kib: Amount | None = None  # None: not known
    flash_kib: Amount | None = None  # None: the weights lie in external RAM
    external_gbps: Rate = 4.0  # bytes in a nanosecond
    weights_gbps: Rate = 4.0


class Performance(Constants, frozen=True):
    basis: EstimateBasis = "datasheet"
    source: str = ""
    note: str = "No chip is named, so the constants are those of a small NPU beside a Cortex-A core."
    spread: Factor = 10.0  # the range reaches from the time divided by this to the time multiplied by it
    npu: Engine = Engine()
    gpu: Engine = Engine(gmacs=10.0, depthwise_gmacs=3.0, move_ns=1.0, arithmetic_ns=1.0, function_ns=2.0)
    cpu: Engine = Engine(
        launch_us=5.0, gmacs=6.0, depthwise_gmacs=1.5, move_ns=1.0, arithmetic_ns=1.5, function_ns=8.0, float_factor=2.0
    )
    memory: Memory = Memory()
    partition_us: Amount = 200.0  # to hand one subgraph to the NPU and wait for it
    boundary_ns: Amount = 1.0  # for each value that crosses between the NPU and the CPU
    conversion_ns: Amount = 1.0  # for each value that the CPU quantises or dequantises
    hybrid_us: Amount = 50.0  # to start an operator that the CPU steers and the NPU's DMA carries out
    hybrid_ns: Amount = 2.0
    integer_kernels: list[str] = []  # quantised operators that the CPU computes without a way through float
    per_channel_on_gpu: bool = False  # a product with per-channel weights runs at the GPU's rates


class PerformanceFile(Constants, frozen=True):
    """A family's performance.toml. Each table holds some of the keys of `Performance`."""

    borrows: str = ""  # another of the vendor's families, whose common constants come first
    common: dict[str, Any] = {}
    chip: dict[str, dict[str, Any]] = {}


def overlaid(base: Performance, changes: dict[str, Any]) -> Performance:
    """Raises msgspec.ValidationError for an unknown key or a value out of range."""
    merged = msgspec.to_builtins(base)
    for key, value in changes.items():
        is_table = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if is_table else value
    return msgspec.convert(merged, Performance)
