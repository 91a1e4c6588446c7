"""What `stedgeai` prints and writes into its text reports: the epoch table, timings and the evaluation report."""

import math
import re
from collections import Counter
from contextlib import suppress

from npufit.rules.schema import Placement
from npufit.toolchain.build import Accuracy, BuildReport, BuildStep, Stage
from npufit.toolchain.logs import partitions_in
from npufit.toolchain.messages import find_messages
from npufit.toolchain.text import last_match, log_pattern
from npufit.vendors.stedgeai import vendor

TOOL = "ST Edge AI Core"
CONVERSIONS = frozenset({"quantizelinear", "dequantizelinear", "requantizelinear", "cast"})
# Up to 2.2 hybrid epochs are listed as software. These only move data, and ST's library does that by DMA.
_MOVERS = frozenset({"concat", "depthtospace", "spacetodepth", "transpose", "split", "slice", "pad"})
_PLACES: dict[str, Placement] = {"hw": "npu", "ec": "npu", "hybrid": "hybrid", "sw": "cpu", "??": "unknown"}
_METRICS = ("acc", "rmse", "mae", "l2r", "mean", "std", "snr", "nse", "cos")

_NUMBER = r"-?\d{1,12}(?:\.\d{1,20})?(?:e[-+]?\d{1,3})?"
_VERSION = log_pattern(r"ST Edge AI Core v?(\d{1,3}\.\d{1,3}\.\d{1,3}(?:-\d{1,9})?)")
_COMPILERS = {"1.1.0": "2.1", "1.1.1": "2.2", "1.1.3-8": "3.0", "1.1.3": "4.0"}
_COMPILER = log_pattern(r"(?:Compiler version: ?|atonn-v)(\d\.\d\.\d)(-\d{1,4})?")
_DEVICE = log_pattern(r"(?:--target[ =]|target/series ?: ?)(stm32(?:n6|mp2[35]))|_(stm32mp2[35])\.json")
_MODEL = log_pattern(r"(?:model file ?: ?| -m | --model[ =])[^\n]{0,400}?([^\s/\\]{1,200}\.(?:onnx|tflite|h5|keras))\b")
_SIGNATURE = log_pattern(r"model_hash ?: ?0x([0-9a-f]{32})\b")
_TOTAL = log_pattern(r"Total number of epochs:? ?(\d{1,9})(?: of which (\d{1,9}) implemented)?")
_SUBTOTAL = log_pattern(r"(pure software|hybrid epochs) [^\d\n]{0,60}(\d{1,9})")
_ROW_A = log_pattern(r"\bepoch (\d{1,9}) (?:(HW|EC)\b|-+(SW)-+|(\?\?))(?: ?\( ?(\w{1,60})(\(\w{1,9}\))? ?\))?")
_ROW_B = log_pattern(
    r"\bepoch(?:_|s )(\d{1,9})(?: ?-> ?(\d{1,9}))? (?:\| ?)?(SW|HW|EC|Hybrid)\b"
    r"(?: (?:\| ?)?(?!epoch)(\w{1,60})(\(\w{1,9}\))?)?"
)
_TIMING = log_pattern(
    rf"\bepoch (?:\(([^()\n]{{1,20}})\) )?({_NUMBER}) [\d.]{{1,9}} ?% "
    rf"[^\n]{{0,80}}?EpochBlock_(\d{{1,9}})(?: ?-> ?(\d{{1,9}}))?"
)
_DURATION = log_pattern(rf"duration ?: ?({_NUMBER}) ?ms")
_ON_BOARD = log_pattern(r"mode=TARGET|Serial driver|EpochBlock_\d")
_LAYER = log_pattern(r"(?m)^(?:\d{1,9} )?(\S{1,200}) \((\w{1,60})\) \[b:")
_HEADER = log_pattern(r"Output((?: [a-z0-9]{2,4}){3,12}) tensor")
_CROSS = log_pattern(rf"X-cross #(\d{{1,4}})((?: (?:n\.a\.|-?nan|-?inf|{_NUMBER}%?)){{3,12}})(?: '([^'\n]{{1,200}})')?")
_INLINE = log_pattern(r"(?m)^acc=.*\brmse=.*$")
_OUTPUT_RANGE = log_pattern(rf"\bO\.(\d{{1,4}}) \d{{1,9}} \S{{1,80}} ({_NUMBER}) ({_NUMBER}) ")
_BLOBS = log_pattern(r"implemented in (\d{1,9}) epoch controller")
_BLOB_ROW = log_pattern(r"[\d>] (?:\| ?)?EC\b")
_TIMED_NODES = log_pattern(r"\bn_nodes ?: ?(\d{1,9})")
_OUTPUTS = log_pattern(r"\bO\[\d{1,4}/(\d{1,4})\]|Cross accuracy report #(\d{1,4})")

