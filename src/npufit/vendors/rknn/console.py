"""Reads what RKNN-Toolkit2 prints with verbose=True, and the table of layers that a board prints for eval_perf."""

import re

from npufit.rules.schema import Placement
from npufit.toolchain.build import (
    BuildReport,
    BuildStep,
    CompilerEstimate,
    NpuLayer,
    Stage,
    mark_gap,
    require_substance,
)
from npufit.toolchain.messages import find_messages
from npufit.toolchain.text import last_match, log_pattern, tidy
from npufit.vendors.rknn import vendor
from npufit.vendors.rknn.nodes import Replacement, RknnReading

TOOL = "RKNN-Toolkit2"
_PLACES: dict[str, Placement] = {"NPU": "npu", "CPU": "cpu", "GPU": "gpu"}
_ENDS = ("InputOperator", "OutputOperator")  # no work of the model's, although they count as on the CPU
_SIGN = re.compile(r"rknn-toolkit2 version|librknnc version|^ID OpType DataType Target |^D fuse_ops\b", re.MULTILINE)
_PREFIX = re.compile(r"^[DIWE] RKNN: (?:\[[\d:.]{1,16}\] ?)?", re.MULTILINE)
_LOADING = re.compile(r"^I rknn-toolkit2 version|^D base_optimize \.\.\.", re.MULTILINE)
_HEADER = re.compile(r"^ID OpType DataType Target .*$", re.MULTILINE)
_ROW = re.compile(r"^(\d{1,7}) (\w{1,60}) (\w{1,20}) (NPU|CPU|GPU) (.*)$", re.MULTILINE)
_CYCLES = re.compile(r"(?<!\d)\d{1,15}/\d{1,15}/(\d{1,15})(?: (\d{1,12})\b)?")  # and on a board the time follows
_FULL_NAME = re.compile(r" \w{1,60}:(.*)")
_REPLACEMENT = re.compile(r"^D \w{1,200}:? remove nodes? = \[(.*?)\](?:, add node = \[(.*)\])?$", re.MULTILINE)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_VERSION = log_pattern(r"(?:rknn-toolkit2|librknnc) version: (\d{1,3}\.\d{1,3}\.\d{1,3})")
_DEVICE = log_pattern(r"target[ _]platform[(:= '\"]{1,4}(r[kv]\d{4}b?)\b")
_BOARD_TOTAL = log_pattern(r"Total Operator Elapsed (?:Per Frame )?Time\(us\): (\d{1,12})")
_ACTIVATIONS = log_pattern(r"Total Internal Memory Size: (\d{1,12}(?:\.\d{1,9})?(?:e\+\d\d)?)KB")
_WEIGHTS = log_pattern(r"Total Weight Memory Size: (\d{1,12}(?:\.\d{1,9})?(?:e\+\d\d)?)KB")
_STAGES = (Stage(r"base_optimize \.\.\.|rknn building \.\.\.", r"rknn building done|Total Weight Memory Size"),)


def read_log(name: str, text: str) -> RknnReading | None:
    if "OpType" not in text and "rknn" not in text and "fuse_ops" not in text:
        return None
    text = _PREFIX.sub("", tidy(text))
    if not _SIGN.search(text):
        return None
    build = BuildReport(tool=TOOL, files=[name], version=last_match(_VERSION, text), device=last_match(_DEVICE, text))
    starts = [found.start() for found in _LOADING.finditer(text)]
    if sum(text.startswith("D", start) for start in starts) > 1:
        build.notes.append("The log holds several builds, of which the last is read.")
        text = text[max(start for start in starts if text.startswith("D", start)) :]
    build.messages = find_messages(text, vendor)
    reading = RknnReading(build)
    reading.replacements = [Replacement(_names(old), _names(new)) for old, new in _REPLACEMENT.findall(text)]
    is_whole = _read_table(reading, text)
    build.built = is_whole and not build.shows_crash
    if build.built and build.platform == "compiler":
        cycles = sum(step.cycles or 0 for step in build.steps)
        build.estimate = CompilerEstimate(cycles, _bytes(_ACTIVATIONS, text), _bytes(_WEIGHTS, text))
    mark_gap(build, text, _STAGES, lacks_rows=bool(build.steps) and not is_whole)
    require_substance(build, has_substance=is_whole)
    return reading


def _read_table(reading: RknnReading, text: str) -> bool:
    """Fills in the steps from the last table of layers. Returns whether that is complete."""
    build, headers = reading.build, list(_HEADER.finditer(text))
    if not headers:
        return False
    is_timed, rest = "Time(us)" in headers[-1][0] and bool(_BOARD_TOTAL.search(text)), text[headers[-1].end() :]
    rows = list(_ROW.finditer(rest))
    for number, op, _, place, columns in (row.groups() for row in rows):
        name, cycles = _FULL_NAME.search(columns), _CYCLES.search(columns)
        if op in _ENDS:
            reading.outputs += [name[1]] if name and op == "OutputOperator" else []
            continue
        step = (NpuLayer if place == "NPU" else BuildStep)(
            f"layer {number}", _PLACES[place], op, name[1] if name else ""
        )
        # The compiler makes its own Reshapes and merges the model's into them. Which name survives is an accident.
        step.inserted = op == "Reshape"
        if cycles and is_timed and cycles[2]:
            step.milliseconds = int(cycles[2]) / 1000
        elif cycles and int(cycles[1]):
            step.cycles, step.estimated = int(cycles[1]), True
        build.steps.append(step)
    if is_timed:
        build.platform, build.milliseconds = "board", int(last_match(_BOARD_TOTAL, text)) / 1000
    numbers = {int(row[1]) for row in rows}
    is_closed = bool(rows) and rest[rows[-1].end() :].lstrip().startswith(("---", "===", "Total"))
    return is_closed and min(numbers) <= 1 and len(numbers) == max(numbers) - min(numbers) + 1 and bool(reading.outputs)


def _names(listed: str) -> list[str]:
    return [single or double for single, double in _QUOTED.findall(listed)]


def _bytes(pattern: re.Pattern[str], text: str) -> int | None:
    kib = last_match(pattern, text)
    return round(float(kib) * 1024) if kib else None
