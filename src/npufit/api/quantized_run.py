"""`npufit quantize --run`: repairs the quantised model as `fix --run` does, and measures what the device keeps."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING

from msgspec import Struct

from npufit.api.fixing import FixOptions
from npufit.api.healing import Healed, heal_in, healing_session, result_folders
from npufit.api.request import Request, listed
from npufit.device.session import Session
from npufit.graph import Graph
from npufit.numerics.loss import Loss, kept_db, loss_of_outputs, measure_loss
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.quantizer.sampling import split_samples, spread
from npufit.repair.result import FaultReport
from npufit.rules.target import Target
from npufit.toolchain import selection

if TYPE_CHECKING:
    from npufit.api.quantizing import Quantized, QuantizeOptions

_MOST_SAMPLES = 8  # a runner builds anew for each


class OnDevice(Struct, kw_only=True):
    """What a real toolchain made of the written model. All else in the result is ONNX Runtime's or predicted."""

    toolchain: str
    platform: str
    calls: int
    samples: int  # that it ran; 0 if it fails on the model or only builds
    loss: list[Loss]  # of its outputs, against the user's model on ONNX Runtime
    snr_db: float | None  # of the worst part of any output
    cpu_snr_db: float | None  # the same for the written model on ONNX Runtime, on those very samples
    reaches_aim: bool | None  # None where nothing ran, or only random data
    confirmed: bool  # every layer was right, the aim is kept, and no fallback is known
    faults: list[FaultReport]
    unconfirmed: list[str]


def require_toolchain(target: Target, options: "QuantizeOptions") -> None:
    """Raises now what a missing toolchain or a bad path would raise only after quantising."""
    result_folders(_loop_options(options))
    selection.open_toolchain(target, options.runner, options.time_limit, options.tool_option).close()


def _loop_options(options: "QuantizeOptions") -> FixOptions:
    shared = {one.name: getattr(options, one.name) for one in fields(Request) if one.init}
    loop = FixOptions(**shared, output=options.output, whole=options.whole)
    loop.max_calls, loop.reproducers, loop.restart = options.max_calls, options.reproducers, options.restart
    loop.claimed, loop.graph = options.claimed, options.graph
    return loop


def run_quantized(
    original: Graph,
    quantized: Graph,
    result: "Quantized",
    target: Target,
    options: "QuantizeOptions",
    samples: Sequence[Feeds] | None,
) -> Graph:
    """The best model that was measured, which is written. `result` gets what was shown of it."""
    loop, needed = _loop_options(options), result.widened.compile_options if result.widened else {}
    if needed and options.runner is None:
        loop.tool_option = {key: str(value) for key, value in needed.items()} | dict(options.tool_option or {})
    kept = [name for name in listed(options.keep_float) if quantized.node(name)]
    loop.keep = kept if options.fix else [node.name for node in quantized.nodes]
    report = [random_inputs(original)] if samples is None else split_samples(samples).report
    tested = list(spread(report, _MOST_SAMPLES))
    with healing_session(target, loop) as session:
        written, healed = heal_in(session, quantized, target, loop, tested, applies_rules=False)
        loss = _device_loss(original, written, tested, session)
    result.after, result.cleanups = healed.after, [*result.cleanups, *healed.cleanups]
    result.rewrites = dict(Counter(result.rewrites) + Counter(one.rewrite for one in healed.rewrites))
    if healed.rewrites and not needed:
        result.loss = measure_loss(original, written, report)
        result.snr_db, result.reaches_aim = _finite_db(result.loss), _reaches(result.loss, result.min_snr) is not False
    on_cpu = measure_loss(original, written, tested) if loss and not needed else []
    result.device = _described(healed, loss, on_cpu, len(tested), result.min_snr)
    if needed and options.runner is not None:
        result.device.unconfirmed.append("The mixed widths: npufit cannot give a runner the compile options.")
    elif needed and "calibration" not in (options.tool_option or {}):
        result.device.unconfirmed.append("The loss on new data: the toolchain calibrated on the samples that it ran.")
    return written


def _device_loss(original: Graph, written: Graph, samples: Sequence[Feeds], session: Session) -> list[Loss]:
    """From the answers that the loop has saved, so it takes no call."""
    outcomes = list(session.run(written, samples, "the written model", dump_layers=True))
    if not session.runs_models or any(one.status != "ok" for one in outcomes):
        return []
    return loss_of_outputs(original, written, samples, (one.outputs for one in outcomes))


def _described(healed: Healed, loss: list[Loss], on_cpu: list[Loss], samples: int, aim: float | None) -> OnDevice:
    reaches_aim = _reaches(loss, aim)
    return OnDevice(
        toolchain=healed.toolchain,
        platform=healed.platform,
        calls=healed.calls,
        samples=samples if loss else 0,
        loss=loss,
        snr_db=_finite_db(loss),
        cpu_snr_db=_finite_db(on_cpu),
        reaches_aim=reaches_aim,
        confirmed=healed.confirmed and reaches_aim is True,
        faults=healed.faults,
        unconfirmed=healed.unconfirmed,
    )


def _reaches(loss: Sequence[Loss], aim: float | None) -> bool | None:
    if aim is None or not loss:
        return None
    return kept_db(loss) >= aim and not any(one.is_lost for one in loss)


def _finite_db(loss: Sequence[Loss]) -> float | None:
    return kept if math.isfinite(kept := kept_db(loss)) else None