_EXIT, _JUDGED = r"elapsed time ?\(", r"X-cross #\d[^\n']{1,300}'|rmse ?: ?Root"
STAGES = (
    Stage(r"ST Edge AI Core v\d", rf"Total number of epochs|compiled to NBG|\bc_outputs_\d|{_JUDGED}|{_EXIT}"),
    Stage(r"EXECUTING NEURAL ART COMPILER", _EXIT),
    Stage(r"Requested memory size by section", r"rt/total"),
    Stage(r"- Compiling build/|Preparing compiler (?:GCC|IAR)", r"Start operation|Setting validation data"),
    Stage(r"stedgeai\S{0,5} validate|Setting validation data", r"\bc_outputs_\d"),
    Stage(r"\bm_outputs_\d|Computing the metrics|Evaluation report", rf"{_JUDGED}|{_EXIT}"),
)


def release(version: str) -> str:
    """One build of 2.0 prints the number of X-CUBE-AI instead of its own."""
    return re.sub(r"^10\.", "2.", version)


def epoch(label: str, placement: Placement, op: str, *, lumps_hybrid: bool, in_float: bool = False) -> BuildStep:
    if lumps_hybrid and placement == "cpu" and op.lower() in _MOVERS:
        placement = "hybrid"
    return BuildStep(label, placement, op, conversion=op.lower() in CONVERSIONS, in_float=in_float)


def read_console(text: str) -> BuildReport:
    """`text` is tidy. Of several builds in one log the last counts."""
    totals = list(_TOTAL.finditer(text))
    last = text[totals[-1].start() :] if totals else text
    build = BuildReport(
        tool=TOOL,
        version=release(last_match(_VERSION, text)),
        device=last_match(_DEVICE, text).lower(),
        platform="board" if _ON_BOARD.search(last) else "compiler",
        model=last_match(_MODEL, text),
        signatures=list(dict.fromkeys(found.lower() for found in _SIGNATURE.findall(text))),
        steps=_epochs(last),
        accuracy=_accuracy(last),
        messages=find_messages(text, vendor),
        partitions=partitions_in(text),
    )
    if totals:
        build.counts = {"epochs": int(totals[-1][1])}
        subtotals = {kind.lower(): int(number) for kind, number in _SUBTOTAL.findall(last)}
        if totals[-1][2]:
            build.counts["cpu or hybrid"] = int(totals[-1][2])
        elif subtotals:
            build.counts |= {"cpu": subtotals.get("pure software", 0), "hybrid": subtotals.get("hybrid epochs", 0)}
        _forget_earlier_failures(build, last)
    if len(totals) > 1:
        build.notes.append(f"The log holds {len(totals)} builds; the last one is read.")
    if duration := last_match(_DURATION, last):
        build.milliseconds = float(duration)
    build.built = bool(totals or build.steps) or "successfully compiled to nbg" in text.lower()
    if not build.device and (build.steps or totals or (build.platform == "board" and "EpochBlock" in text)):
        build.device = "stm32n6"
    return build


def version_by_compiler(text: str) -> str:
    """A paste often starts below the banner."""
    found = _COMPILER.search(text)
    if found:
        return _COMPILERS.get(found[0][found.start(1) - found.start() :], _COMPILERS.get(found[1], ""))
    return "2.2" if _ROW_A.search(text) else ""


def layers(text: str) -> list[tuple[str, str]]:
    """Names and original types, from the table of the imported model. A long name has `..` in its middle."""
    return _LAYER.findall(text)


def read_timings(text: str) -> list[BuildStep]:
    """Of the last run. The transfers that a hybrid epoch sets off have rows of their own, and count towards it."""
    steps: dict[str, BuildStep] = {}
    for kind, duration, first, last in _TIMING.findall(re.split("(?i)Inference time per node", text)[-1]):
        label = epoch_label(first, last)
        step = steps.setdefault(label, BuildStep(label, _PLACES.get(kind.lower(), "npu"), milliseconds=0.0))
        step.milliseconds = round((step.milliseconds or 0.0) + float(duration), 6)
    return list(steps.values())


def lacks_rows(text: str, build: BuildReport, timings: list[BuildStep]) -> bool:
    """Whether the table of epochs, of their times or of the outputs' metrics is shorter than the log counts it."""
    if ("epochs" in build.counts or build.steps) and _lacks_epochs(text, build):
        return True
    if "inference time per node" in text.lower() and len(timings) < int(last_match(_TIMED_NODES, text) or 0):
        return True
    judged = sum(bool(one.metrics) for one in build.accuracy)
    outputs = max((int("".join(found)) for found in _OUTPUTS.findall(text)), default=0)
    return bool(judged or _HEADER.search(text)) and judged < outputs


def _lacks_epochs(text: str, build: BuildReport) -> bool:
    """A row of the epoch controller can span numbers that no epoch has, so each kind of row is counted too."""
    rows = Counter(step.placement for step in build.steps)
    spans = (re.findall(r"\d+", step.label) for step in build.steps)
    return (
        sum(int(span[-1]) - int(span[0]) + 1 for span in spans) < build.counts.get("epochs", math.inf)
        or any(rows[placement] < build.counts.get(placement, 0) for placement in ("cpu", "hybrid"))
        or len(_BLOB_ROW.findall(text)) < int(last_match(_BLOBS, text) or 0)
    )


def epoch_label(first: str, last: str = "") -> str:
    return f"epochs {first}-{last}" if last and last != first else f"epoch {first}"


def _epochs(text: str) -> list[BuildStep]:
    steps = [
        epoch(epoch_label(first, last), _PLACES[kind.lower()], op, lumps_hybrid=False, in_float="float" in form.lower())
        for first, last, kind, op, form in _ROW_B.findall(text)
    ]
    steps = steps or [
        epoch(epoch_label(number), _PLACES[(on_npu or soft or odd).lower()], op, lumps_hybrid=True, in_float=bool(form))
        for number, on_npu, soft, odd, op, form in _ROW_A.findall(text)
    ]
    return list({step.label: step for step in steps}.values())


def _forget_earlier_failures(build: BuildReport, last_build: str) -> None:
    standing = {message.id for message in find_messages(last_build, vendor)}
    cured = [message for message in build.messages if message.kind == "crash" and message.id not in standing]
    if cured:
        build.messages = [message for message in build.messages if message not in cured]
        build.notes.append(f"An earlier attempt in the log failed ({cured[0].text}); a later one was built.")


def _accuracy(text: str) -> list[Accuracy]:
    header = last_match(_HEADER, text).lower().split()
    found = {}
    for number, cells, name in _CROSS.findall(text):
        # Without a header the count tells whether `snr` is there.
        columns = header or [one for one in _METRICS if one != "snr" or len(cells.split()) == len(_METRICS)]
        found[int(number)] = Accuracy(name or f"#{number}", read_metrics(dict(zip(columns, cells.split()))))
    for number, line in enumerate([] if found else _INLINE.findall(text), 1):
        found[number] = Accuracy(f"#{number}", read_metrics(dict(re.findall(r"\b(\w{2,4})=(\S+)", line.lower()))))
    for index, low, high in _OUTPUT_RANGE.findall(text):
        if float(low) == float(high):
            found.setdefault(int(index) + 1, Accuracy(f"#{int(index) + 1}", {})).constant = float(low)
    return list(found.values())


def read_metrics(cells: dict[str, str]) -> dict[str, float]:
    numbers = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # "n.a."
            numbers[name] = float(cell.rstrip("%,"))
    return {name: number for name, number in numbers.items() if name in _METRICS}
